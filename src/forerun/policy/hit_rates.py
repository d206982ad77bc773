"""How often guesses of each kind have lately come true."""

import math
from collections.abc import Hashable

_PRIOR_WEIGHT = 4.0  # the outcomes that a prior is worth: a handful of real ones outvote it
_LEAST_PRIOR_WEIGHT = 0.5  # it never fades away, or a run of hits would make a rate exactly 1
_SUREST = 0.99  # confidences beyond this, or below 1 minus this, are too rare to tell apart


class HitRates:
    def __init__(self, memory: float) -> None:
        """`memory` is what is left of an outcome's weight after each later one of its kind."""
        self._memory = memory
        self._counts: dict[Hashable, tuple[float, float, float]] = {}  # hits, trials, prior weight

    def estimate(self, kind: Hashable, prior: float) -> float:
        """Starts at `prior`, and moves to what was seen."""
        hits, trials, weight = self._counts.get(kind, (0.0, 0.0, _PRIOR_WEIGHT))
        return (hits + weight * prior) / (trials + weight)

    def observe(self, kind: Hashable, hit: bool) -> None:
        hits, trials, weight = self._counts.get(kind, (0.0, 0.0, _PRIOR_WEIGHT))
        fade = self._memory
        weight = max(_LEAST_PRIOR_WEIGHT, weight * fade)
        self._counts[kind] = (hits * fade + hit, trials * fade + 1, weight)


def band(confidence: float, width: float) -> int:
    """Confidences are grouped by log-odds, which tells 0.9 from 0.99."""
    bounded = min(max(confidence, 1 - _SUREST), _SUREST)
    return round(math.log(bounded / (1 - bounded)) / width)
