"""Packed matrices: from arrays, or from a checkpoint a few rows at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from forerun._kernels import PANEL, Dtype, Matrix, allocate, packed_bytes
from forerun.arrays import Floats
from forerun.backends.native import store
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
    shape = Dtype[dtype], outputs, inputs
    matrix = Matrix(allocate(packed_bytes(*shape)), *shape)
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


class Layout(NamedTuple):
    dtype: str
    outputs: int
    parts: tuple[Part, ...]

    @property
    def shape(self) -> tuple[Dtype, int, int]:
        return Dtype[self.dtype], self.outputs, self.parts[0].tensor.shape[1]


def load_matrices(layouts: Sequence[Layout], threads: int) -> dict[Layout, Matrix]:
    """Map the matrices from an earlier start, or pack them, never holding a whole tensor.

    They lie end to end, so that small ones share huge pages and the prefetch that runs off the end
    of one lands in the next.
    """
    ends = list(accumulate((packed_bytes(*layout.shape) for layout in layouts), initial=0))
    sources = dict.fromkeys(part.tensor.path for layout in layouts for part in layout.parts)
    description = [
        (
            layout.dtype,
            layout.outputs,
            part.tensor.name,
            part.tensor.offset,
            part.first_half,
            part.step,
        )
        for layout in layouts
        for part in layout.parts
    ]
    path = store.locate(sources, repr(description), ends[-1])
    kept = store.read(path, ends[-1], threads) if path else None
    memory = allocate(ends[-1]) if kept is None else kept
    matrices = {
        layout: Matrix(memory[start:end], *layout.shape)
        for layout, (start, end) in zip(layouts, pairwise(ends), strict=True)
    }
    if kept is None:
        tasks = [
            (matrix, part, starts)
            for layout, matrix in matrices.items()
            for part in layout.parts
            for starts in _reads(part.tensor)
        ]
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(lambda task: _fill(*task), tasks):
                pass  # an error or Ctrl-C here cancels the tasks that have not begun
        if path:
            store.write(path, memory, threads)
    return matrices


def _reads(tensor: Tensor) -> list[range]:
    """The first row of each read, grouped into tasks."""
    starts = range(0, tensor.shape[0], PANEL * max(1, _READ_BYTES // (PANEL * tensor.row_bytes)))
    return [starts[i : i + _READS_PER_TASK] for i in range(0, len(starts), _READS_PER_TASK)]


def _fill(matrix: Matrix, part: Part, starts: range) -> None:
    tensor = part.tensor
    buffer = np.empty(starts.step * tensor.row_bytes, np.uint8)
    for start in starts:
        raw = tensor.read_rows(start, min(start + starts.step, tensor.shape[0]), buffer)
        half = part.first_half + start // HALF_PANEL * part.step
        matrix.fill(raw, Dtype[tensor.dtype], half, part.step)
