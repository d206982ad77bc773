"""Copies of a module tree that share its weights, so that we can rewire one and spare the other."""

import copy
import functools
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

# What may refer back into the module tree, and so has to be copied with it.
_STRUCTURE = (nn.Module, PreTrainedConfig, dict, list, set, types.MethodType, functools.partial)


def make_twin(module: nn.Module) -> nn.Module:
    """New modules and configs, in evaluation mode, over the same tensors."""
    shared: list[object] = []
    for part in module.modules():
        shared += [value for value in vars(part).values() if not isinstance(value, _STRUCTURE)]
        shared += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
    # Passes overwrite two things in place: RoPE frequencies, and weights in RWKV.
    shared += [buffer for name, buffer in module.named_buffers() if not name.endswith("inv_freq")]
    if not any(hasattr(part, "layers_are_rescaled") for part in module.modules()):
        shared += module.parameters()
    return copy.deepcopy(module, {id(value): value for value in shared}).eval()


def find_layers(module: nn.Module, num_layers: int) -> nn.ModuleList | None:
    """The decoder's stack of layers: the heaviest list of that length."""
    stacks = [
        part
        for part in module.modules()
        if isinstance(part, nn.ModuleList) and len(part) == num_layers
    ]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=None)


def skip_layers(stack: nn.ModuleList, layers: Collection[int], num_results: int | None) -> None:
    """Turn layers into the identity. The others keep their indices, and so their masks."""
    for index in layers:
        stack[index] = _Skipped(stack[index], num_results)


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module, num_results: int | None) -> None:
        super().__init__()
        # A model's loop may read labels such as `attention_type` from its layers.
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str | int)})
        self._num_results = num_results  # None if layers return a bare tensor, not a tuple

    def forward(self, hidden_states: torch.Tensor, *_args: Any, **_kwargs: Any) -> Any:
        if self._num_results is None:
            return hidden_states
        return (hidden_states, *[None] * (self._num_results - 1))
