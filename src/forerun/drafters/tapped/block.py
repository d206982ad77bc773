"""DFlash and DSpark: one pass over a block of masks gives logits for several tokens ahead.

No slot sees what the others guess. DSpark mends that with a Markov head, which adds to a slot's
logits according to the token before it, and so is applied along each path of the tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.drafts.network import chained
from forerun.checkpoint.table import Table
from forerun.drafters.interface import Answer, Ask, Context, Path
from forerun.drafters.tapped.drafter import Parts, TappedDrafter
from forerun.drafters.tapped.guesses import MAX_NODES, Ranking, best_tree, ranking
from forerun.drafters.tapped.reading import ReadingState
from forerun.drafters.tapped.shortlist import OutputLayer, Scores, Shortlist
from forerun.models.drafts.spec import BlockSpec
from forerun.sampling.guess import Guess

_WIDTH = 8  # alternatives for a slot


@dataclass(frozen=True)
class SlotHeads:
    """DSpark's. Either may be missing."""

    markov: Table | None = None  # its projection is the output layer's second table
    confidence: tuple[Floats, float] | None = None  # weights and bias


class BlockDrafter(TappedDrafter[BlockSpec, ReadingState]):
    def __init__(self, spec: BlockSpec, parts: Parts, heads: SlotHeads) -> None:
        super().__init__(spec, parts)
        assert isinstance(parts.output, OutputLayer)
        self._output = parts.output
        self._heads = heads
        self._masks = self.embed([spec.mask_token] * spec.block_size)

    def open(self, context: Context, earlier: ReadingState | None = None) -> ReadingState:
        return ReadingState(context, self.network.new_cache, self._read, earlier)

    def propose(self, asks: Sequence[Ask[ReadingState]]) -> list[Answer]:
        size, first = self.spec.block_size, self.spec.first_slot
        states = [ask.state for ask in asks]
        taps = [state.take()[0] for state in states]
        known = [chained(state.cache, len(own)) for state, own in zip(states, taps, strict=True)]
        self.network.reading.run(known, self.network.fuse(np.concatenate(taps)))
        for rows in known:
            rows.cache.commit(range(len(rows.parents)))

        # The block is always whole, as in training, even where fewer guesses are wanted.
        blocks = np.tile(self._masks, (len(asks), 1))
        blocks[::size] = self.embed([state.context.tokens[-1] for state in states])
        slots = [range(first, min(size, first + ask.depth)) for ask in asks]
        parts = [chained(s.cache, size, own) for s, own in zip(states, slots, strict=True)]
        (normed,) = self.network.guessing.run(parts, blocks, keep=False)
        shortlists = [s.shortlist for s, own in zip(states, slots, strict=True) for _ in own]
        results = zip(normed, self.scores(normed, shortlists), strict=True)
        return [
            {(): self._tree(ask, [next(results) for _ in own])}
            for ask, own in zip(asks, slots, strict=True)
        ]

    def slot(
        self, state: Floats, scores: Scores, before: int, shortlist: Shortlist
    ) -> tuple[Scores, float]:
        """A slot's scores after the token `before`, and the chance that a draw is kept."""
        heads = self._heads
        if heads.markov:
            row = heads.markov.look_up([before])
            (bias,) = self._output.scores(row, [shortlist], table=1)
            scores, state = Scores(scores.ids, scores.logits + bias.logits), np.append(state, row)
        if not heads.confidence:
            return scores, 1.0
        weights, offset = heads.confidence
        logit = float((weights * state[: len(weights)]).sum()) + offset
        return scores, (1 + math.tanh(logit / 2)) / 2 if math.isfinite(logit) else 0.0

    def _tree(self, ask: Ask[ReadingState], slots: Sequence[tuple[Floats, Scores]]) -> list[Guess]:
        context, vocab_size = ask.state.context, self.spec.made_for.vocab_size
        width = _WIDTH if ask.width > 1 else 1
        rankings: dict[tuple[int, int], Ranking] = {}

        def following(path: Path) -> Ranking:
            """Paths that give a slot the same logits share the ranking of the likeliest one."""
            before = path[-1] if path else context.tokens[-1]
            key = len(path), before if self._heads.markov else 0
            if key not in rankings:
                scores, chance = self.slot(*slots[len(path)], before, ask.state.shortlist)
                ranked = ranking(context.sampler, scores, vocab_size, path, width)
                rankings[key] = [(token, chance * share) for token, share in ranked]
            return rankings[key]

        return best_tree(following, len(slots), MAX_NODES)

    def _read(self, cache: NativeCache, taps: Floats, tokens: Sequence[int]) -> None:
        self.network.reading.run([chained(cache, len(taps))], self.network.fuse(taps))
