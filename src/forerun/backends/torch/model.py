"""The `Model` of the torch back end."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from forerun.arrays import Floats
from forerun.backends.interface import NO_TAPS, ModelInfo, Output, Segment, Taps, chain
from forerun.backends.pending import check_skipping, check_taps
from forerun.backends.torch.cache import FEWER_TOKENS, TorchCache
from forerun.backends.torch.device import using_threads, within_memory
from forerun.backends.torch.network import Network, weight_bytes
from forerun.backends.torch.output import DeviceOutput, to_host
from forerun.backends.torch.runner import Runner, Span
from forerun.errors import ForerunError
from forerun.models.spec import FINAL


class TorchModel:
    def __init__(self, network: Network, runner: Runner, info: ModelInfo, threads: int) -> None:
        self.network = network
        self.runner = runner
        self.info = info
        self.keeps_logits = not info.on_cpu  # on the device, until they are asked for
        self._threads = threads

    def new_cache(self) -> TorchCache:
        return TorchCache(rollback=self.runner.rollback)

    def forward(self, segments: Sequence[Segment], *, taps: Taps = NO_TAPS) -> Output:
        check_taps(taps, self.info)
        spans: list[Span] = []
        for segment in segments:
            cache = segment.cache
            if not isinstance(cache, TorchCache) or any(cache is span.cache for span in spans):
                raise ValueError("each segment needs a cache of its own, made by this model")
            spans.append(Span(segment, cache, cache.tree.positions(segment, self.info)))
        output = within_memory(lambda: self._run(spans, taps), FEWER_TOKENS)
        for span in spans:
            span.cache.state = span.state
            span.cache.tree.parents.extend(span.segment.parents)
        return output

    def _run(self, spans: Sequence[Span], taps: Taps) -> Output:
        if not spans:
            states = {tap: np.empty((0, self.info.hidden_size), np.float32) for tap in taps.layers}
            return Output(np.empty((0, self.info.vocab_size), np.float32), states)
        with torch.inference_mode(), using_threads(self._threads):
            scores = self.runner.run(self.network, spans, taps)
            if hidden := taps.layers - scores.states.keys():
                raise self._hides("output layer" if FINAL in hidden else "layers' states")
            states = {tap: to_host(state) for tap, state in scores.states.items()}
            if self.keeps_logits:
                return DeviceOutput.of(scores.logits, states)
            return Output(to_host(scores.logits), states)

    def project(self, hidden: Floats) -> Floats:
        head = self.network.head
        if head is None:
            raise self._hides("output layer")
        if hidden.ndim != 2 or hidden.shape[1] != self.info.hidden_size:
            raise ValueError(f"expected rows of {self.info.hidden_size} values, not {hidden.shape}")
        with torch.inference_mode(), using_threads(self._threads):
            return within_memory(lambda: to_host(head(self._for_head(head, hidden))), FEWER_TOKENS)

    def _for_head(self, head: nn.Module, hidden: Floats) -> torch.Tensor:
        weight = next(head.parameters(), None)
        if weight is None or weight.is_meta or not weight.is_floating_point():
            return torch.tensor(hidden).to(self.network.device, self.network.module.dtype)
        return torch.tensor(hidden).to(weight)

    def output_rows(self, tokens: Sequence[int]) -> Floats:
        if getattr(self.network.head, "bias", None) is not None:
            raise ForerunError(f"the output layer of {self.info.name} is more than its rows")
        return self._rows(self.network.head, tokens, "output layer")

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        return self._rows(self.network.module.get_input_embeddings(), tokens, "embeddings")

    def _rows(self, table: nn.Module | None, tokens: Sequence[int], name: str) -> Floats:
        weight = getattr(table, "weight", None)
        if not torch.is_tensor(weight) or weight.is_meta or not weight.is_floating_point():
            raise self._hides(name)
        return to_host(weight.detach()[list(tokens)])

    def _hides(self, part: str) -> ForerunError:
        return ForerunError(f"{self.info.name} hides its {part}; use a draft that needs none")

    def without_layers(self, layers: Collection[int]) -> "TorchModel":
        check_skipping(layers, self.info)
        refusal = f"{self.info.name} cannot run without some of its layers; use another draft"
        network = Network(self.network.module)
        stack = network.layers
        if stack is None or not self.info.rollback:
            raise ForerunError(refusal)
        model = TorchModel(network, self.runner, self.info, self._threads)
        results: list[Any] = []
        with stack[0].register_forward_hook(lambda _layer, _args, result: results.append(result)):
            model.forward([chain(model.new_cache(), [0])])
        cache = model.new_cache()
        try:
            num_results = None if torch.is_tensor(results[0]) else len(results[0])
            for index in layers:
                stack[index] = _SkippedLayer(stack[index], num_results)
            model.forward([chain(cache, [0, 0])])
            model.forward([Segment(cache, [0], [1], [0])])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ForerunError(refusal) from error  # a layer that is left needs one that is gone
        model.info = dataclasses.replace(
            self.info,
            num_layers=self.info.num_layers - len(set(layers)),
            weight_bytes=weight_bytes(network.module),
            cache_bytes_per_token=cache.bytes_per_token(),
        )
        return model


class _SkippedLayer(nn.Module):
    """The identity, in a layer's place. The others keep their indices, and so their masks."""

    def __init__(self, layer: nn.Module, num_results: int | None) -> None:
        super().__init__()
        # A model's loop may read labels such as `attention_type` from its layers.
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str | int)})
        self._num_results = num_results  # None if layers return a bare tensor, not a tuple

    def forward(self, hidden_states: torch.Tensor, *_args: Any, **_kwargs: Any) -> Any:
        if self._num_results is None:
            return hidden_states
        return (hidden_states, *[None] * (self._num_results - 1))
