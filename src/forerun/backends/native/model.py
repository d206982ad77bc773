"""The native Model."""

from collections.abc import Collection, Sequence

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import ModelInfo, Output, Segment
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.lowering import lower
from forerun.backends.native.matrix import multiply
from forerun.backends.native.tensors import ModelTensors
from forerun.backends.prefill import CPU_CHUNK
from forerun.errors import ForerunError
from forerun.models.spec import ModelSpec

_MAX_CONTEXT = 2**23
_RECORDS_SHARE = 0.04  # of the weights' memory, for the records of one chunk
_SHORTEST_CHUNK = 48


class NativeModel:
    """Models of one `spec` and `cache_dtype` can work on each other's caches."""

    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        tensors: ModelTensors,
        cache_dtype: str,
        threads: int,
        layers: Sequence[int] | None = None,
    ) -> None:
        """`layers` are those of `spec` that it runs; by default, all."""
        self.cache_dtype = cache_dtype
        self._spec = spec
        self._tensors = tensors
        self._threads = threads
        self._layers = layers or range(len(spec.layers))
        max_context = min(spec.max_context, _MAX_CONTEXT)
        self._layout = CacheLayout(spec, cache_dtype, max_context)
        self._empty = _kernels.Cache(self._layout.shape)
        self._lowered = lower(spec, self._layers, tensors, self._layout)
        self.info = ModelInfo(
            name=name,
            backend="native",
            dtype=tensors.dtype,
            device="cpu",
            runs_on=f"{_kernels.instruction_set()} kernels, {threads} thread{'s' * (threads > 1)}",
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            num_layers=len(self._layers),
            context=min(spec.context, _MAX_CONTEXT),
            max_context=max_context,
            weight_bytes=self._lowered.weight_bytes,
            cache_bytes_per_token=self._layout.bytes_per_token,
            cache_bounds=self._layout.bounds,
            reads=self._lowered.reads,
            chunk_tokens=_chunk_tokens(self._lowered.weight_bytes, self._layout.shape.record_bytes),
        )

    def new_cache(self) -> NativeCache:
        return NativeCache(self._empty.empty(), self._threads, forgets=bool(self.info.cache_bounds))

    def forward(self, segments: Sequence[Segment], *, taps: bool = False) -> Output:
        grown: dict[NativeCache, list[int]] = {}
        batch = []
        for segment in segments:
            cache = segment.cache
            if not isinstance(cache, NativeCache) or cache in grown:
                raise ValueError("each segment needs a cache of its own, made by this model")
            cache.tree.positions(segment, self.info)
            grown[cache] = [*cache.tree.parents, *segment.parents]
            batch.append((cache.memory, grown[cache], segment.tokens, segment.logit_rows))
        rows = sum(len(segment.logit_rows) for segment in segments)
        logits = np.empty((rows, self.info.vocab_size), np.float32)
        results = [(self._lowered.logits, logits)]
        hidden = np.empty((rows, self.info.hidden_size), np.float32) if taps else None
        if hidden is not None:
            results.append((self._lowered.hidden, hidden))
        inputs = self._lowered.inputs([token for segment in segments for token in segment.tokens])
        self._lowered.program.run(batch, results, self._threads, inputs)
        for cache, parents in grown.items():
            cache.tree.parents = parents
        return Output(logits, hidden)

    def project(self, hidden: Floats) -> Floats:
        return multiply(self._lowered.lm_head, hidden, self._threads)

    def layer_states(self, tokens: Sequence[int]) -> Floats:
        lowered = lower(self._spec, self._layers, self._tensors, self._layout, layer_states=True)
        shape = len(lowered.layer_states), len(tokens), self.info.hidden_size
        states, rows = np.empty(shape, np.float32), range(len(tokens))
        segment = self._empty.empty(), [row - 1 for row in rows], tokens, rows
        results = list(zip(lowered.layer_states, states, strict=True))
        lowered.program.run([segment], results, self._threads, lowered.inputs(tokens))
        return states

    def without_layers(self, layers: Collection[int]) -> "NativeModel":
        kept = [layer for index, layer in enumerate(self._layers) if index not in layers]
        count, name = self.info.num_layers, self.info.name
        if not kept or not all(0 <= index < count for index in layers):
            raise ForerunError(f"{name} has layers 0 to {count - 1}. Skip some of those, not all.")
        return NativeModel(name, self._spec, self._tensors, self.cache_dtype, self._threads, kept)


def _chunk_tokens(weight_bytes: int, record_bytes: int) -> int:
    """Recurrent layers keep a record of each token until its chunk is committed."""
    room = _RECORDS_SHARE * weight_bytes / max(1, record_bytes)
    return min(CPU_CHUNK, max(1, int(room / _SHORTEST_CHUNK)) * _SHORTEST_CHUNK)
