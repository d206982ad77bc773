"""From any `ModelSpec` to the list of ops that C++ replays at each pass."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forerun._kernels import Epilogue, Matrix, Program
from forerun.arrays import Floats
from forerun.backends.interface import WeightShare
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.feed_forward import feed_forward
from forerun.backends.native.mixers import mix
from forerun.backends.native.recorder import Recorder
from forerun.backends.native.tensors import ModelTensors, Product
from forerun.models.spec import FINAL, Attention, Injection, Layer, LayerInputs, ModelSpec


@dataclass(frozen=True)
class Lowered:
    program: Program
    logits: int  # a buffer
    taps: dict[int, int]  # the program's number for each
    layer_inputs: "_LayerInputs | None"
    embeddings: Matrix
    lm_head: Matrix
    prompt_layers: int
    weight_bytes: int
    reads: tuple[WeightShare, ...]

    def inputs(self, tokens: Sequence[int]) -> list[tuple[int, Floats]]:
        """The buffers that the caller fills before a pass over these tokens."""
        return [self.layer_inputs.look_up(tokens)] if self.layer_inputs else []


def lower(
    spec: ModelSpec, layers: Collection[int], tensors: ModelTensors, cache: CacheLayout
) -> Lowered:
    """A pass through those of the spec's layers, over a cache with a place for all of them."""
    program = Program(cache.shape)
    ops, x = Recorder(program, tensors), program.buffer(spec.hidden_size)  # the residual stream
    embeddings, lm_head = tensors.tables(spec)
    ops.embed(embeddings, x, spec.embedding_multiplier)
    inputs = _LayerInputs(spec.layer_inputs, ops, x) if spec.layer_inputs else None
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

    logits, scale = ops.buffer("logits", spec.vocab_size), spec.logit_multiplier
    ops.add(program.normalize, x, x, tensors.norm(spec.norm))
    ops.add(program.tap, x)
    ops.add(program.select, x)  # if a tap has kept all rows so far
    ops.multiply(
        Product(lm_head), x, logits, Epilogue.store, scale=scale, softcap=spec.logit_softcap
    )

    matrices, sizes = ops.finish(), Counter[float]()
    for layout, share in ops.read_shares.items():
        sizes[share] += matrices[layout].nbytes
    reads = tuple(WeightShare(size, share) for share, size in sizes.items())
    weight_bytes = sum(matrix.nbytes for matrix in matrices.values())
    return Lowered(
        program=program,
        logits=logits,
        taps={tap: number for number, tap in enumerate([*range(len(layers) + 1), FINAL])},
        layer_inputs=inputs,
        embeddings=matrices[embeddings],
        lm_head=matrices[lm_head],
        prompt_layers=sum(index < max(filling) for index in layers),
        weight_bytes=weight_bytes,
        reads=reads,
    )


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
