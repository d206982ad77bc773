"""One call of a transformers model, with the output layer applied only to the rows asked for."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun.backends.interface import NO_TAPS, Taps
from forerun.backends.torch.device import safe_attention
from forerun.models.fields import Fields
from forerun.models.rope import context_limits
from forerun.models.spec import FINAL

# What transformers' versions and models call their cache, as an argument and as a result.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 32768  # for models without position embeddings
# What may refer back into the module tree, and so has to be copied with it.
_STRUCTURE = (nn.Module, PreTrainedConfig, dict, list, set, MethodType, partial)


class Scores(NamedTuple):
    logits: torch.Tensor  # (rows, vocab_size)
    states: dict[int, torch.Tensor]  # by tap, as far as the model shows them


class Network:
    """A twin of a model: it shares the weights, so that we can rewire it and spare the model."""

    def __init__(self, module: nn.Module, context: int | None = None) -> None:
        self.module = _make_twin(module)
        self.config = self.module.config.get_text_config(decoder=True)
        self.context, self.max_context = _context_limits(self.config)
        if "longrope" in str(getattr(self.config, "rope_parameters", None)):
            is_long = (context or 0) > self.context and self._keep_long_frequencies()
            self.max_context = self.max_context if is_long else self.context
        self.head: nn.Module | None = self.module.get_output_embeddings()
        # A model whose first layers are offloaded takes its input from the host.
        self.device: torch.device = self.module.device
        if self.device.type == "meta":
            self.device = torch.device("cpu")
        arguments = inspect.signature(self.module.forward).parameters
        self.takes_positions = "position_ids" in arguments
        self.cache_name = next((name for name in _CACHE_NAMES if name in arguments), "cache")
        self.num_layers: int = getattr(
            self.config, "decoder_layers", getattr(self.config, "num_hidden_layers", 0)
        )

    @cached_property
    def layers(self) -> nn.ModuleList | None:
        """The decoder's stack: the heaviest list of as many modules as it has layers."""
        lists = (part for part in self.module.modules() if isinstance(part, nn.ModuleList))
        stacks = [each for each in lists if len(each) == self.num_layers]
        return max(stacks, key=weight_bytes, default=None)

    def integers(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def __call__(
        self,
        tokens: Sequence[Sequence[int]],
        rows: Sequence[int],
        *,
        use_cache: bool = True,
        cache: Any = None,
        positions: Sequence[Sequence[int]] | None = None,
        padding: torch.Tensor | None = None,
        taps: Taps = NO_TAPS,
        new_rows: Sequence[int] | None = None,
    ) -> tuple[Scores, Any]:
        """Score `rows`, which index the flattened `tokens`. Also returns the model's cache.

        `new_rows` are all the rows that belong to the pass, if some are padding.
        """
        inputs = {"input_ids": self.integers(tokens), "use_cache": use_cache, "return_dict": True}
        if cache is not None:
            inputs[self.cache_name] = cache
        if positions is not None and self.takes_positions:
            inputs["position_ids"] = self.integers(positions)
        if padding is not None:
            inputs["attention_mask"] = padding
        index = self.integers(rows or [0])  # not every output layer accepts an empty input
        if new_rows is None:
            new_rows = range(sum(map(len, tokens)))
        tapped_rows = self.integers(new_rows if taps.every_row else rows)
        states: dict[int, torch.Tensor] = {}
        selected = False

        def keep(tap: int, state: torch.Tensor) -> None:
            states[tap] = state.flatten(0, -2)[tapped_rows.to(state.device)]

        def select(_head: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            nonlocal selected
            selected = True
            return args[0].flatten(0, -2)[index.to(args[0].device)][None]

        with ExitStack() as hooks:
            for tap in taps.layers:
                hooks.enter_context(self._hook(tap, partial(keep, tap)))
            # A hook, since `logits_to_keep` is not in every model and cannot differ along a batch.
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_pre_hook(select))
            with safe_attention(self.device):
                output = self.module(**inputs)
        logits = output.logits.flatten(0, -2)
        if not selected:
            logits = logits[index.to(logits.device)]
        scores = Scores(logits[: len(rows)], states)
        cache = getattr(output, self.cache_name, None)
        if use_cache and cache is None:
            raise TypeError("the model has no cache, or keeps its state in its layers")
        return scores, cache

    def _keep_long_frequencies(self) -> bool:
        """As `for_context` does. transformers would choose in each pass, by its longest text."""
        parts = [p for p in self.module.modules() if getattr(p, "rope_type", "") == "longrope"]
        for part in parts:
            long, _ = ROPE_INIT_FUNCTIONS["longrope"](part.config, seq_len=self.context + 1)
            part.inv_freq = part.original_inv_freq = long.to(part.inv_freq.device)
        return bool(parts)

    def _hook(self, tap: int, keep: Callable[[torch.Tensor], None]) -> AbstractContextManager[Any]:
        """Inside this, `keep` gets the states at a tap, if the model shows them."""
        if self.layers and tap == len(self.layers):
            return self.layers[-1].register_forward_hook(
                lambda _, _args, result: keep(result if torch.is_tensor(result) else result[0])
            )
        module = self.head if tap == FINAL else self.layers[tap] if self.layers else None
        if module is None:
            return nullcontext()
        return module.register_forward_pre_hook(
            lambda _, args, named: keep(args[0] if args else named["hidden_states"]),
            with_kwargs=True,
        )


def _make_twin(module: nn.Module) -> Any:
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


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())


def _context_limits(config: Any) -> tuple[int, int]:
    values = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    stated = next((n for n in values if isinstance(n, int) and n > 0), _UNSTATED_CONTEXT)
    rope = {"rope_parameters": getattr(config, "rope_parameters", None)}
    return context_limits(Fields(rope, config.name_or_path), stated)
