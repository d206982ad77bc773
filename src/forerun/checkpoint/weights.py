"""Tensors in a model's files, read in pieces into the caller's memory."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from forerun._kernels import Quant
from forerun.arrays import Floats, Ids
from forerun.errors import ForerunError
from forerun.textfile import damaged, unreadable

FLOATS = MappingProxyType({"f32": 4, "bf16": 2, "f16": 2})  # bytes
_INTEGERS = MappingProxyType({"i32": "<i4", "i64": "<i8"})
# For each dtype that can be read, the values and the bytes in one block.
BLOCKS = MappingProxyType(
    {dtype: (1, size) for dtype, size in FLOATS.items()}
    | {quant.name: (quant.block_inputs, quant.block_bytes) for quant in Quant}
)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int  # of its first byte in the file
    # If it is some of the stored rows: the first, and then as in `Linear`.
    first_row: int = 0
    runs: tuple[int, int] | None = None
    interleaved: int = 0  # reading puts the rows back in order
    read_whole: ClassVar[bool] = False  # whether a few of its rows take as long to read as all

    @property
    def quantized(self) -> bool:
        return self.dtype in BLOCKS and self.dtype not in FLOATS

    @property
    def nbytes(self) -> int:
        return self._bytes(self.shape)

    @property
    def row_bytes(self) -> int:
        return self._bytes(self.shape[1:])

    def check_dtype(self) -> None:
        if self.dtype not in BLOCKS:
            raise ForerunError(
                f"{self.path} stores {self.name} as {self.dtype!r}, but the native back end reads "
                "f32, bf16 and f16. Use the unquantised model, with --dtype q8 or q4 to shrink it."
            )

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,)

    def read(self) -> Floats:
        rows = self.shape[0] if self.shape else 1
        raw = self.read_rows(0, rows, np.empty(self.nbytes, np.uint8))
        return self.as_floats(raw).reshape(self.shape)

    def as_floats(self, raw: NDArray[np.uint8]) -> Floats:
        """The values in some rows as stored, flat."""
        if self.quantized:
            import gguf

            return gguf.dequantize(raw, gguf.GGMLQuantizationType[self.dtype.upper()])
        if self.dtype == "bf16":
            bits = raw.view("<u2").astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32)
        return raw.view("<f2" if self.dtype == "f16" else "<f4").astype(np.float32, copy=False)

    def read_rows(self, start: int, stop: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Fill the front of the flat `buffer` with rows as stored, and return that part of it."""
        size = (stop - start) * self.row_bytes
        if not 0 <= start <= stop <= (self.shape[0] if self.shape else 1):
            raise ValueError(f"rows {start}:{stop} are outside the shape {self.shape}")
        if buffer.dtype != np.uint8 or buffer.ndim != 1 or len(buffer) < size:
            raise ValueError(f"the buffer must be flat and hold {size} bytes")
        if not (self.interleaved or self.runs) or not size:
            self._read_stored(self.first_row + start, buffer[:size])
            return buffer[:size]
        places = self._places(np.arange(start, stop))
        first = int(places.min())
        stored = np.empty((places.max() + 1 - first, self.row_bytes), np.uint8)
        self._read_stored(self.first_row + first, stored.ravel())
        buffer[:size] = stored[places - first].ravel()
        return buffer[:size]

    def _places(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these are stored, counted from the first."""
        if self.runs:
            length, period = self.runs
            return rows // length * period + rows % length
        half, pair = np.divmod(rows % self.interleaved, self.interleaved // 2)
        return np.asarray(rows - rows % self.interleaved + 2 * pair + half)

    def _read_stored(self, first_row: int, buffer: NDArray[np.uint8]) -> None:
        self.read_bytes(first_row * self.row_bytes, buffer)

    def read_bytes(self, start: int, buffer: NDArray[np.uint8]) -> None:
        try:
            # Each call opens the file, so threads share no position and nothing needs closing.
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                filled = file.readinto(buffer.data)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if filled != len(buffer):
            raise damaged(self.path, f"ends inside {self.name}")

    def _bytes(self, shape: Sequence[int]) -> int:
        self.check_dtype()
        values, size = BLOCKS[self.dtype]
        return math.prod(shape) // values * size


class Weights(Mapping[str, Tensor]):
    def __init__(
        self,
        tensors: Iterable[Tensor],
        where: Path,
        config: str,
        remedy: str,
        *,
        exact: bool = False,
    ) -> None:
        """For messages, `config` is what gives the shapes, and `remedy` mends a mismatch.

        If `exact`, the format's own engine would use every tensor, where transformers skips some.
        """
        self.exact = exact
        self.config = config
        self._where = where
        self._remedy = remedy
        self._tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            first = self._tensors.setdefault(tensor.name, tensor)
            if first is not tensor and first.path == tensor.path:
                raise damaged(first.path, f"holds {tensor.name!r:.80} twice")
            if first is not tensor:
                raise ForerunError(
                    f"{first.path} and {tensor.path.name} both hold {tensor.name!r:.80}, so they "
                    "come from different saves. Save or download the model into an empty folder."
                )

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def without(self, names: Collection[str], instead: Iterable[Tensor] = ()) -> "Weights":
        kept = (tensor for name, tensor in self.items() if name not in names)
        return Weights([*kept, *instead], self._where, self.config, self._remedy, exact=self.exact)

    def require(self, name: str, shape: Sequence[int]) -> Tensor:
        """The readable tensor `name`, which the config says has this shape, axes of 1 aside."""
        remedy = self._remedy
        if name not in self._tensors:
            if f"{name.removesuffix('.weight')}.qweight" in self._tensors:
                remedy = "They are quantised by AWQ or GPTQ: use the original, with --dtype q4."
            raise ForerunError(f"The weights in {self._where} have no tensor {name}. {remedy}")
        tensor = self._tensors[name]
        tensor.check_dtype()
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ForerunError(
                f"{tensor.path} stores {name} with the shape {tensor.shape}, but {self.config} "
                f"implies {tuple(shape)}. {remedy}"
            )
        if tensor.quantized and len(shape) == 1:
            raise damaged(tensor.path, f"has quantised {name}, which is not a matrix")
        return replace(tensor, shape=tuple(shape))

    def integers(self, name: str, count: int) -> Ids:
        """The values of a tensor that lists so many whole numbers."""
        tensor = self._tensors.get(name)
        if not tensor or tensor.dtype not in _INTEGERS or tensor.shape != (count,):
            raise ForerunError(
                f"The weights in {self._where} have no tensor {name} of {count} integers. "
                f"{self._remedy}"
            )
        values = np.empty(count, _INTEGERS[tensor.dtype])
        tensor.read_bytes(0, values.view(np.uint8))
        return values.astype(np.intp)
