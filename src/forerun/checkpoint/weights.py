"""Tensors in safetensors files, read in pieces into the caller's memory.

The safetensors package maps whole files, which counts against peak memory while weights are
repacked, and it cannot give NumPy a bf16 tensor. The format is a length, a JSON header and bytes.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.arrays import Floats
from forerun.errors import ForerunError
from forerun.text.files import replacement_advice

_ITEM_BYTES = MappingProxyType({"f32": 4, "bf16": 2, "f16": 2})
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # only "f32", "bf16" and "f16" can be read
    shape: tuple[int, ...]
    path: Path
    offset: int  # of its first byte in the file

    @property
    def row_bytes(self) -> int:
        self.check_dtype()
        return math.prod(self.shape[1:]) * _ITEM_BYTES[self.dtype]

    def check_dtype(self) -> None:
        if self.dtype not in _ITEM_BYTES:
            raise ForerunError(
                f"{self.path} stores {self.name} as {self.dtype!r}, but the native back end reads "
                "f32, bf16 and f16. Use the unquantised model, with --dtype q8 or q4 to shrink it."
            )

    def rows(self, start: int, count: int) -> "Tensor":
        """Some of its rows, as a tensor of their own."""
        offset = self.offset + start * self.row_bytes
        return replace(self, shape=(count, *self.shape[1:]), offset=offset)

    def read(self) -> Floats:
        rows = self.shape[0] if self.shape else 1
        raw = self.read_rows(0, rows, np.empty(rows * self.row_bytes, np.uint8))
        if self.dtype == "bf16":
            bits = raw.view("<u2").astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32).reshape(self.shape)
        values = raw.view("<f2" if self.dtype == "f16" else "<f4")
        return values.astype(np.float32, copy=False).reshape(self.shape)

    def read_rows(self, start: int, stop: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Fill the front of the flat `buffer` with rows as stored, and return that part of it."""
        size = (stop - start) * self.row_bytes
        if not 0 <= start <= stop <= (self.shape[0] if self.shape else 1):
            raise ValueError(f"rows {start}:{stop} are outside the shape {self.shape}")
        if buffer.dtype != np.uint8 or buffer.ndim != 1 or len(buffer) < size:
            raise ValueError(f"the buffer must be flat and hold {size} bytes")
        try:
            # Each call opens the file, so threads share no position and nothing needs closing.
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.row_bytes)
                filled = file.readinto(buffer[:size].data)
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if filled != size:
            raise _damaged(self.path, f"ends inside {self.name}")
        return buffer[:size]


class Weights(Mapping[str, Tensor]):
    """The tensors of one or more files. Every header is checked here; no data is read yet."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = tuple(map(Path, paths))
        self._tensors: dict[str, Tensor] = {}
        for path in self.paths:
            for tensor in _read_header(path):
                first = self._tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise ForerunError(
                        f"{first.path} and {path.name} both hold {tensor.name!r}, so they come "
                        "from different saves. Save or download the model into an empty folder."
                    )

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def require(self, name: str, shape: Sequence[int]) -> Tensor:
        """The readable tensor `name`, which config.json says has this shape."""
        remedy = "Use the config.json that was saved with these weights."
        if name not in self._tensors:
            if f"{name.removesuffix('.weight')}.qweight" in self._tensors:
                remedy = "They are quantised by AWQ or GPTQ: use the original, with --dtype q4."
            where = self.paths[0] if len(self.paths) == 1 else self.paths[0].parent
            raise ForerunError(f"The weights in {where} have no tensor {name}. {remedy}")
        tensor = self._tensors[name]
        tensor.check_dtype()
        if tensor.shape != tuple(shape):
            raise ForerunError(
                f"{tensor.path} stores {name} with the shape {tensor.shape}, but config.json "
                f"implies {tuple(shape)}. {remedy}"
            )
        return tensor


def _read_header(path: Path) -> list[Tensor]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            prefix = file.read(8)
            _refuse_other_formats(path, prefix)
            length = int.from_bytes(prefix, "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise _damaged(path, "is cut short, or is not a safetensors file")
            encoded = file.read(length)
    except OSError as error:
        raise _unreadable(path, error) from error
    try:
        entries = json.loads(encoded)
        entries.pop("__metadata__", None)
        tensors, position = [], 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = _counts(entry["data_offsets"])
            dtype, shape = entry["dtype"].lower(), _counts(entry["shape"])
            # The format allows no gap or overlap, so damaged offsets cannot pass for right ones.
            wrong_size = (
                dtype in _ITEM_BYTES and end - begin != math.prod(shape) * _ITEM_BYTES[dtype]
            )
            if begin != position or end < begin or wrong_size:
                raise ValueError(name)
            tensors.append(Tensor(name, dtype, shape, path, 8 + length + begin))
            position = end
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, "has a damaged header") from error
    expected = 8 + length + position
    if size != expected:
        fault = "is cut short" if size < expected else "is too long"
        raise _damaged(path, f"{fault} ({size:,} bytes, not {expected:,})")
    return tensors


def _counts(values: list[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(values)
    return tuple(values)


def _refuse_other_formats(path: Path, prefix: bytes) -> None:
    if prefix == b"version ":
        raise ForerunError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if prefix.startswith((b"GGUF", b"PK\x03\x04")):
        kind = "a GGUF file" if prefix.startswith(b"GGUF") else "a pickle or zip archive"
        raise ForerunError(f"{path} is {kind} under another name. Use the safetensors weights.")


def _damaged(path: Path, fault: str) -> ForerunError:
    return ForerunError(f"{path} {fault}. {replacement_advice(path)}")


def _unreadable(path: Path, error: OSError) -> ForerunError:
    return ForerunError(
        f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
    )
