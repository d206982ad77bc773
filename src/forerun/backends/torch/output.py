"""Logits that stay on their device.

One small transfer brings each row's leaders, which is all that greedy decoding and drafting need.
A whole row follows only when it is asked for.
"""

import math
from typing import Self

import numpy as np
import torch

from forerun.arrays import Floats
from forerun.backends.interface import Output, States

_LEADERS = 8  # the most that a drafter asks for


def to_host(tensor: torch.Tensor) -> Floats:
    # Half-precision values cross the bus before they are widened.
    return tensor.cpu().float().contiguous().numpy()


class DeviceOutput(Output):
    def __init__(self, tensor: torch.Tensor, summary: Floats, states: States) -> None:
        """A row of `summary` has the leaders' ids, then their logits, then the log total."""
        self.states = states
        self._tensor = tensor
        self._summary = summary
        self._count = summary.shape[1] // 2
        self._fetched: dict[int, Floats] = {}

    @classmethod
    def of(cls, tensor: torch.Tensor, states: States) -> Self:
        """This waits for the device, so that a pass is timed whole."""
        wide = tensor.float()
        logits, ids = wide.topk(min(_LEADERS, wide.shape[1]))
        # Ids are exact in f32 up to 2^24, which is more than any vocabulary.
        summary = torch.cat([ids.float(), logits, wide.logsumexp(1, keepdim=True)], dim=1)
        return cls(tensor, to_host(summary), states)

    @property
    def logits(self) -> Floats:
        return to_host(self._tensor)

    def row(self, index: int) -> Floats:
        if index not in self._fetched:
            self._fetched[index] = to_host(self._tensor[index])
        return self._fetched[index]

    def best(self, index: int, count: int) -> tuple[list[int], list[float]]:
        logits = self._summary[index, self._count :][:count]
        if count > self._count or not np.isfinite(logits).all():
            return super().best(index, count)
        return self._summary[index, :count].astype(int).tolist(), logits.tolist()

    def log_total(self, index: int) -> float:
        total = float(self._summary[index, -1])
        return total if math.isfinite(total) else math.nan

    def favourite(self, index: int) -> int | None:
        # A tie goes to the lower id, which torch does not promise.
        ids, logits = self.best(index, 2)
        is_clear = len(ids) == 2 and logits[0] > logits[1] and not math.isnan(self.log_total(index))
        return ids[0] if is_clear else None

    def part(self, rows: slice, states: States) -> "DeviceOutput":
        return DeviceOutput(self._tensor[rows], self._summary[rows], states)
