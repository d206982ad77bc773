"""A cheaper form of the target as its own draft: a quantised copy, or the target less some layers.

On the native back end it drafts on the target's own KV cache. There it has no prompt to read, and
it guesses better. It only ever adds pending tokens to that cache, and drops them before the
target's pass.
"""

import re
from dataclasses import replace

import numpy as np

from forerun.backends.interface import Model, Taps, chain
from forerun.backends.native.model import NativeModel
from forerun.drafters.excerpt import Excerpt
from forerun.drafters.interface import Context
from forerun.drafters.model import ModelDrafter, ModelState
from forerun.errors import ForerunError
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller

_SKIPPED_SHARE = 1 / 3  # fewer save too little time, and more leave too few guesses right
_MAX_SAMPLE_TOKENS = 96  # they are read at every start
_SAMPLE = (
    "The ferry left at 7:45, so Maria had twelve minutes to find her ticket. Why was it never "
    "where she had put it?\n\ndef total(prices):\n    return sum(p for p in prices if p > 0)\n\n"
    "Water boils at 100 degrees because its vapour pressure then equals that of the air."
)


class _BorrowingState(ModelState):
    @property
    def unread(self) -> int:
        return 0

    def end_draft(self) -> None:
        if self.pending:
            self.cache.commit([])
            self.pending = {}

    def close(self) -> None:
        return None


class SelfDrafter(ModelDrafter):
    def __init__(self, name: str, model: Model, *, shares_weights: bool) -> None:
        super().__init__(name, model, model.info.vocab_size, shares_weights=shares_weights)
        self.footprint = replace(self.footprint, cache_bytes_per_token=0, cache_bounds=None)

    def open(self, context: Context, earlier: ModelState | None = None) -> ModelState:
        assert context.target_cache is not None
        return _BorrowingState(context, self.model, context.target_cache, Excerpt())

    def describe(self) -> str:
        return f"{self.name} ({self.model.info.dtype})"


def self_drafter(name: str, model: Model, target: Model, *, shares_weights: bool) -> ModelDrafter:
    if isinstance(target, NativeModel):  # whose models can share a cache
        return SelfDrafter(name, model, shares_weights=shares_weights)
    return ModelDrafter(name, model, target.info.vocab_size, shares_weights=shares_weights)


def named_layers(spec: str) -> set[int]:
    """The layers, counted from 0, in a value such as `skip:3,5,12-15`."""
    layers: set[int] = set()
    for part in spec.removeprefix("skip:").split(","):
        span = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ForerunError(f"{spec!r:.60} names no layers. Write them as in skip:3,5,12-15.")
        layers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return layers


def least_changing_layers(model: Model, codec: Codec) -> set[int]:
    """Those whose output points most nearly as their input does (Men et al. 2024, ShortGPT)."""
    layers, sample = range(model.info.num_layers + 1), _sample(model, codec)
    taps = Taps(frozenset(layers), every_row=True)
    output = model.forward([chain(model.new_cache(), sample)], taps=taps)
    states = np.stack([output.states[tap] for tap in layers])  # (taps, tokens, hidden_size)
    directions = states / np.linalg.norm(states, axis=-1, keepdims=True).clip(1e-30)
    likeness = (directions[:-1] * directions[1:]).sum(-1).mean(-1)
    count = max(1, round(_SKIPPED_SHARE * len(likeness)))
    return set(np.argsort(-likeness, kind="stable")[:count].tolist())


def _sample(model: Model, codec: Codec) -> list[int]:
    info = model.info
    words = Speller(codec, lambda token: token < info.vocab_size).spell(_SAMPLE.encode())
    return [codec.bos_id or 0, *words][: min(_MAX_SAMPLE_TOKENS, info.context)]
