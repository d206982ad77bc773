"""The random choices of unseeded sampling, in one place, so that tests can enumerate them."""

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats


class FreshRandomness:
    """Every choice takes a new number from the generator, so none is used twice."""

    def __init__(self, generator: np.random.Generator | None = None) -> None:
        self._generator = generator or np.random.default_rng()

    def flip(self, chance: float) -> bool:
        """True with probability min(1, chance); never at 0."""
        return self._generator.random() < chance

    def draw(self, probs: Floats) -> int:
        """An index with probability proportional to `probs`; never one of weight 0."""
        return _kernels.draw(probs, self._generator.random())
