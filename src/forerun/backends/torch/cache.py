"""The `Cache` of the torch back end, over whichever kind of memory a model needs."""

from collections.abc import Collection, Sequence
from typing import Generic, Protocol, Self, TypeVar

import torch

from forerun.arrays import Floats
from forerun.backends.pending import PendingTree
from forerun.backends.torch.device import within_memory

FEWER_TOKENS = "send a shorter prompt or fewer requests at once, or lower --context"
_BLOCK = 64  # buffers grow by whole blocks of tokens


class Memory(Protocol):
    """What a model remembers of a sequence. Slots hold the committed tokens, then the pending."""

    def move(self, slots: Sequence[int], start: int) -> None:
        """Copy these slots to consecutive ones from `start`."""

    def copy(self, length: int) -> Self: ...

    def bytes_per_token(self) -> int: ...


M = TypeVar("M", bound=Memory)


class TorchCache(Generic[M]):
    def __init__(self, memory: M, *, rollback: bool, committed: int = 0) -> None:
        self.memory = memory
        self.tree = PendingTree(committed)
        self._rollback = rollback

    def __len__(self) -> int:
        return self.tree.committed

    @property
    def num_slots(self) -> int:
        return self.tree.committed + len(self.tree.parents)

    def commit(self, path: Sequence[int]) -> None:
        self.tree.check_path(path)
        committed = len(self)
        self._check_keeping(committed + len(path))
        in_place = sum(node == index for index, node in enumerate(path))  # a prefix of the path
        if slots := [committed + node for node in path[in_place:]]:
            within_memory(lambda: self.memory.move(slots, committed + in_place), FEWER_TOKENS)
        self.tree.settle(committed + len(path))

    def reachable(self, length: int) -> int:
        return min(length, len(self)) if self._rollback else 0

    def mark(self, lengths: Collection[int]) -> None:
        pass  # it keeps either its whole past, or none that it can go back to

    def truncate(self, length: int) -> None:
        self.tree.check_length(length)
        self._check_keeping(length)
        self.tree.settle(length)

    def fork(self, length: int) -> "TorchCache[M]":
        self.tree.check_length(length)
        if not self._rollback:
            raise ValueError("a recurrent state cannot be forked")
        memory = within_memory(lambda: self.memory.copy(length), FEWER_TOKENS)
        return TorchCache(memory, rollback=True, committed=length)

    def keys_and_values(self, layer: int, start: int) -> tuple[Floats, Floats]:
        """Of the committed tokens from `start` on, each as (tokens, heads * head_dim)."""
        if not isinstance(self.memory, KeyValues):
            raise ValueError("this cache holds no keys and values")
        keys, values = (
            states[0, :, start : len(self)].transpose(0, 1).flatten(1).cpu().float().numpy()
            for states in self.memory.layer(layer)
        )
        return keys, values

    def _check_keeping(self, num_slots: int) -> None:
        if not self._rollback and num_slots != self.num_slots:
            raise ValueError("a recurrent state cannot be rolled back")


class KeyValues:
    """Every layer's keys and values, in buffers with room to grow.

    Layers with a sliding window keep their whole past too, so that any length can be restored. A
    pass writes only beyond the slots in use, so one that fails leaves them as they were.
    """

    def __init__(self) -> None:
        # (layer, 0 for keys or 1 for values) -> (1, heads, capacity, head_dim)
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}

    def write(
        self, layer: int, start: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store new states from slot `start` on, and return views of all slots up to their end."""
        return self._write((layer, 0), start, keys), self._write((layer, 1), start, values)

    def layer(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._buffers[layer, 0], self._buffers[layer, 1]

    def _write(self, name: tuple[int, int], start: int, states: torch.Tensor) -> torch.Tensor:
        end = start + states.shape[2]
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[2] < end:
            buffer = self._buffers[name] = _grown(states if buffer is None else buffer, start, end)
        buffer[:, :, start:end] = states
        return buffer[:, :, :end]

    @torch.inference_mode()
    def move(self, slots: Sequence[int], start: int) -> None:
        buffers = self._buffers.values()
        index = {d: torch.tensor(slots, device=d) for d in {buffer.device for buffer in buffers}}
        # Allocate everything before the first write, so that a full device changes nothing.
        moved = [buffer.index_select(2, index[buffer.device]) for buffer in buffers]
        for buffer, states in zip(buffers, moved, strict=True):
            buffer[:, :, start : start + len(slots)] = states

    @torch.inference_mode()
    def copy(self, length: int) -> "KeyValues":
        other = KeyValues()
        other._buffers = {name: _grown(b, length, length) for name, b in self._buffers.items()}
        return other

    def bytes_per_token(self) -> int:
        return sum(buffer[:, :, :1].nbytes for buffer in self._buffers.values())


def _grown(buffer: torch.Tensor, keep: int, needed: int) -> torch.Tensor:
    # An eighth to spare makes the copying constant per token and wastes little device memory.
    capacity = ((needed + needed // 8) // _BLOCK + 1) * _BLOCK
    grown = buffer.new_empty((*buffer.shape[:2], capacity, buffer.shape[3]))
    grown[:, :, :keep] = buffer[:, :, :keep]
    return grown
