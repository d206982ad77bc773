"""The native Model."""

from collections.abc import Collection, Sequence

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import NO_TAPS, ModelInfo, Output, Segment, Taps
from forerun.backends.native.cache import CacheLayout, NativeCache
from forerun.backends.native.lowering import Lowered
from forerun.backends.native.matrix import multiply, unpack
from forerun.backends.native.tensors import ModelTensors
from forerun.backends.pending import check_skipping, check_taps
from forerun.backends.prefill import CPU_CHUNK
from forerun.models.spec import Attention

MAX_CONTEXT = 2**23
_RECORDS_SHARE = 0.04  # of the weights' memory, for the records of one chunk
_SHORTEST_CHUNK = 48


class NativeModel:
    """Models of one spec and `cache_dtype` can work on each other's caches."""

    def __init__(
        self,
        name: str,
        tensors: ModelTensors,
        cache_dtype: str,
        layers: Sequence[int] = (),
        *,
        scores: bool = True,
    ) -> None:
        """`layers` are those of the spec that it runs; by default, all."""
        spec, threads = tensors.spec, tensors.threads
        self.cache_dtype = cache_dtype
        self._tensors = tensors
        self._threads = threads
        self._layers = layers or range(len(spec.layers))
        max_context = min(spec.max_context, MAX_CONTEXT)
        self.layout = CacheLayout(dict(enumerate(spec.layers)), cache_dtype, max_context)
        self._lowered = Lowered(tensors, self._layers, self.layout, scores)
        self.info = ModelInfo(
            name=name,
            backend="native",
            dtype=tensors.dtype,
            device="cpu",
            runs_on=f"{_kernels.instruction_set()} kernels, {threads} thread{'s' * (threads > 1)}",
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            num_layers=len(self._layers),
            context=min(spec.context, MAX_CONTEXT),
            max_context=max_context,
            weight_bytes=self._lowered.weight_bytes,
            cache_bytes_per_token=self.layout.bytes_per_token,
            cache_bounds=self.layout.bounds,
            reads=self._lowered.reads,
            attention_products=sum(
                2 * mixer.q_proj.outputs
                for mixer in (spec.layers[index].mixer for index in self._layers)
                if isinstance(mixer, Attention) and not 0 < mixer.window < max_context
            ),
            prompt_layers=self._lowered.prompt_layers,
            chunk_tokens=_chunk_tokens(self._lowered.weight_bytes, self.layout.shape.record_bytes),
            files=tensors.weight(spec.layer_inputs.table).paths if spec.layer_inputs else (),
            fingerprint=tensors.fingerprint(cache_dtype, list(self._layers)),
        )

    def new_cache(self) -> NativeCache:
        return self.layout.new_cache(self._threads, self.info.fingerprint)

    def forward(self, segments: Sequence[Segment], *, taps: Taps = NO_TAPS) -> Output:
        check_taps(taps, self.info)
        caches = {id(segment.cache) for segment in segments}
        for segment in segments:
            cache = segment.cache
            if not isinstance(cache, NativeCache) or len(caches) < len(segments):
                raise ValueError("each segment needs a cache of its own, made by this model")
            cache.tree.positions(segment, self.info)
        tokens = [token for segment in segments for token in segment.tokens]
        rows = len(tokens) if taps.every_row else sum(len(each.logit_rows) for each in segments)
        states = {tap: np.empty((rows, self.info.hidden_size), np.float32) for tap in taps.layers}
        lowered = self._lowered
        tapped = [(lowered.taps[tap], array) for tap, array in states.items()]
        (logits,) = lowered.ops.run(segments, *lowered.inputs(tokens), tapped=tapped)
        return Output(logits, states)

    def project(self, hidden: Floats) -> Floats:
        return multiply(self._lowered.lm_head, hidden, self._threads)

    def output_rows(self, tokens: Sequence[int]) -> Floats:
        return unpack(self._lowered.lm_head, tokens, self._threads)

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        return unpack(self._lowered.embeddings, tokens, self._threads)

    def without_layers(self, layers: Collection[int]) -> "NativeModel":
        check_skipping(layers, self.info)
        kept = [layer for index, layer in enumerate(self._layers) if index not in layers]
        return NativeModel(self.info.name, self._tensors, self.cache_dtype, kept)

    def without_output_layer(self) -> "NativeModel":
        """Its passes give the final states in place of logits, for a caller who needs few."""
        name, layers = self.info.name, self._layers
        return NativeModel(name, self._tensors, self.cache_dtype, layers, scores=False)


def _chunk_tokens(weight_bytes: int, record_bytes: int) -> int:
    """Recurrent layers keep a record of each token until its chunk is committed."""
    room = _RECORDS_SHARE * weight_bytes / max(1, record_bytes)
    return min(CPU_CHUNK, max(1, int(room / _SHORTEST_CHUNK)) * _SHORTEST_CHUNK)
