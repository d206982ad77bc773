"""The time that a model's pass takes at each row count, learnt from the passes that it runs."""

import math

import numpy as np

_KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 2048])
_MAX_ROWS = int(_KNOTS[-1])
_SPANS = np.diff(np.log(_KNOTS))
# For each row count, the weights of the knots on either side of it.
_BLEND = np.stack(
    [
        np.interp(np.log(np.arange(_MAX_ROWS + 1).clip(1)), np.log(_KNOTS), knot)
        for knot in np.eye(len(_KNOTS))
    ],
    axis=1,
)

# Standard deviations, of log time.
_NOISE = 0.05  # of one measurement
_LEVEL_DRIFT = 0.03  # in a round
_SLOPE_DRIFT = 0.005
_SLOPE_DOUBT = 0.35  # at first. A slope is 0 where rows are free, and 1 where time is in proportion
_HOPE = 0.3  # estimates err low by this many deviations, so that doubtful row counts get tried


def _covariance(level: float, slope: float) -> np.ndarray:
    """Of log time at the knots, if the level and the slopes vary by so much."""
    alike = 0.5 ** np.abs(np.subtract.outer(*[np.arange(len(_SPANS))] * 2))  # neighbouring slopes
    climb = np.tri(len(_KNOTS), len(_SPANS), -1) * _SPANS
    return np.asarray(level**2 + slope**2 * climb @ alike @ climb.T)


_DRIFT = _covariance(_LEVEL_DRIFT, _SLOPE_DRIFT)


class PassCosts:
    """A Kalman filter over the log of the time at a few row counts.

    A busy machine moves the whole curve within seconds, while its shape changes slowly. Knowing
    that lets a pass at one row count correct the estimates at all the others.
    """

    def __init__(self) -> None:
        self.measured = False
        self._logs = np.log(np.hypot(1, _KNOTS / 10))  # at first: memory-bound up to ten rows
        self._covariance = _covariance(10.0, _SLOPE_DOUBT)
        self._last = _BLEND[1]
        self._hopeful: np.ndarray | None = None
        self._seconds: dict[int, float] = {}

    def __call__(self, rows: int) -> float:
        if rows not in self._seconds:
            if self._hopeful is None:
                spread = self._covariance @ self._last
                # The doubt at each knot, relative to the last pass.
                variance = self._covariance.diagonal() - 2 * spread + self._last @ spread
                low = self._logs - _HOPE * np.sqrt(np.abs(variance))
                self._hopeful = np.maximum.accumulate(low)  # more rows never take less time
            within = math.exp(_BLEND[min(rows, _MAX_ROWS)] @ self._hopeful)
            self._seconds[rows] = within * max(1.0, rows / _MAX_ROWS) * (1 + rows / 5000)
        return self._seconds[rows]

    def age(self) -> None:
        """A round has passed, so what is known is a little less certain."""
        self._covariance += _DRIFT

    def observe(self, rows: int, seconds: float) -> None:
        blend = _BLEND[min(rows, _MAX_ROWS)]
        spread = self._covariance @ blend
        variance = blend @ spread + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - blend @ self._logs
        limit = 3 * math.sqrt(variance)
        self._logs += spread * (min(max(surprise, -limit), limit) / variance)
        if abs(surprise) > limit:  # a stall or a real change: go part of the way, and doubt more
            self._covariance += 10 * _DRIFT
        else:
            self._covariance -= np.outer(spread, spread / variance)
        self.measured = True
        self._last = blend
        self._hopeful = None
        self._seconds.clear()
