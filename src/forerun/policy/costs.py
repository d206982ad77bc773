"""The time that a model's pass takes at each row count, learnt from the passes that it runs."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

Reads = Callable[[int], float]  # the bytes of weights that a pass of so many rows reads


class Seen(NamedTuple):
    """The cached tokens that a pass attends to."""

    total: float = 0.0  # over its requests: each is read once
    by_row: float = 0.0  # the mean over its rows: each of those multiplies them


class Attention(NamedTuple):
    """A first guess at what each of those tokens adds, as a share of a one-row pass."""

    reading: float
    by_row: float


NOTHING_SEEN = Seen()
_UNNOTICED = Attention(0.0, 0.0)

# The row counts whose times are estimated: every small one, then steps of about a tile.
_KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 192])
_LOG_KNOTS = np.log(_KNOTS)
_MAX_ROWS = int(_KNOTS[-1])  # a longer pass is a prompt's, and says nothing about short ones
_ROWS = np.arange(_MAX_ROWS + 1)
# For each row count, the weights of the knots on either side of it.
_BLEND = np.stack(
    [np.interp(np.log(_ROWS.clip(1)), _LOG_KNOTS, knot) for knot in np.eye(len(_KNOTS))],
    axis=1,
)

_COLD_PASSES = 2  # the first ones may wait for the disk, so each only sets the curve's level
_FREE_ROWS = 10  # the first guess at the curve: bound by memory up to here, and by arithmetic after
_TAXED = 1 + _ROWS / 5000  # where the curve is flat, fewer rows win the tie
_HOPE = 0.02  # a stale knot seems this much cheaper, so that it gets tried
_FIRST_HOPE = 0.1  # and an unvisited one this much: it may end a tile, just before a step in cost

# The weights of the newest pass in the running means.
_LEVEL_WEIGHT = 0.3  # at all knots: a neighbour's load moves the whole curve within seconds
_OWN_WEIGHT = 0.15  # and this much more at its own knot, since the shape changes slowly
_ATTENTION_WEIGHT = 0.6  # for the cost of attention, times its share of that pass
_MEMORY = 0.95  # of a visit to a knot, after each pass. A knot that has few is stale
_FORGOTTEN = 1e-9  # after about 400 passes, so that a row count that seemed dear is tried again
_STALL = math.log(1.5)  # a pass may have stalled, so it counts as at most this much too slow


class PassCosts:
    """A running mean of the log of the time at each knot.

    Attention adds to that curve, in proportion to the context. It too is bound by memory for a few
    rows and by arithmetic for more, so a long context leaves fewer rows that are nearly free.
    """

    def __init__(self, reads: Reads | None = None, attention: Attention = _UNNOTICED) -> None:
        """`reads` shapes the first guess at the curve, since more rows wake more experts."""
        memory = [reads(rows) / reads(1) if reads else 1 for rows in _KNOTS.tolist()]
        self._first_logs = np.log(np.hypot(memory, _KNOTS / _FREE_ROWS))
        self._logs = self._first_logs
        self._attention = np.array(attention)
        self._visits = np.zeros(len(_KNOTS))
        self._observations = 0
        self._long_row_s: float | None = None  # a row's time in passes beyond the last knot
        self._seen = NOTHING_SEEN
        self._seconds: list[float] = []  # by row count, once they are asked for

    @property
    def measured(self) -> bool:
        """Whether there have been two passes after the cold ones, since one may have stalled."""
        return self._observations >= _COLD_PASSES + 2

    def __call__(self, rows: int) -> float:
        if not self._seconds:  # fewer rows never take longer
            hope = np.where(self._visits > _FORGOTTEN, _HOPE / (1 + self._visits), _FIRST_HOPE)
            weights = np.exp(_BLEND @ np.maximum.accumulate(self._logs - hope)) * _TAXED
            self._seconds = (weights + self._attention_seconds(self._seen, _ROWS)).tolist()
        if rows <= _MAX_ROWS:
            return self._seconds[rows]
        longest = self._seconds[_MAX_ROWS]
        return max(longest, rows * (self._long_row_s or longest / _MAX_ROWS))

    def after(self, seen: Seen) -> Self:
        """The costs in that context, to be read and not taught."""
        costs = copy.copy(self)
        costs._seen, costs._seconds = seen, []
        return costs

    def observe(self, rows: int, seconds: float, seen: Seen = NOTHING_SEEN) -> None:
        if seconds <= 0:  # a coarse clock can read that
            return
        if rows > _MAX_ROWS:
            self._long_row_s = math.sqrt(seconds / rows * (self._long_row_s or seconds / rows))
            return
        attention = float(self._attention_seconds(seen, rows))
        expected = math.exp(_BLEND[rows] @ self._logs) + attention
        surprise = math.log(seconds / expected)
        self._observations, self._seconds = self._observations + 1, []
        if self._observations <= _COLD_PASSES:
            self._logs = self._logs + surprise
        else:
            self._learn(rows, surprise, attention / expected)

    def _learn(self, rows: int, surprise: float, attention_share: float) -> None:
        """A surprise at a stale knot is believed more, and says less about the other knots."""
        blend = _BLEND[rows]
        stale = 1 / (1 + blend @ self._visits)
        surprise = min(surprise, _STALL + stale)
        self._attention *= math.exp(_ATTENTION_WEIGHT * attention_share * surprise)
        own = max(_OWN_WEIGHT, stale) * blend / (blend @ blend)
        logs = self._logs + surprise * (1 - attention_share) * (_LEVEL_WEIGHT * (1 - stale) + own)
        # A pass shows that fewer rows take no longer, however dear they seemed.
        logs = np.where(rows > _KNOTS, np.minimum(logs, blend @ logs), logs)
        # The knots that no pass has visited follow those beside them, in the first guess's shape.
        self._visits = _MEMORY * self._visits + blend
        known = self._visits > _FORGOTTEN
        errors = np.interp(_LOG_KNOTS, _LOG_KNOTS[known], (logs - self._first_logs)[known])
        self._logs = self._first_logs + errors

    def _attention_seconds(self, seen: Seen, rows: int | np.ndarray) -> np.ndarray:
        reading, by_row = self._attention * seen * math.exp(self._logs[0])
        return np.asarray(np.hypot(reading, by_row * rows))
