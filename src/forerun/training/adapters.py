"""Training a low-rank change to each matrix of a model (Hu et al. 2021, LoRA).

The matrices then need no gradients and no moments, which saves a third of the arithmetic and most
of the memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

RANK = 32
RATE = 6  # times the learning rate that suits whole matrices


class Adapted(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, chance: torch.Generator) -> None:
        super().__init__()
        self.linear = linear
        down = torch.randn(RANK, linear.in_features, generator=chance) / linear.in_features**0.5
        self.down = torch.nn.Parameter(down)
        self.up = torch.nn.Parameter(torch.zeros(linear.out_features, RANK))

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):  # which would convert these at every use
            x = x.bfloat16()
            self.linear.bfloat16()
        out: Tensor = self.linear(x)
        return out + functional.linear(functional.linear(x, self.down), self.up)


def adapt(model: Any) -> None:
    """Freezes the matrices. Vectors, such as the norms' weights, are still trained."""
    chance, output = torch.Generator().manual_seed(0), model.get_output_embeddings()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and module is not output:
            model.set_submodule(name, Adapted(module.requires_grad_(False), chance))


@torch.no_grad()
def merge(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, Adapted):
            module.linear.float().weight += module.up @ module.down
            model.set_submodule(name, module.linear)
