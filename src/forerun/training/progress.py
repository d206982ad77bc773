"""Progress and time left, as lines that suit a terminal and a log file alike."""

import logging
import time

_EVERY_S = 10.0


class Progress:
    def __init__(self, label: str, done: float = 0.0) -> None:
        self._label = label
        self._done_at_start = done
        self._start = self._shown = time.monotonic()

    def update(self, done: float, detail: str) -> None:
        """`done` runs from 0 to 1."""
        now = time.monotonic()
        if done <= self._done_at_start or (now - self._shown < _EVERY_S and done < 1):
            return
        self._shown = now
        done = min(done, 1.0)
        left = (now - self._start) * (1 - done) / (done - self._done_at_start)
        logging.getLogger("forerun").info(
            "%s: %d%%, %s, %s left", self._label, 100 * done, detail, clock(left)
        )


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"
