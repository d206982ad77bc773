"""Drafters whose rows join a token with the state before it, and guess the next token and state."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from forerun.arrays import Floats
from forerun.backends.interface import Cache, Segment, chain
from forerun.backends.native.recorder import Recorder
from forerun.drafters.interface import Answer, Ask, Context
from forerun.drafters.tapped.drafter import TappedDrafter
from forerun.drafters.tapped.states import ReadingState, TappedState
from forerun.models.spec import Linear, Norm
from forerun.traits import Traits

_State = TypeVar("_State", bound=TappedState)


class Joining(NamedTuple):
    """joined = [embedding_norm(embedding), state_norm(state)]

    With `proj`, the layers start from proj(joined). Without, they start from the state, and the
    first one's attention reads `joined`.
    """

    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    proj: Linear | None = None
    starts_normed: bool = False  # from state_norm(state)


class StepDrafter(TappedDrafter[_State]):
    """`guessing` gives what the output layer reads, and then the states for the next step."""

    traits = Traits(stepwise=True, by_levels=True)

    def _record(self, ops: Recorder, joining: Joining) -> tuple[int, int]:
        """Returns the buffers with the last layer's output, before and after its norm."""
        program, norm = ops.program, ops.tensors.norm
        width = joining.proj.inputs // 2 if joining.proj else self.spec.hidden_size
        embeddings, x, joined = ops.input(width), ops.input(width), program.buffer(2 * width)
        embedding_norm, state_norm = (each and norm(each) for each in joining[:2])
        ops.add(program.paste, embeddings, joined, 0, embedding_norm)
        ops.add(program.paste, x, joined, width, state_norm)
        if joining.proj:
            x = ops.project("stream", joined, None, joining.proj)
        elif joining.starts_normed:
            ops.add(program.normalize, x, x, state_norm)
        return x, self._record_layers(ops, x, None if joining.proj else joined)

    @abstractmethod
    def _rows(self, ask: Ask[_State]) -> tuple[Segment, Floats]:
        """The tokens to read for an ask, and the state before each."""

    def _step(self, asks: Sequence[Ask[_State]], *, keep: bool) -> list[Answer]:
        segments, before = zip(*map(self._rows, asks), strict=True)
        embeddings = self.embed([token for segment in segments for token in segment.tokens])
        normed, after = self.guessing.run(segments, embeddings, np.concatenate(before), keep=keep)
        shortlists = [ask.state.shortlist for ask in asks for _ in ask.paths]
        results = zip(self._output.scores(normed, shortlists), after, strict=True)
        answers, vocab_size = list[Answer](), self._target.info.vocab_size
        for state, paths, _, width in asks:
            answers.append({})
            for path, (scores, guessed) in zip(paths, results, strict=False):
                state.guessed[path] = guessed
                answers[-1][path] = scores.guesses(state.context.sampler, vocab_size, path, width)
        return answers


class EagleDrafter(StepDrafter[ReadingState]):
    """EAGLE-3 and MTP, which keep such a row for every token in a cache of their own.

    For known tokens, the state is the target's. For guesses it is the drafter's own guess at it, so
    their rows are dropped after each round, and made again from the truth for those that were kept.
    """

    def _record_programs(self, joining: Joining, *, feeds_normed: bool) -> None:
        """`feeds_normed` is whether the next state is taken after the last norm."""
        self._record(self.reading, joining)
        x, normed = self._record(self.guessing, joining)
        self.guessing.results.append((normed if feeds_normed else x, self.spec.hidden_size))

    def open(self, context: Context, earlier: ReadingState | None = None) -> ReadingState:
        return ReadingState(context, self.new_cache, self._read, earlier)

    def propose(self, asks: Sequence[Ask[ReadingState]]) -> list[Answer]:
        answers = self._step(asks, keep=True)
        for cache in (ask.state.cache for ask in asks if not ask.paths[0]):
            cache.commit(range(len(cache.tree.parents)))  # the rows up to the root are all true
        return answers

    def _rows(self, ask: Ask[ReadingState]) -> tuple[Segment, Floats]:
        state, paths = ask.state, ask.paths
        if not paths[0]:
            taps, tokens = state.take()
            return chain(state.cache, tokens, [len(tokens) - 1]), self._fuse(taps)
        pending = {path: row for row, path in enumerate(state.guessed, -1)}  # the root is first
        parents = [pending[path[:-1]] for path in paths]
        segment = Segment(state.cache, [path[-1] for path in paths], parents, range(len(paths)))
        return segment, np.stack([state.guessed[path[:-1]] for path in paths])

    def _read(self, cache: Cache, taps: Floats, tokens: Sequence[int]) -> None:
        self.reading.run([chain(cache, tokens)], self.embed(tokens), self._fuse(taps))

    def _fuse(self, taps: Floats) -> Floats:
        """(tokens, taps * the target's width) -> a state for each token."""
        return taps
