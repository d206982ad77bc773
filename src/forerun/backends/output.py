"""What a pass returns."""

import math
from collections.abc import Mapping

from forerun import _kernels
from forerun.arrays import Floats

States = Mapping[int, Floats]  # by tap: (rows, hidden_size)


class Output:
    """Rows are in the order of the segments.

    Decoding asks only for what it needs of a row, so that logits can stay on their device.
    """

    def __init__(self, logits: Floats, states: States | None = None) -> None:
        self._logits = logits
        self.states = states or {}

    @property
    def logits(self) -> Floats:
        """All of them: (logit rows, vocab_size)."""
        return self._logits

    def row(self, index: int) -> Floats:
        return self.logits[index, :]

    def best(self, index: int, count: int) -> tuple[list[int], list[float]]:
        """The tokens with a row's highest logits, and those logits."""
        return _kernels.top(self.row(index), count, -math.inf)

    def log_total(self, index: int) -> float:
        """Less this, a row's logits are log-probabilities. NaN if they cannot be."""
        return _kernels.log_total(self.row(index))

    def favourite(self, index: int) -> int | None:
        """The token whose logit is above all others, if that is known without reading the row."""
        return None

    def part(self, rows: slice, states: States) -> "Output":
        return Output(self.logits[rows], states)
