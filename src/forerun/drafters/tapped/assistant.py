"""Gemma 4's assistant. It has no cache and reads no prompt, since it attends to the target's.

Every step stands at the newest token's position, and sees only the committed tokens. All that it
knows of earlier guesses is the state that it hands to itself.
"""

from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.drafts.network import Rows, chained
from forerun.backends.native.matrix import padded
from forerun.drafters.interface import Answer, Ask, Context, DraftState, Path
from forerun.drafters.tapped.drafter import Parts, TappedDrafter
from forerun.drafters.tapped.guesses import step_guesses
from forerun.drafters.tapped.shortlist import Shortlist
from forerun.models.drafts.spec import StepSpec


class _ForeignCache(Protocol):
    def __len__(self) -> int: ...
    def keys_and_values(self, layer: int, start: int) -> tuple[Floats, Floats]: ...


class AssistantState(DraftState):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.shortlist = Shortlist(context)
        self.newest: Floats | None = None  # the target's state, from which the last token came
        self.guessed: dict[Path, Floats] = {}  # the state that each place gave in this round
        self.copy: NativeCache | None = None  # of a cache that the kernels cannot read

    @property
    def can_guess(self) -> bool:
        return self.newest is not None

    def receive(self, states: Floats) -> None:
        self.newest, self.guessed = states[-1].copy(), {}

    def inputs(self, path: Path) -> tuple[int, Floats]:
        """The token at this place, and the state before it."""
        assert self.newest is not None
        return (
            (path[-1], self.guessed[path[:-1]]) if path else (self.context.tokens[-1], self.newest)
        )


class AssistantDrafter(TappedDrafter[StepSpec, AssistantState]):
    stepwise = True
    by_levels = True

    def __init__(self, spec: StepSpec, parts: Parts, copied: Sequence[int]) -> None:
        """`copied` are the target's layers that it reads, unless the target is native."""
        super().__init__(spec, parts)
        self._copied = copied

    def open(self, context: Context, earlier: AssistantState | None = None) -> AssistantState:
        return AssistantState(context)

    def propose(self, asks: Sequence[Ask[AssistantState]]) -> list[Answer]:
        places = [(ask.state, path) for ask in asks for path in ask.paths]
        tokens, before = zip(*(state.inputs(path) for state, path in places), strict=True)
        parts = [
            Rows(self._cache(s), [-1] * len(paths), range(len(paths))) for s, paths, *_ in asks
        ]
        normed, after = self.network.guessing.run(
            parts, self.embed(tokens), np.stack(before), keep=False
        )
        results = zip(self.scores(normed, [s.shortlist for s, _ in places]), after, strict=True)

        answers: list[Answer] = []
        for state, paths, _, width in asks:
            answers.append({})
            for path, (scores, guessed) in zip(paths, results, strict=False):
                state.guessed[path] = guessed
                sampler, size = state.context.sampler, self.spec.made_for.vocab_size
                answers[-1][path] = step_guesses(sampler, scores, size, path, width)
        return answers

    def _cache(self, state: AssistantState) -> NativeCache:
        if isinstance(state.context.target_cache, NativeCache):
            return state.context.target_cache
        theirs = cast(_ForeignCache, state.context.target_cache)
        copy = state.copy = self.network.new_cache() if state.copy is None else state.copy
        if count := len(theirs) - len(copy):
            pairs = (theirs.keys_and_values(layer, len(copy)) for layer in self._copied)
            self.network.reading.run([chained(copy, count)], *map(_side_by_side, pairs))
            copy.commit(range(count))
        return copy


def _side_by_side(pair: tuple[Floats, Floats]) -> Floats:
    """Keys and values, each padded as a projection leaves them."""
    width = pair[0].shape[1]
    return np.hstack([np.pad(part, ((0, 0), (0, padded(width) - width))) for part in pair])
