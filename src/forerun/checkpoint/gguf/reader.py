"""The `gguf` package's reader, made quick on a vocabulary and safe on a damaged file.

As it comes, it makes several NumPy arrays for each token and merge, which takes many seconds and
over a gigabyte, and it believes every count in the file. Importing it takes a tenth of a second.
"""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

MAX_HEADER_BYTES = 128 * 2**20  # the largest vocabularies take about 16 MB
MAX_ITEMS = 2**22  # in all arrays together
MAX_KEYS = 2**12
MAX_TENSORS = 2**14
# Types that the package has dropped, or does not know yet.
_OTHER_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"}
_TYPE_NAMES = _OTHER_TYPES | {kind.value: kind.name for kind in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")

Entry = tuple[str, str, list[int], int]  # a tensor's name, type, shape and place in the file


class Fault(Exception):
    """What is wrong with a file. It finishes the sentence "FILE ..."."""


def read(path: Path) -> tuple[dict[str, Any], list[Entry]]:
    """The metadata as Python values, and the tensors. Raises `Fault` and `OSError`."""
    try:
        reader = _Reader(path)
        return {key: _value(field) for key, field in reader.fields.items()}, reader.entries
    except UnicodeDecodeError as error:
        raise Fault("has a damaged header, with text that is not UTF-8") from error
    except (KeyError, ValueError) as error:
        raise Fault(f"has a damaged header ({str(error)[:100]!r})") from error


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # the 0.6 that was meant, not 0.60000002
    return field.contents()


class _Reader(GGUFReader):
    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(count, MAX_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _check_count(count, MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array becomes one part, which is a list."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._items += count
        _check_count(self._items, MAX_ITEMS, "values in arrays")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("an array of arrays")
        if kind == GGUFValueType.STRING:
            values, end = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), start + numbers.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _strings(self, at: int, count: int) -> tuple[list[str], int]:
        data, strings = self.data.data[:MAX_HEADER_BYTES], []
        size, unpack = len(data), _LENGTH.unpack_from
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + unpack(data, at)[0] if start <= size else start
            if at > size:
                self._check_end(at)
            strings.append(str(data[start:at], "utf-8"))
        return strings, at

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """No data is touched, and a type may be one that the package does not know."""
        self.entries: list[Entry] = []
        for field in fields:
            *_, dimensions, kind, offset = field.parts
            if not 1 <= len(dimensions) <= 4 or offset[0] % self.alignment:
                raise ValueError(f"the entry of {field.name}")
            name = _TYPE_NAMES.get(int(kind[0]), f"type {kind[0]}").lower()
            place = int(start_offs) + int(offset[0])
            self.entries.append((field.name, name, dimensions.tolist()[::-1], place))

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise Fault("is cut short, or has a length in its header that goes past its end")
        if end > MAX_HEADER_BYTES:
            raise Fault(f"has a damaged header, or one of over {MAX_HEADER_BYTES >> 20} MiB")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Fault(f"has a damaged header, which counts {count:,} {what} (at most {limit:,})")
