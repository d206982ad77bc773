"""The `Cache` of the torch back end."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch

from forerun.arrays import Floats
from forerun.backends.pending import PendingTree
from forerun.backends.torch.device import within_memory

FEWER_TOKENS = "send a shorter prompt or fewer requests at once, or lower --context"
_BLOCK = 64  # buffers grow by whole blocks of tokens
# (layer, 0 for keys or 1 for values) -> (1, heads, capacity, head_dim)
_Buffers = dict[tuple[int, int], torch.Tensor]


class TorchCache:
    """Every layer's keys and values, in slots for the committed tokens and then the pending ones.

    Layers with a sliding window keep their whole past too, so that any length can be restored. A
    pass writes only beyond the slots in use, so one that fails leaves them as they were. A fork
    copies its slots.

    A cache without `rollback` has no slots. Its `state` is the model's own kind of cache.
    """

    fingerprint = ""  # torch rounds by the shape of a pass, so a stored cache could change a reply

    def __init__(self, *, rollback: bool, committed: int = 0) -> None:
        self.tree = PendingTree(committed)
        self.state: Any = None  # the model makes it in its first pass
        self._buffers: _Buffers = {}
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
            within_memory(lambda: self._move(slots, committed + in_place), FEWER_TOKENS)
        self.tree.settle(committed + len(path))

    def reachable(self, length: int) -> int:
        return min(length, len(self)) if self._rollback else 0

    def mark(self, lengths: Collection[int]) -> None:
        pass  # it keeps either its whole past, or none that it can go back to

    def truncate(self, length: int) -> None:
        self.tree.check_length(length)
        self._check_keeping(length)
        self.tree.settle(length)

    def fork(self, length: int) -> "TorchCache":
        self.tree.check_length(length)
        if not self._rollback:
            raise ValueError("a recurrent state cannot be forked")
        other = TorchCache(rollback=True, committed=length)
        other._buffers = within_memory(lambda: self._copy(length), FEWER_TOKENS)
        return other

    def write(self, name: tuple[int, int], states: torch.Tensor) -> torch.Tensor:
        """Store keys or values after the slots in use, and return a view up to their end."""
        start, end = self.num_slots, self.num_slots + states.shape[2]
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[2] < end:
            buffer = self._buffers[name] = _grown(states if buffer is None else buffer, start, end)
        buffer[:, :, start:end] = states
        return buffer[:, :, :end]

    def keys_and_values(self, layer: int, start: int) -> tuple[Floats, Floats]:
        """Of the committed tokens from `start` on, each as (tokens, heads * head_dim)."""
        if not self._rollback:
            raise ValueError("this cache holds no keys and values")
        keys, values = (
            states[0, :, start : len(self)].transpose(0, 1).flatten(1).cpu().float().numpy()
            for states in (self._buffers[layer, 0], self._buffers[layer, 1])
        )
        return keys, values

    def scratch_state(self) -> Any:
        """A copy for a pass to change. Keys and values are replaced, never written, so shared."""
        return copy.deepcopy(self.state, {id(each): each for each in self._in_state()})

    def bytes_per_token(self) -> int:
        tensors = [*self._buffers.values(), *self._in_state()]
        return max(1, sum(each[..., :1, :].nbytes for each in tensors))

    def _in_state(self) -> list[torch.Tensor]:
        """The keys and values of a hybrid model's attention layers."""
        layers = getattr(self.state, "layers", ())
        found = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return [each for each in found if isinstance(each, torch.Tensor) and each.ndim > 1]

    def _check_keeping(self, num_slots: int) -> None:
        if not self._rollback and num_slots != self.num_slots:
            raise ValueError("a recurrent state cannot be rolled back")

    @torch.inference_mode()
    def _move(self, slots: Sequence[int], start: int) -> None:
        """Copy these slots to consecutive ones from `start`."""
        buffers = self._buffers.values()
        index = {d: torch.tensor(slots, device=d) for d in {buffer.device for buffer in buffers}}
        # Allocate everything before the first write, so that a full device changes nothing.
        moved = [buffer.index_select(2, index[buffer.device]) for buffer in buffers]
        for buffer, states in zip(buffers, moved, strict=True):
            buffer[:, :, start : start + len(slots)] = states

    @torch.inference_mode()
    def _copy(self, length: int) -> _Buffers:
        return {name: _grown(buffer, length, length) for name, buffer in self._buffers.items()}


def _grown(buffer: torch.Tensor, keep: int, needed: int) -> torch.Tensor:
    # An eighth to spare makes the copying constant per token and wastes little device memory.
    capacity = ((needed + needed // 8) // _BLOCK + 1) * _BLOCK
    grown = buffer.new_empty((*buffer.shape[:2], capacity, buffer.shape[3]))
    grown[:, :, :keep] = buffer[:, :, :keep]
    return grown
