"""From the logits of some tokens to guesses, and from those to a tree."""

import heapq
from collections.abc import Callable, Sequence

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.drafters.interface import Path
from forerun.drafters.model import guess, race_guesses
from forerun.drafters.tapped.shortlist import Scores
from forerun.errors import ForerunError
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import Sampler

MAX_NODES = 32

Ranking = Sequence[tuple[int, float]]  # (token, confidence), likeliest first


def likeliest(scores: Scores, count: int, temperature: float = 1.0) -> Ranking:
    try:
        places, shares = _kernels.top(_kernels.softmax(scores.logits, temperature), count)
    except FloatingPointError:
        return []
    return list(zip(scores.ids[places].tolist(), shares, strict=True))


def ranking(sampler: Sampler, scores: Scores, vocab_size: int, path: Path, count: int) -> Ranking:
    """The tokens that this request is likeliest to take after `path`. None is drawn at random."""
    if sampler.mode != "seeded":  # as a rule, this spares a scan of the whole vocabulary
        leaders = likeliest(scores, count, sampler.params.temperature or 1.0)
        if sampler.keeps_ranks(token for token, _ in leaders):
            return leaders
    try:
        probs = sampler.probs(_spread(scores, vocab_size), path)
    except ForerunError:  # NaN from the drafter, or a grammar that allows none of these tokens
        return []
    if sampler.mode == "seeded":
        return [(each.token, each.confidence) for each in race_guesses(sampler, probs, path, count)]
    return list(zip(*_kernels.top(probs, count), strict=True))


def step_guesses(
    sampler: Sampler, scores: Scores, vocab_size: int, path: Path, count: int
) -> list[Guess]:
    """The same for a stepwise drafter, which may draw its first guess."""
    if sampler.mode == "unseeded":
        return guess(sampler, _spread(scores, vocab_size), path, count)
    return [Guess(*each) for each in ranking(sampler, scores, vocab_size, path, count)]


def best_tree(following: Callable[[Path], Ranking], depth: int, size: int) -> list[Guess]:
    """The `size` likeliest paths. `following` is asked only about paths that are among them."""
    roots: list[Guess] = []
    # (-the chance of a path, a tie-break, its parent's chance and path, its rank, its siblings)
    frontier: list[tuple[float, int, float, Path, int, Ranking, list[Guess]]] = []

    def offer(
        order: int, reach: float, parent: Path, rank: int, choices: Ranking, siblings: list[Guess]
    ) -> None:
        if rank < len(choices):
            chance = reach * choices[rank][1]
            heapq.heappush(frontier, (-chance, order, reach, parent, rank, choices, siblings))

    offer(-1, 1.0, (), 0, following(()) if depth else (), roots)
    for taken in range(size):
        if not frontier:
            break
        minus_chance, _, reach, parent, rank, choices, siblings = heapq.heappop(frontier)
        siblings.append(node := Guess(*choices[rank]))
        offer(2 * taken + 1, reach, parent, rank + 1, choices, siblings)
        if len(path := (*parent, node.token)) < depth and taken + 1 < size:
            offer(2 * taken, -minus_chance, path, 0, following(path), node.children)
    return roots


def _spread(scores: Scores, vocab_size: int) -> Floats:
    logits = np.full(vocab_size, -np.inf, np.float32)
    logits[scores.ids] = scores.logits
    return logits
