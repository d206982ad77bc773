"""The choices that both trainers share."""

import math
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError

MAX_EPOCHS = 1000


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    prompts: Path
    out: Path
    data: Path  # where replies are kept
    epochs: int
    learning_rate: float
    minutes: float | None = None
    holdout: float = 0.1
    save_every_s: float = 60.0

    def __post_init__(self) -> None:
        if not 1 <= self.epochs <= MAX_EPOCHS:
            raise ForerunError(f"--epochs must be from 1 to {MAX_EPOCHS}, not {self.epochs}")
        if not 0 < self.learning_rate <= 1:
            raise ForerunError(
                f"--learning-rate must be above 0 and at most 1, not {self.learning_rate}"
            )
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise ForerunError(f"--minutes must be a number above 0, not {self.minutes}")
        if not 0 < self.holdout <= 0.5:
            raise ForerunError(f"--holdout must be above 0 and at most 0.5, not {self.holdout}")

    @property
    def seconds(self) -> float:
        return math.inf if self.minutes is None else 60 * self.minutes
