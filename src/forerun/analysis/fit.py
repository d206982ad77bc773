"""Whether sampled tokens fit known probabilities.

The statistic is Pearson's. Its p-value comes from simulating the same cells under the target, not
from the chi-square curve, so it is valid however sparse they are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

FALSE_ALARM_RATE = 0.001  # the most often that a command may see a bias where there is none
POWER = 0.95  # the chance of catching a bias as large as `Fit.missable_bias`

_MIN_EXPECTED = 5  # rarer tokens share a cell: alone, each would add noise and little evidence
_MAX_CELLS = 1000
_BLOCK = 1000  # simulations held in memory at once

Reals = NDArray[np.float64]
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Cells:
    """Draws from one distribution: a cell for each likely token, then perhaps one for the rest."""

    counts: Counts
    probs: Reals
    low: Reals  # the range in which rounding may have left `probs`
    high: Reals
    impossible: Counts  # tokens that were drawn though they have no probability

    @property
    def draws(self) -> int:
        return int(self.counts.sum())


@dataclass(frozen=True, kw_only=True)
class Fit:
    samples: int
    chi_square: float
    degrees_of_freedom: int
    p_value: float
    # The total variation distance over the cells, averaged over the samples, from which on a
    # bias is caught with chance POWER. 1 if the samples can show nothing.
    missable_bias: float


def pool(counts: Counts, probs: ArrayLike, nearby: Sequence[ArrayLike] = ()) -> Cells:
    """Sort per-token counts into cells. Which tokens share one never depends on their counts.

    `nearby` are other distributions that rounding could have made of `probs`.
    """
    exact = np.asarray(probs, np.float64)
    low = high = exact = exact / exact.sum()
    for other in nearby:
        low, high = np.minimum(low, other), np.maximum(high, other)
    frequent = int(np.count_nonzero(exact * counts.sum() >= _MIN_EXPECTED))
    order = np.argsort(-exact, kind="stable")
    tokens, rest = np.split(order, [min(max(frequent, 1), _MAX_CELLS)])
    rest = rest[high[rest] > 0]

    def gather(values: NDArray[np.generic]) -> Reals:
        own = values[tokens].astype(np.float64)
        return np.append(own, values[rest].sum()) if rest.size else own

    impossible = np.flatnonzero((counts > 0) & (high == 0))
    pooled = gather(counts).astype(np.int64)
    return Cells(pooled, gather(exact), gather(low), gather(high), impossible)


def goodness_of_fit(groups: Sequence[Cells], level: float, random: np.random.Generator) -> Fit:
    """Test independent groups of draws together. With no bias, P(p_value ≤ level) ≤ level."""
    # The smallest p-value, 1 / (simulations + 1), is a fifth of the level.
    null = np.zeros(round(5 / level) - 1)
    samples, chi_square, weight, slack = 0, 0.0, 0.0, 0.0
    for cells in groups:
        n = cells.draws
        # The floor keeps one draw of a very rare cell from outweighing everything else.
        scale = np.maximum(n * cells.probs, 1)
        excess = cells.counts - np.clip(cells.counts, n * cells.low, n * cells.high)
        chi_square += float((excess**2 / scale).sum())
        probs = cells.probs / cells.probs.sum()
        for start in range(0, len(null), _BLOCK):
            block = null[start : start + _BLOCK]
            block += ((random.multinomial(n, probs, len(block)) - n * probs) ** 2 / scale).sum(1)
        samples += n
        weight += float(scale.sum())
        slack += n * float(np.maximum(cells.high - cells.probs, cells.probs - cells.low).sum())

    # Ties count against an alarm, even where two equal sums were rounded differently.
    p_value = (1 + int(np.count_nonzero(null >= chi_square - 1e-9))) / (len(null) + 1)
    if any(cells.impossible.size for cells in groups):
        p_value = 0.0
    # A bias that moves the counts by d adds Σ d² / scale to the statistic's mean, and by
    # Cauchy-Schwarz that is at least (Σ |d|)² / Σ scale, whichever tokens it favours.
    moved = math.sqrt(_detectable_shift(null, level) * weight) + slack
    return Fit(
        samples=samples,
        chi_square=chi_square,
        degrees_of_freedom=sum(len(cells.probs) - 1 for cells in groups),
        p_value=p_value,
        missable_bias=min(moved / (2 * samples), 1.0) if samples else 1.0,
    )


def _detectable_shift(null: Reals, level: float) -> float:
    """The rise λ in the statistic's mean that takes it past the critical value with chance POWER.

    As for a noncentral chi-square, the variance rises by 4λ. Solves, with a normal approximation,
    mean + λ − z √(variance + 4λ) = critical.
    """
    z = NormalDist().inv_cdf(POWER)
    gap = max(float(np.quantile(null, 1 - level, method="higher") - null.mean()), 0.0)
    return gap + 2 * z**2 + z * math.sqrt(4 * z**2 + 4 * gap + float(null.var()))
