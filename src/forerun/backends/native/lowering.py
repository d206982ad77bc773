"""From any `ModelSpec` to the list of ops that C++ replays at each pass."""

from collections import Counter
from collections.abc import Collection, Sequence

from forerun._kernels import Epilogue, Program
from forerun.arrays import Floats
from forerun.backends.interface import WeightShare
from forerun.backends.native.cache import CacheLayout
from forerun.backends.native.feed_forward import feed_forward
from forerun.backends.native.mixers import mix
from forerun.backends.native.recorder import Recorder
from forerun.backends.native.tensors import ModelTensors, Product
from forerun.models.spec import FINAL, Attention, Injection, Layer, LayerInputs, ModelSpec


class Lowered:
    """A pass through some of a spec's layers, over a cache with a place for all of them."""

    def __init__(
        self, spec: ModelSpec, layers: Collection[int], tensors: ModelTensors, cache: CacheLayout
    ) -> None:
        self.program = program = Program(cache.shape)
        ops, x = Recorder(program, tensors), program.buffer(spec.hidden_size)  # the residual stream
        embeddings, lm_head = tensors.tables(spec)
        ops.embed(embeddings, x, spec.embedding_multiplier)
        self._inputs = inputs = spec.layer_inputs and _LayerInputs(spec.layer_inputs, ops, x)
        ops.add(program.tap, x)
        # A layer that is left out still fills its cache, if others read that.
        filling = {_cache_owner(spec.layers[index], index) for index in layers}
        for index in sorted({*layers, *filling}):
            layer = spec.layers[index]
            mixed = mix(layer.mixer, ops, x, cache, index)
            if index == max(filling):  # the cache has all that it needs from the other rows
                for buffer in (x, mixed, *(inputs.buffers if inputs else ())):
                    ops.add(program.select, buffer)
            if index in layers:
                after_mixing(layer, ops, x, mixed)
                if inputs and layer.injection:
                    inputs.inject(layer.injection, ops, x, index)
                scale_output(layer, ops, x)
                ops.add(program.tap, x)

        self.logits = ops.buffer("logits", spec.vocab_size)
        ops.add(program.normalize, x, x, tensors.norm(spec.norm))
        ops.add(program.tap, x)
        ops.add(program.select, x)  # if a tap has kept all rows so far
        scale, softcap = spec.logit_multiplier, spec.logit_softcap
        ops.multiply(Product(lm_head), x, self.logits, Epilogue.store, scale=scale, softcap=softcap)

        matrices, sizes = ops.finish(), Counter[float]()
        for layout, share in ops.read_shares.items():
            sizes[share] += matrices[layout].nbytes
        self.reads = tuple(WeightShare(size, share) for share, size in sizes.items())
        self.weight_bytes = sum(matrix.nbytes for matrix in matrices.values())
        self.embeddings, self.lm_head = matrices[embeddings], matrices[lm_head]
        self.prompt_layers = sum(index < max(filling) for index in layers)
        # The program's number for each tap.
        self.taps = {tap: number for number, tap in enumerate([*range(len(layers) + 1), FINAL])}

    def inputs(self, tokens: Sequence[int]) -> list[tuple[int, Floats]]:
        """The buffers that the caller fills before a pass over these tokens."""
        return [self._inputs.look_up(tokens)] if self._inputs else []


def _cache_owner(layer: Layer, index: int) -> int:
    shares = layer.mixer.shares if isinstance(layer.mixer, Attention) else None
    return index if shares is None else shares


def after_mixing(layer: Layer, ops: Recorder, x: int, mixed: int) -> None:
    mixer, multiplier = layer.mixer, layer.residual_multiplier
    if mixer.output_gate:
        ops.gate_buffer(mixer.output_gate, mixer.gate_activation, x, mixer.pre_norm, mixed)
    ops.add_projection(mixer.o_proj, mixed, x, mixer.post_norm, multiplier)
    feed_forward(layer.mlp, ops, x, multiplier)


def scale_output(layer: Layer, ops: Recorder, x: int) -> None:
    if layer.output_scale:
        ops.add(ops.program.copy, x, x, 0, ops.tensors.values(layer.output_scale).item())


class _LayerInputs:
    """Their two terms wait in buffers, for all layers side by side."""

    def __init__(self, spec: LayerInputs, ops: Recorder, embeddings: int) -> None:
        self._spec = spec
        self._table = ops.tensors.table(spec.table)
        self._looked_up = ops.program.buffer(spec.table.inputs)
        self._projected = ops.project("layer inputs", embeddings, None, spec.projection)
        self.buffers = self._looked_up, self._projected

    def look_up(self, tokens: Sequence[int]) -> tuple[int, Floats]:
        return self._looked_up, self._table.look_up(tokens)

    def inject(self, injection: Injection, ops: Recorder, x: int, layer: int) -> None:
        spec, size = self._spec, self._spec.norm.size
        own, projected = ops.buffer("layer input", size), ops.buffer("its projected term", size)
        ops.add(ops.program.copy, self._looked_up, own, layer * size, spec.table_multiplier)
        ops.add(
            ops.program.copy, self._projected, projected, layer * size, spec.projection_multiplier
        )
        ops.add_normalized(projected, own, spec.norm)
        ops.gate_buffer(injection.gate, injection.activation, x, None, own)
        ops.add_projection(injection.projection, own, x, injection.post_norm)
