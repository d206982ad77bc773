"""The time that a model's pass takes at each row count, learnt from the passes that it runs."""

import math

import numpy as np

_KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 192])
_MAX_ROWS = int(_KNOTS[-1])  # beyond this, time is in proportion to rows
_SPANS = np.diff(np.log(_KNOTS))
# For each row count, the weights of the knots on either side of it.
_BLEND = np.stack(
    [
        np.interp(np.log(np.arange(_MAX_ROWS + 1).clip(1)), np.log(_KNOTS), knot)
        for knot in np.eye(len(_KNOTS))
    ],
    axis=1,
)

COLD_PASSES = 2  # the first passes may wait for the disk, so nothing lasting is learnt from them

# Standard deviations, of log time.
_NOISE = 0.05  # of one measurement
_LEVEL_DRIFT = 0.03  # in a round
_SLOPE_DRIFT = 0.005
_LEVEL_DOUBT = 10.0
_SLOPE_DOUBT = 0.35  # at first. A slope is 0 where rows are free, and 1 where time is in proportion
_SUSPECT = 0.15  # a pass this much slower than expected may have stalled
_HOPE = 0.3  # estimates err low by this many deviations, so that doubtful row counts get tried


def _covariance(level: float, slope: float) -> np.ndarray:
    """Of log time at the knots, if the level and the slopes vary by so much."""
    alike = 0.5 ** np.abs(np.subtract.outer(*[np.arange(len(_SPANS))] * 2))  # neighbouring slopes
    climb = np.tri(len(_KNOTS), len(_SPANS), -1) * _SPANS
    return np.asarray(level**2 + slope**2 * climb @ alike @ climb.T)


_DRIFT = _covariance(_LEVEL_DRIFT, _SLOPE_DRIFT)
_SHAPE_TOO = _covariance(0, 0.1)  # or a wrong shape could pass for a restless level for ever
_WIDEST = math.log(2 * _MAX_ROWS)  # the most that two knots can differ by
_LAST = -1  # stands for the last pass, at whichever knot


class PassCosts:
    """A Kalman filter over the log of the time at a few row counts.

    A busy machine moves the whole curve within seconds, while its shape changes slowly. Knowing
    that lets a pass at one row count correct the estimates at all the others.
    """

    def __init__(self) -> None:
        self.observations = 0
        self._logs = np.log(np.hypot(1, _KNOTS / 10))  # at first: memory-bound up to ten rows
        self._covariance = _covariance(_LEVEL_DOUBT, _SLOPE_DOUBT)
        self._last = _BLEND[1]
        self._slow: set[int] = set()  # the knots whose last pass was slow
        self._hopeful: np.ndarray | None = None
        self._seconds: dict[int, float] = {}

    def __call__(self, rows: int) -> float:
        if rows not in self._seconds:
            if self._hopeful is None:
                self._hopeful = self._curve()
            within = math.exp(_BLEND[min(rows, _MAX_ROWS)] @ self._hopeful)
            self._seconds[rows] = within * max(1.0, rows / _MAX_ROWS) * (1 + rows / 5000)
        return self._seconds[rows]

    def age(self) -> None:
        """A round has passed, so what is known is a little less certain."""
        self._covariance += _DRIFT

    def observe(self, rows: int, seconds: float) -> None:
        """Accidents only slow a pass down, so a slow one is believed only the second time."""
        blend = _BLEND[min(rows, _MAX_ROWS)]
        seconds /= max(1.0, rows / _MAX_ROWS)
        surprise = math.log(max(seconds, 1e-9)) - blend @ self._logs
        knot, slow = int(blend.argmax()), surprise > _SUSPECT and self.observations > COLD_PASSES
        noise = _NOISE**2
        if slow and not self._slow & {knot, _LAST}:
            noise += 4 * surprise**2
        elif surprise**2 > 9 * (blend @ self._covariance @ blend + noise):
            # Something changed: the shape if only this row count is slow, and else the level.
            scope = np.arange(len(_KNOTS)) >= (knot if slow and _LAST not in self._slow else 0)
            self._covariance += surprise**2 * (np.outer(scope, scope) + _SHAPE_TOO)
        self._slow = self._slow | {knot, _LAST} if slow else self._slow - {knot, _LAST}

        spread = self._covariance @ blend
        gain = spread / (blend @ spread + noise)
        self._logs += gain * surprise
        self._covariance -= np.outer(gain, spread)
        # Over thousands of passes, rounding would wreck the symmetry, and knots that are never
        # visited could wander without bound.
        self._covariance = (self._covariance + self._covariance.T) / 2
        here = blend @ self._logs
        self._logs = self._logs.clip(here - _WIDEST, here + _WIDEST)
        self.observations += 1
        if self.observations <= COLD_PASSES:
            self._covariance += _LEVEL_DOUBT**2
        self._last = blend
        self._hopeful = None
        self._seconds.clear()

    def _curve(self) -> np.ndarray:
        spread = self._covariance @ self._last
        # The doubt at each knot, relative to the last pass.
        doubt = np.sqrt(np.abs(self._covariance.diagonal() - 2 * spread + self._last @ spread))
        # Fewer rows never take longer. Where two knots disagree on that, the staler gives way.
        ceiling = np.minimum.accumulate((self._logs + doubt)[::-1])[::-1]
        ceiling = np.maximum(ceiling, self._logs - 3 * doubt)
        return np.asarray(np.maximum.accumulate(np.minimum(self._logs - _HOPE * doubt, ceiling)))
