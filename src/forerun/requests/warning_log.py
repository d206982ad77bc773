"""Logging what requests are warned of, at a rate that no client can raise."""

import threading
from collections.abc import Iterable
from time import monotonic

from forerun.errors import log

MAX_LINES = 20  # in each period
PERIOD_S = 60.0


class WarningLog:
    """Logs each line once in a period. A request keeps its own warnings, logged or not."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logged: set[str] = set()
        self._since = monotonic()

    def write(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if self._admit(warning):
                log.warning("%s", warning)

    def _admit(self, warning: str) -> bool:
        with self._lock:
            if monotonic() - self._since > PERIOD_S:
                self._logged, self._since = set(), monotonic()
            if warning in self._logged or len(self._logged) == MAX_LINES:
                return False
            self._logged.add(warning)
            return True
