"""Matrices that are stored as inputs by outputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.weights import FLOATS, Tensor
from forerun.textfile import damaged


@dataclass(frozen=True, kw_only=True)
class _Transposed(Tensor):
    """A stack of matrices, each of `height` rows as read. A read stays within one of them."""

    read_whole = True
    height: int

    def _read_stored(self, first_row: int, buffer: NDArray[np.uint8]) -> None:
        matrix, row = divmod(first_row, self.height)
        stored = np.empty((self.shape[-1], self.height), f"u{FLOATS[self.dtype]}")
        self.read_bytes(matrix * stored.nbytes, stored.ravel().view(np.uint8))
        rows = buffer.view(stored.dtype).reshape(-1, self.shape[-1])
        rows[:] = stored[:, row : row + len(rows)].T


def transposed(tensor: Tensor) -> Tensor:
    """With its last two axes swapped."""
    if tensor.quantized:
        raise damaged(
            tensor.path, f"has quantised {tensor.name}, though its config does not say so"
        )
    *stack, inputs, outputs = tensor.shape
    shape = *stack, outputs, inputs
    return _Transposed(tensor.name, tensor.dtype, shape, tensor.path, tensor.offset, height=outputs)
