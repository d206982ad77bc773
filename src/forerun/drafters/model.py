"""Drafting with a language model: a small sibling, or a cheaper form of the target."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import Cache, Model, Segment, chain
from forerun.drafters.interface import Ask, Context, Guess, Proposer
from forerun.errors import ForerunError
from forerun.sampling.sampler import Sampler
from forerun.sampling.tree import Node

_CHUNK = 192
_RIVALS = 4  # under shared noise, a guess's confidence is its share among this many leaders


@dataclass
class _State:
    cache: Cache
    known: int = 0  # this round's pending tokens start with a chain of this many real ones
    pending: dict[tuple[int, ...], int] = field(default_factory=dict)  # by path from the root


class ModelDrafter(Proposer):
    """Its cache may lag far behind the reply: it catches up only when it is asked to guess."""

    model: Model

    def __init__(
        self, name: str, model: Model, vocab_size: int, *, borrows_cache: bool = False
    ) -> None:
        self.name = name
        self.model = model
        self.borrows_cache = borrows_cache
        self._vocab_size = vocab_size  # the target's, which may be padded to another size
        self._states: dict[Context, _State] = {}

    def open(self, context: Context, cache: Cache | None) -> None:
        assert cache is not None
        self._states[context] = _State(cache)

    def close(self, context: Context) -> None:
        self._states.pop(context, None)

    def serves(self, context: Context) -> bool:
        return len(context.tokens) <= self.model.info.context

    def unread(self, context: Context) -> int:
        return len(context.tokens) - 1 - len(self._states[context].cache)

    def read(self, context: Context, length: int) -> None:
        cache = self._states[context].cache
        for start in range(len(cache), length, _CHUNK):
            tokens = self._inputs(context.tokens[start : min(start + _CHUNK, length)])
            self.model.forward([chain(cache, tokens)])
            cache.commit(range(len(tokens)))

    def propose(self, asks: Sequence[Ask]) -> list[list[Sequence[Guess]]]:
        segments = [segment for ask in asks if (segment := self._segment(ask))]
        rows = iter(self.model.forward(segments).logits if segments else ())
        return [
            [
                guess(ask.context.sampler, self._fit(next(rows)), node.path, ask.width)
                if self._has_room(ask.context, node)
                else ()
                for node in ask.nodes
            ]
            for ask in asks
        ]

    def observe(self, context: Context) -> None:
        """Keep what was computed for guesses that came true."""
        state = self._states[context]
        if state.pending and not self.borrows_cache:
            path = list(range(state.known))
            new = context.tokens[len(state.cache) + state.known : -1]
            for depth in range(1, len(new) + 1):
                if (node := state.pending.get(tuple(new[:depth]))) is None:
                    break
                path.append(node)
            state.cache.commit(path)
        state.pending = {}

    def _has_room(self, context: Context, node: Node) -> bool:
        return len(context.tokens) + len(node.path) <= self.model.info.context

    def _segment(self, ask: Ask) -> Segment | None:
        state = self._states[ask.context]
        tokens: list[int] = []
        parents: list[int] = []
        rows = []
        for node in ask.nodes:
            if not node.path:
                tokens = ask.context.tokens[len(state.cache) :]
                parents = list(range(-1, len(tokens) - 1))
                state.known = len(tokens)
            elif self._has_room(ask.context, node):
                tokens.append(node.token)
                parents.append(state.pending[node.path[:-1]])
            else:
                continue
            state.pending[node.path] = state.known - 1 + len(state.pending)
            rows.append(len(tokens) - 1)
        return Segment(state.cache, self._inputs(tokens), parents, rows) if rows else None

    def _inputs(self, tokens: Sequence[int]) -> list[int]:
        """An id that only the target has is read as another; that can only spoil a guess."""
        size = self.model.info.vocab_size
        return [token if token < size else 0 for token in tokens]

    def _fit(self, logits: Floats) -> Floats:
        missing = self._vocab_size - len(logits)
        if missing <= 0:
            return logits[: self._vocab_size]
        return np.concatenate([logits, np.full(missing, -np.inf, np.float32)])


def guess(sampler: Sampler, logits: Floats, path: Sequence[int], width: int) -> list[Guess]:
    """Up to `width` guesses from a draft's logits, made as the request's rule wants them."""
    try:
        probs = sampler.probs(logits, path)
    except ForerunError:  # NaN from the draft, or a path that the grammar forbids
        return []
    if sampler.mode == "seeded":
        ids, leads = sampler.race(probs, len(path), max(width, _RIVALS))
        return [Guess(i, lead / sum(leads)) for i, lead in zip(ids[:width], leads, strict=False)]
    likeliest = list(map(Guess, *_kernels.top(probs, width)))
    if sampler.mode == "greedy":
        return likeliest
    token = sampler.random.draw(probs)
    others = [other for other in likeliest if other.token != token]
    return [Guess(token, float(probs[token]), probs), *others[: width - 1]]
