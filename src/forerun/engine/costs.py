"""The time that a model's pass takes at each row count, learnt from the passes that it runs."""

import math

import numpy as np

_KNOTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 2048])
MAX_ROWS = int(_KNOTS[-1])
# (rows, 1 + spans): a 1 for the level, then how much of each span between knots the count covers.
_FEATURES = np.hstack(
    [
        np.ones((MAX_ROWS + 1, 1)),
        np.clip(
            np.log(np.maximum(np.arange(MAX_ROWS + 1), 1)[:, None] / _KNOTS[:-1])
            / np.diff(np.log(_KNOTS)),
            0,
            1,
        ),
    ]
)
# Before any pass: memory-bound up to about ten rows, and compute-bound after.
_FIRST_RISES = np.diff(np.log(np.hypot(1, _KNOTS / 10)))

# Standard deviations, all of log time.
_NOISE = 0.06  # of one measurement
_LEVEL_DRIFT = 0.03  # in a round
_SHAPE_DRIFT = 0.002
_FIRST_DOUBT = [10.0, 0.3] + [0.15] * (len(_KNOTS) - 2)


class PassCosts:
    """A Kalman filter over log time: a level, and the rise between each pair of knots.

    A busy machine moves the level within seconds, while the shape changes slowly. Keeping them
    apart lets a pass at one row count correct the estimates at all the others.
    """

    def __init__(self) -> None:
        self.measured = False
        self._state = np.array([0.0, *_FIRST_RISES])
        self._covariance = np.diag(np.square(_FIRST_DOUBT))
        self._drift = np.diag(np.square([_LEVEL_DRIFT] + [_SHAPE_DRIFT] * len(_FIRST_RISES)))
        self._hopeful: np.ndarray | None = None
        self._seconds: dict[int, float] = {}

    def __call__(self, rows: int) -> float:
        if rows not in self._seconds:
            if self._hopeful is None:
                # Erring low where the shape is in doubt gets those row counts tried again.
                doubt = np.sqrt(np.diag(self._covariance)[1:])
                self._hopeful = self._state.copy()
                self._hopeful[1:] = np.maximum(self._state[1:] - 0.3 * doubt, 0.002)
            within = math.exp(_FEATURES[min(rows, MAX_ROWS)] @ self._hopeful)
            self._seconds[rows] = within * max(1.0, rows / MAX_ROWS)
        return self._seconds[rows]

    def age(self) -> None:
        """A round has passed, so what is known is a little less certain."""
        self._covariance += self._drift

    def observe(self, rows: int, seconds: float) -> None:
        features = _FEATURES[min(rows, MAX_ROWS)]
        spread = self._covariance @ features
        variance = features @ spread + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - features @ self._state
        if abs(surprise) > 3 * math.sqrt(variance):  # a stall, or a new level: not a new shape
            self._covariance[0, 0] += variance
            self._state[0] += math.copysign(1.5 * math.sqrt(variance), surprise)
        else:
            self._state += spread * (surprise / variance)
            self._covariance -= np.outer(spread, spread / variance)
        self.measured = True
        self._hopeful = None
        self._seconds.clear()
