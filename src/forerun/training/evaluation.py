"""What a drafter gains on held-out replies, without running the target again.

Greedy text does not depend on the drafter. So replaying the drafts against the stored reply gives
the passes that decoding would take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.guess import Guess
from forerun.training.replies import Example

RESAMPLES = 10_000

# For each (example, place in its reply): the guesses at what follows the token at that place.
Drafts = Callable[[Sequence[tuple[int, int]]], Sequence[Sequence[Guess]]]


@dataclass
class Counts:
    """The decoding of one reply, from its first token on."""

    tokens: int = 0
    passes: int = 0
    tested: int = 0  # places where a guess was compared with the target's token
    accepted: int = 0


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    low: float  # the 95% interval of after - before
    high: float


def replay(examples: Sequence[Example], drafts: Drafts) -> list[Counts]:
    """Decode all the examples in step, so that the drafter can work in batches."""
    counts = [Counts() for _ in examples]
    while places := [
        (index, count.tokens)
        for index, count in enumerate(counts)
        if count.tokens < len(examples[index].reply) - 1
    ]:
        for (index, place), guesses in zip(places, drafts(places), strict=True):
            count = counts[index]
            count.passes += 1
            for token in examples[index].reply[place + 1 :]:
                count.tokens += 1
                count.tested += bool(guesses)
                kept = next((guess for guess in guesses if guess.token == token), None)
                if kept is None:
                    break
                count.accepted += 1
                guesses = kept.children
    return counts


def compare(before: Sequence[Counts], after: Sequence[Counts]) -> tuple[Change, Change]:
    """The change in acceptance and in tokens per pass, by a paired bootstrap over prompts."""
    table = np.array(  # (prompts, before or after, measure, numerator or denominator)
        [
            [[[c.accepted, c.tested], [c.tokens, c.passes]] for c in pair]
            for pair in zip(before, after, strict=True)
        ]
    )

    def ratios(rows: NDArray[np.int64]) -> NDArray[np.float64]:
        totals = rows.sum(axis=0)
        return np.asarray(totals[..., 0] / np.maximum(totals[..., 1], 1))

    random, size = np.random.default_rng(0), len(table)
    samples = np.array([ratios(table[random.integers(size, size=size)]) for _ in range(RESAMPLES)])
    intervals = np.quantile(samples[:, 1] - samples[:, 0], [0.025, 0.975], axis=0)
    acceptance, tokens_per_pass = np.concatenate([ratios(table), intervals]).T.tolist()
    return Change(*acceptance), Change(*tokens_per_pass)
