"""EAGLE-3 and MTP: a small decoder whose rows pair a token with the state that it came from.

For known tokens, that state is the target's. For guesses it is the drafter's own guess at it, so
their rows are dropped after each round, and made again from the truth for those that were kept.
"""

from collections.abc import Sequence

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.drafts.network import Rows, chained
from forerun.drafters.interface import Answer, Ask, Context, Path
from forerun.drafters.tapped.drafter import TappedDrafter
from forerun.drafters.tapped.guesses import step_guesses
from forerun.drafters.tapped.reading import ReadingState
from forerun.models.drafts.spec import StepSpec


class EagleState(ReadingState):
    # For each place that this round has read: its pending row, and the state that it gave.
    places: dict[Path, tuple[int, Floats]]

    def end_draft(self) -> None:
        self.cache.commit([])
        self.places = {}


class EagleDrafter(TappedDrafter[StepSpec, EagleState]):
    stepwise = True
    by_levels = True

    def open(self, context: Context, earlier: EagleState | None = None) -> EagleState:
        return EagleState(context, self.network.new_cache, self._read, earlier)

    def propose(self, asks: Sequence[Ask[EagleState]]) -> list[Answer]:
        parts, tokens, states = list[Rows](), list[int](), list[Floats]()
        for state, paths, _, _ in asks:
            if paths[0]:
                rows, before = zip(*(state.places[path[:-1]] for path in paths), strict=True)
                parts.append(Rows(state.cache, rows, range(len(paths))))
                tokens += [path[-1] for path in paths]
                states.append(np.stack(before))
            else:
                taps, following = state.take()
                parts.append(chained(state.cache, len(taps), [len(taps) - 1]))
                tokens += following
                states.append(self.network.fuse(taps))
        normed, after = self.network.guessing.run(parts, self.embed(tokens), np.concatenate(states))
        shortlists = [ask.state.shortlist for ask in asks for _ in ask.paths]
        results = zip(self.scores(normed, shortlists), after, strict=True)

        answers: list[Answer] = []
        for state, paths, _, width in asks:
            if not paths[0]:  # these rows are all true
                state.cache.commit(range(len(state.cache.tree.parents)))
                state.places = {}
            answers.append({})
            for path, (scores, guessed) in zip(paths, results, strict=False):
                state.places[path] = len(state.places) - 1, guessed
                sampler, size = state.context.sampler, self.spec.made_for.vocab_size
                answers[-1][path] = step_guesses(sampler, scores, size, path, width)
        return answers

    def _read(self, cache: NativeCache, taps: Floats, tokens: Sequence[int]) -> None:
        rows = chained(cache, len(taps))
        self.network.reading.run([rows], self.embed(tokens), self.network.fuse(taps))
