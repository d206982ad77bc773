"""Drafting with a language model: a small sibling, or a cheaper form of the target."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Self

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import Cache, Model, ModelInfo, Output, Segment
from forerun.backends.prefill import prefill
from forerun.drafters.excerpt import OPENING, Excerpt, first_excerpt
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState, Footprint, Path
from forerun.errors import ForerunError
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import Sampler
from forerun.traits import Traits

_RIVALS = 4  # under shared noise, a guess's confidence is its share among this many leaders
CACHED_PARAMETERS = 4e6  # a draft this small is read from the processor's cache in any dtype
_SMALLER_FROM = 0.02  # of the target's bytes: a draft that is larger in q8 gains from fewer bits


class ModelState(DraftState):
    """Its cache may lag far behind the reply: it catches up only when it is asked to guess."""

    def __init__(self, context: Context, model: Model, cache: Cache, excerpt: Excerpt) -> None:
        super().__init__(context)
        self.cache = cache
        self.excerpt = excerpt
        self.pending: dict[Path, int] = {}  # this round's rows, by their place in the draft
        self._model = model
        self._known = 0  # the pending tokens start with a chain of this many real ones

    @property
    def can_guess(self) -> bool:
        return self.has_room(())

    @property
    def unread(self) -> int:
        return self._length - 1 - len(self.cache)

    def prefill(self) -> None:
        tokens = self._tokens(len(self.cache), self._length - 1)
        prefill(self._model, self.cache, self._inputs(tokens))

    def commit(self) -> None:
        """Keep what was computed for guesses that came true."""
        if self.pending:
            path = list(range(self._known))
            new = self._tokens(len(self.cache) + self._known, self._length - 1)
            for depth in range(1, len(new) + 1):
                if (row := self.pending.get(tuple(new[:depth]))) is None:
                    break
                path.append(row)
            self.cache.commit(path)
        self.pending = {}

    def close(self) -> Self | None:
        self.context.disk.keep(self.cache, self._tokens(0, len(self.cache)))
        del self.context  # only the cache is of use now, and a request's grammar can be large
        return self

    def has_room(self, path: Path) -> bool:
        return self._length + len(path) <= self._model.info.context

    def segment(self, paths: Sequence[Path]) -> Segment | None:
        """The tokens that the model must read to guess after these places, as far as they fit."""
        tokens: list[int] = []
        parents: list[int] = []
        rows = []
        for path in filter(self.has_room, paths):
            if path:
                tokens.append(path[-1])
                parents.append(self.pending[path[:-1]])
            else:
                tokens = self._tokens(len(self.cache), self._length)
                parents = list(range(-1, len(tokens) - 1))
                self._known = len(tokens)
            self.pending[path] = self._known - 1 + len(self.pending)
            rows.append(len(tokens) - 1)
        return Segment(self.cache, self._inputs(tokens), parents, rows) if rows else None

    @property
    def _length(self) -> int:
        return self.excerpt.length(len(self.context.tokens))

    def _tokens(self, start: int, end: int) -> list[int]:
        return self.excerpt.of(self.context.tokens, start, end)

    def _inputs(self, tokens: Sequence[int]) -> list[int]:
        """An id that only the target has is read as another; that can only spoil a guess."""
        size = self._model.info.vocab_size
        return [token if token < size else 0 for token in tokens]


class ModelDrafter(Drafter[ModelState]):
    state_type = ModelState

    def __init__(
        self, name: str, model: Model, vocab_size: int, *, shares_weights: bool = False
    ) -> None:
        info = model.info
        self.name = name
        self.traits = Traits(stepwise=True, trees=info.trees, step_bytes=info.pass_bytes())
        self.footprint = Footprint.of(info)
        if shares_weights:
            self.footprint = replace(self.footprint, own_bytes=0)
        self.model = model
        self._vocab_size = vocab_size  # the target's, which may be padded to another size

    def open(self, context: Context, earlier: ModelState | None = None) -> ModelState:
        if earlier and context.target_cache is not None:
            cache, excerpt = earlier.cache, earlier.excerpt
            read = cache.reachable(excerpt.length(len(context.target_cache)))
            new = excerpt.continued(read, len(context.tokens), self.model.info.context)
            if self.model.info.on_cpu and new != excerpt:
                excerpt, read = new, cache.reachable(min(read, OPENING))
            cache = cache.fork(read)
        else:
            excerpt = first_excerpt(self.model, context.tokens, context)
            cache = context.disk.restore(self.model.new_cache(), excerpt.of(context.tokens)[:-1])
        cache.mark([excerpt.length(mark) for mark in context.marks])
        return self.state_type(context, self.model, cache, excerpt)

    def propose(self, asks: Sequence[Ask[ModelState]]) -> list[Answer]:
        segments = [segment for ask in asks if (segment := ask.state.segment(ask.paths))]
        if not segments:
            return [{path: [] for path in ask.paths} for ask in asks]
        output, rows = self.model.forward(segments), count()
        return [
            {
                path: self._guess(state.context.sampler, output, next(rows), path, width)
                if state.has_room(path)
                else []
                for path in paths
            }
            for state, paths, _, width in asks
        ]

    def describe(self) -> str:
        return f"{self.model.info.name} ({self.model.info.dtype})"

    def _guess(
        self, sampler: Sampler, output: Output, row: int, path: Path, width: int
    ) -> list[Guess]:
        if sampler.mode == "greedy":  # as a rule, the leaders are all that it takes
            (ids, logits), total = output.best(row, width), output.log_total(row)
            if math.isfinite(total) and max(ids) < self._vocab_size and sampler.keeps_ranks(ids):
                return [Guess(i, math.exp(x - total)) for i, x in zip(ids, logits, strict=True)]
        return guess(sampler, self._fit(output.row(row)), path, width)

    def _fit(self, logits: Floats) -> Floats:
        missing = self._vocab_size - len(logits)
        if missing <= 0:
            return logits[: self._vocab_size]
        return np.concatenate([logits, np.full(missing, -np.inf, np.float32)])


def fastest_dtype(asked: str, parameters: int, target: ModelInfo, smaller: str) -> str:
    """What --draft-dtype comes to, for a draft that reads so many weights in a step.

    If that is "auto" again, the weights stay as they are stored.
    """
    if asked != "auto" or parameters < CACHED_PARAMETERS:
        return asked
    return smaller if parameters > _SMALLER_FROM * target.pass_bytes() else "q8"


def guess(
    sampler: Sampler, logits: Floats, path: Sequence[int], width: int, *, may_draw: bool = True
) -> list[Guess]:
    """Up to `width` guesses from a draft's logits, made as the request's rule wants them."""
    try:
        probs = sampler.probs(logits, path)
    except ForerunError:  # NaN from the draft, or a path that the grammar forbids
        return []
    if sampler.mode == "seeded":
        return race_guesses(sampler, probs, path, width)
    likeliest = list(map(Guess, *_kernels.top(probs, width)))
    if sampler.mode == "greedy" or not may_draw:
        return likeliest
    token = sampler.random.draw(probs)
    others = [other for other in likeliest if other.token != token]
    return [Guess(token, float(probs[token]), probs), *others[: width - 1]]


def race_guesses(sampler: Sampler, probs: Floats, path: Sequence[int], width: int) -> list[Guess]:
    """The leaders under the noise that a seeded request will pick its token with."""
    ids, leads = sampler.race(probs, len(path), max(width, _RIVALS))
    return [Guess(i, lead / sum(leads)) for i, lead in zip(ids[:width], leads, strict=False)]
