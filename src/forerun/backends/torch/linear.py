"""Linear layers that score a few rows for about the price of one, in f32 on x86 processors.

torch sends f32 products to MKL, which can take three times as long for 4 rows as for 1. That would
eat the gain of speculation. oneDNN, which torch also ships, reads the same weights once.
"""

import platform

import torch
from torch import nn

_MIN_WEIGHTS = 2**18  # below this, oneDNN's cost per call outweighs the gain


def speed_up_linears(module: nn.Module) -> None:
    """Reroute the large f32 layers of `module`, which must be ours to change."""
    if not _has_onednn():
        return
    for part in module.modules():
        if type(part) is nn.Linear and _is_large_dense_f32(part.weight):
            part.__class__ = _OneDnnLinear


class _OneDnnLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _multiply(input, self.weight, self.bias)


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if x.numel() == 0:  # an expert that no token chose
        return nn.functional.linear(x, weight, bias)
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def _is_large_dense_f32(weight: torch.Tensor) -> bool:
    return (
        type(weight) is nn.Parameter  # quantised and sharded weights are subclasses
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.is_contiguous()
        and weight.numel() >= _MIN_WEIGHTS
    )


def _has_onednn() -> bool:
    """The operator is the one that torch.compile emits, but it is private, so try it first."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    x = torch.arange(4, dtype=torch.float32, device="cpu").view(2, 2)
    try:
        return torch.equal(_multiply(x, x, x[0]), nn.functional.linear(x, x, x[0]))
    except (AttributeError, RuntimeError):
        return False
