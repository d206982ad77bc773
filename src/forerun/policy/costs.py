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
_UNNOTICED = Attention(1e-12, 1e-12)

# The row counts whose times are estimated: every small one, then steps of about a tile.
_KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 192])
_MAX_ROWS = int(_KNOTS[-1])  # a longer pass is a prompt's, and says nothing about short ones
_ROWS = np.arange(_MAX_ROWS + 1)
_SPANS = np.diff(np.log(_KNOTS))
# For each row count, the weights of the knots on either side of it.
_BLEND = np.stack(
    [np.interp(np.log(_ROWS.clip(1)), np.log(_KNOTS), knot) for knot in np.eye(len(_KNOTS))],
    axis=1,
)

# The filter's state has the log of the time at each knot, and then those of `Attention` in seconds.
_CURVE, _ATTENTION = slice(len(_KNOTS)), slice(len(_KNOTS), None)
_STATES = len(_KNOTS) + len(Attention._fields)

_COLD_PASSES = 2  # the first passes may wait for the disk, so nothing lasting is learnt from them
_FREE_ROWS = 10  # the first guess at the curve: bound by memory up to here, and by arithmetic after
_ROW_TAX = 1 / 5000  # of a pass, for each row: where the curve is flat, fewer rows win the tie
_TAXED = 1 + _ROW_TAX * _ROWS
_SHORTEST_S = 1e-9  # a coarse clock can read 0, which has no logarithm

# Standard deviations, of log time. A slope is 0 where rows are free, and 1 where time is in
# proportion to them.
_LEAST_NOISE, _MOST_NOISE = 0.05, 0.2  # of one measurement, as recorded on shared machines
_NOISE_WEIGHT = 0.03  # of the newest in its running mean
_LEVEL_DRIFT = 0.04  # in a round: a neighbour's load can change the speed by half in 100 rounds
_SLOPE_DRIFT = 0.015  # that load may slow memory and not arithmetic, which changes the shape
_LEVEL_DOUBT = 10.0  # at first, a pass may take microseconds or minutes
_SLOPE_DOUBT = 0.35  # and a slope may be anything from 0 to 1
_SLOPE_DOUBT_AT_A_JUMP = 0.1  # or a wrong shape could pass for a restless level for ever
_ATTENTION_DOUBT = 0.7  # machines differ that much in their arithmetic, for the same memory
_HOPE = 0.3  # estimates err low by this many deviations, so that doubtful row counts get tried
_RARE = 3  # deviations: a surprise beyond this is a change, and not noise
_SUSPECT = _RARE  # a pass this much slower than expected may have stalled
_STALL_NOISE = 2  # times its surprise is the deviation of such a pass, so that it hardly counts
_SLOPE_LIKENESS = 0.5  # the correlation of neighbouring slopes, since curves are smooth

# An idle model's estimate returns towards its usual level, or a busy moment would keep it idle.
_RETURN = 0.15  # of the way, in a round
_USUAL_RISE, _USUAL_FALL = 0.01, 0.2  # how far that level follows a slower and a faster pass

# Time lies between constant and in proportion to rows, give or take a factor for a new tile.
_LEEWAY = math.log(2)
_ATTENTION_LEEWAY = math.log(30)  # from the first guess
_LAST = -1  # stands for the last pass, at whichever knot


def _covariance(level: float, slope: float, attention: float) -> np.ndarray:
    """Of the state, if the level, the slopes and the costs of attention vary by so much."""
    alike = _SLOPE_LIKENESS ** np.abs(np.subtract.outer(*[np.arange(len(_SPANS))] * 2))
    climb = np.tri(len(_KNOTS), len(_SPANS), -1) * _SPANS
    shape = attention**2 * np.eye(_STATES)
    shape[_CURVE, _CURVE] = slope**2 * climb @ alike @ climb.T
    return level**2 + shape


