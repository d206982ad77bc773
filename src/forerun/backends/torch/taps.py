"""Hooks that copy hidden states out of a transformers model as it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from forerun.backends.interface import Taps
from forerun.models.spec import FINAL


@contextmanager
def tapping(
    taps: Taps, layers: nn.ModuleList | None, head: nn.Module | None, rows: torch.Tensor
) -> Iterator[dict[int, torch.Tensor]]:
    """Yields the states in these rows of the flattened batch, as far as the model shows them."""
    states: dict[int, torch.Tensor] = {}

    def keep(tap: int, state: torch.Tensor) -> None:
        states[tap] = state.flatten(0, -2)[rows.to(state.device)]

    def before(tap: int, _module: nn.Module, args: Any, keywords: Any) -> None:
        keep(tap, args[0] if args else keywords["hidden_states"])

    def after(tap: int, _module: nn.Module, _args: Any, result: Any) -> None:
        keep(tap, result if torch.is_tensor(result) else result[0])

    with ExitStack() as hooks:
        for tap in taps.layers:
            if tap == FINAL:
                module = head
            elif layers is not None and tap == len(layers):
                hooks.enter_context(layers[-1].register_forward_hook(partial(after, tap)))
                continue
            else:
                module = None if layers is None else layers[tap]
            if module is not None:
                hook = partial(before, tap)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield states
