"""Packed matrices: from arrays, or from a checkpoint a few rows at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from forerun._kernels import PANEL, Arena, Dtype, Matrix
from forerun.arrays import Floats
from forerun.checkpoint.weights import Tensor

BYTES_PER_WEIGHT = {"f32": 4.0, "bf16": 2.0, "f16": 2.0, "q8": 34 / 32, "q4": 18 / 32}
HALF_PANEL = PANEL // 2
_READ_BYTES = 256 * 1024  # read and packed while it is still in L2
_READS_PER_TASK = 32


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def pack(values: Floats, dtype: str) -> Matrix:
    """A matrix from values of shape (outputs, inputs)."""
    outputs, inputs = values.shape
    matrix = Matrix(Arena(), Dtype[dtype], outputs, inputs)
    matrix.fill(np.ascontiguousarray(values, np.float32).ravel().view(np.uint8), Dtype.f32, 0, 1)
    return matrix


def multiply(matrix: Matrix, x: Floats, threads: int) -> Floats:
    """(rows, inputs) -> (rows, outputs)."""
    out = np.empty((len(x), matrix.outputs), np.float32)
    matrix.multiply(np.ascontiguousarray(x, np.float32), out, threads)
    return out


class Part(NamedTuple):
    """A tensor's place in a matrix: each 16 of its rows go to a half panel."""

    tensor: Tensor
    first_half: int = 0
    step: int = 1


class Packer:
    """Lays out a model's matrices, then fills them all, never holding a whole tensor."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._tasks: list[tuple[Matrix, Part, range]] = []

    def add(self, dtype: str, outputs: int, parts: Sequence[Part]) -> Matrix:
        matrix = Matrix(self._arena, Dtype[dtype], outputs, parts[0].tensor.shape[1])
        for part in parts:
            rows = PANEL * max(1, _READ_BYTES // (PANEL * part.tensor.row_bytes))
            starts = range(0, part.tensor.shape[0], rows)
            for first in range(0, len(starts), _READS_PER_TASK):
                self._tasks.append((matrix, part, starts[first : first + _READS_PER_TASK]))
        return matrix

    def fill(self, threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(lambda task: _fill(*task), self._tasks):
                pass  # an error or Ctrl-C here cancels the tasks that have not begun


def _fill(matrix: Matrix, part: Part, starts: range) -> None:
    tensor = part.tensor
    buffer = np.empty(starts.step * tensor.row_bytes, np.uint8)
    for start in starts:
        raw = tensor.read_rows(start, min(start + starts.step, tensor.shape[0]), buffer)
        half = part.first_half + start // HALF_PANEL * part.step
        matrix.fill(raw, Dtype[tensor.dtype], half, part.step)