_DRIFT = _covariance(_LEVEL_DRIFT, _SLOPE_DRIFT, _SLOPE_DRIFT)
_SHAPE_AT_A_JUMP = _covariance(0, _SLOPE_DOUBT_AT_A_JUMP, _SLOPE_DOUBT_AT_A_JUMP)


class PassCosts:
    """A Kalman filter over the log of the time at a few row counts.

    A busy machine moves the whole curve within seconds, while its shape changes slowly. Knowing
    that lets a pass at one row count correct the estimates at all the others. On recorded passes
    of SmolLM2-1.7B in q8 and q4, it predicts the next to 4.6% and 6.5% on average. Running means
    at each knot reach 5.7% and 11.2%, and with a shared level 5.3% and 9.8%.

    Attention adds to that curve, in proportion to the context. It too is bound by memory for a few
    rows and by arithmetic for more, so a long context leaves fewer rows that are nearly free.
    """

    def __init__(self, reads: Reads | None = None, attention: Attention = _UNNOTICED) -> None:
        """`reads` shapes the first guess at the curve, since more rows wake more experts."""
        memory = [reads(rows) / reads(1) if reads else 1 for rows in _KNOTS.tolist()]
        self._observations = 0
        self._logs = np.log(
            [*np.hypot(memory, _KNOTS / _FREE_ROWS), *np.fmax(attention, _UNNOTICED)]
        )
        self._first_attention = self._logs[_ATTENTION] - self._logs[0]
        self._covariance = _covariance(_LEVEL_DOUBT, _SLOPE_DOUBT, _ATTENTION_DOUBT)
        self._last = _BLEND[1]
        self._slow: set[int] = set()  # the knots whose last pass was slow
        self._highest = 0  # the last knot that a pass has reached
        self._long_row_s: float | None = None  # a row's time in passes beyond the last knot
        self._noise = _LEAST_NOISE**2
        self._usual = math.inf  # the log of a one-row pass's time
        self._is_idle = False  # since the last round
        self._seconds: list[float] = []  # by row count, once they are asked for

    @property
    def measured(self) -> bool:
        """Whether there have been two passes after the cold ones, since one may have stalled."""
        return self._observations >= _COLD_PASSES + 2

    def __call__(self, rows: int) -> float:
        self._seconds = self._seconds or self._curve().tolist()
        if rows <= _MAX_ROWS:
            return self._seconds[rows]
        longest = self._seconds[_MAX_ROWS]
        return max(longest, rows * (self._long_row_s or longest / _MAX_ROWS))

    def after(self, seen: Seen) -> Self:
        """The costs in that context, to be read and not taught."""
        costs, (reading, by_row) = copy.copy(self), np.exp(self._logs[_ATTENTION]) * seen
        costs._seconds = (self._curve() + np.hypot(reading, by_row * _ROWS)).tolist()
        return costs

    def age(self) -> None:
        """A round has passed, so what is known is a little less certain."""
        self._covariance += _DRIFT
        if self._is_idle and self._logs[0] > self._usual:
            self._logs -= _RETURN * (self._logs[0] - self._usual)
            self._seconds = []
        self._is_idle = True

    def observe(self, rows: int, seconds: float, seen: Seen = NOTHING_SEEN) -> None:
        seconds = max(seconds, _SHORTEST_S)
        if rows > _MAX_ROWS:
            self._long_row_s = math.sqrt(seconds / rows * (self._long_row_s or seconds / rows))
            return
        blend = _BLEND[rows]
        expected, slopes = self._expect(rows, seen)
        surprise = math.log(seconds / expected)
        noise = self._judge(int(blend.argmax()), slopes, surprise)
        spread = self._covariance @ slopes
        gain = spread / (slopes @ spread + noise)
        self._logs += gain * surprise
        self._covariance -= np.outer(gain, spread)
        # Over thousands of passes, rounding would wreck the symmetry, and knots that are never
        # visited could wander without bound.
        self._covariance = (self._covariance + self._covariance.T) / 2
        self._bound(rows)
        self._observations += 1
        if self._observations <= _COLD_PASSES:
            self._covariance += _LEVEL_DOUBT**2
        level = self._logs[0]
        self._usual = min(self._usual, level) if not self.measured else self._usual
        self._usual += (_USUAL_RISE if level > self._usual else _USUAL_FALL) * (level - self._usual)
        self._last, self._is_idle, self._seconds = blend, False, []

    def _expect(self, rows: int, seen: Seen) -> tuple[float, np.ndarray]:
        """A pass's seconds, and how their logarithm moves with each part of the state."""
        weights = math.exp(_BLEND[rows] @ self._logs[_CURVE])
        reading, by_row = np.exp(self._logs[_ATTENTION]).tolist()
        parts = reading * seen.total, by_row * seen.by_row * rows
        attention = math.hypot(*parts)
        shares = [part**2 / attention if attention else 0.0 for part in parts]
        seconds = weights + attention
        return seconds, np.concatenate([weights * _BLEND[rows], shares]) / seconds

    def _bound(self, rows: int) -> None:
        curve, attention = self._logs[_CURVE], self._logs[_ATTENTION]
        here, in_proportion = _BLEND[rows] @ curve, np.log(_KNOTS / rows)
        np.maximum(curve, np.minimum(0, in_proportion) + (here - _LEEWAY), out=curve)
        np.minimum(curve, np.maximum(0, in_proportion) + (here + _LEEWAY), out=curve)
        first = self._first_attention + curve[0]
        np.clip(attention, first - _ATTENTION_LEEWAY, first + _ATTENTION_LEEWAY, out=attention)

    def _judge(self, knot: int, slopes: np.ndarray, surprise: float) -> float:
        """The variance of a measurement. One that shows a change also widens the filter's doubt.

        Accidents only slow a pass down, so a slow one is believed only the second time.
        """
        noise, doubt = self._noise, slopes @ self._covariance @ slopes
        slow = surprise > _SUSPECT * math.sqrt(noise) and self._observations > _COLD_PASSES
        excess = min(surprise**2 / (doubt + noise), _RARE**2) - 1
        self._noise = min(
            max(noise * (1 + _NOISE_WEIGHT * excess), _LEAST_NOISE**2), _MOST_NOISE**2
        )
        if slow and not self._slow & {knot, _LAST}:
            noise += (_STALL_NOISE * surprise) ** 2
        elif surprise**2 > _RARE**2 * (doubt + noise):
            # The shape is wrong if only this row count is slow, or it is the most so far. Else
            # the level has changed.
            is_shape = (slow and _LAST not in self._slow) or knot > self._highest
            scope = np.arange(_STATES) >= (knot if is_shape else 0)
            self._covariance += surprise**2 * (np.outer(scope, scope) + _SHAPE_AT_A_JUMP)
        self._slow = self._slow | {knot, _LAST} if slow else self._slow - {knot, _LAST}
        self._highest = max(self._highest, knot)
        return noise

    def _curve(self) -> np.ndarray:
        """The seconds for each row count up to the last knot, with nothing cached."""
        logs, covariance = self._logs[_CURVE], self._covariance[_CURVE, _CURVE]
        spread = covariance @ self._last
        # The doubt at each knot, relative to the last pass.
        doubt = np.sqrt(np.abs(covariance.diagonal() - 2 * spread + self._last @ spread))
        # Fewer rows never take longer. Where two knots disagree on that, the staler gives way.
        ceiling = np.minimum.accumulate((logs + doubt)[::-1])[::-1]
        ceiling = np.maximum(ceiling, logs - _RARE * doubt)
        hopeful = np.maximum.accumulate(np.minimum(logs - _HOPE * doubt, ceiling))
        return np.asarray(np.exp(_BLEND @ hopeful) * _TAXED)
