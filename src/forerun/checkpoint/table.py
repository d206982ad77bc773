"""A large table that stays in its file, since a pass needs only a row for each token."""

import os
import weakref
from collections.abc import Sequence

import numpy as np

from forerun.arrays import Floats
from forerun.checkpoint.weights import Tensor
from forerun.textfile import damaged, unreadable


class Table:
    """The file is held open, so it may be moved or deleted meanwhile."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        try:
            self._handle = os.open(tensor.path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(tensor.path, error) from error
        weakref.finalize(self, os.close, self._handle)
        self.look_up([0])  # so that the first reply does not wait for an import

    def look_up(self, rows: Sequence[int]) -> Floats:
        """(len(rows), width)."""
        tensor, size = self._tensor, self._tensor.row_bytes
        try:
            data = bytearray().join(
                os.pread(self._handle, size, tensor.offset + i * size) for i in rows
            )
        except OSError as error:
            raise unreadable(tensor.path, error) from error
        if len(data) != len(rows) * size:
            raise damaged(tensor.path, f"ends inside {tensor.name}")
        values = (
            tensor.as_floats(np.frombuffer(data, np.uint8)) if rows else np.empty(0, np.float32)
        )
        return values.reshape(len(rows), tensor.shape[1])
