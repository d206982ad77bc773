"""Which of the target's layers `--draft skip` leaves out."""

import re

import numpy as np

from forerun.backends.interface import Model, Taps, chain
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
