"""How often guesses of each kind have lately come true."""

import math
from collections.abc import Hashable

_MEMORY = 0.99  # what is left of an outcome's weight after each later one of its kind
_PRIOR_WEIGHT = 4.0


class HitRates:
    def __init__(self, memory: float = _MEMORY) -> None:
        self._memory = memory
        self._counts: dict[Hashable, tuple[float, float, float]] = {}  # hits, trials, prior weight

    def estimate(self, kind: Hashable, prior: float) -> float:
        """Starts at `prior`, and moves to what was seen."""
        hits, trials, weight = self._counts.get(kind, (0.0, 0.0, _PRIOR_WEIGHT))
        return (hits + weight * prior) / (trials + weight)

    def record(self, kind: Hashable, hit: bool) -> None:
        hits, trials, weight = self._counts.get(kind, (0.0, 0.0, _PRIOR_WEIGHT))
        fade = self._memory
        self._counts[kind] = (hits * fade + hit, trials * fade + 1, max(0.5, weight * fade))


def band(confidence: float, width: float = 0.8) -> int:
    """Confidences are grouped by log-odds, which tells 0.9 from 0.99."""
    bounded = min(max(confidence, 0.01), 0.99)
    return round(math.log(bounded / (1 - bounded)) / width)
