"""From any `ModelSpec` to the list of ops that C++ replays at each pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from forerun import _kernels
from forerun._kernels import CacheShape, Dtype, Epilogue, Matrix, Program
from forerun.backends.native.matrix import Layout, padded
from forerun.backends.native.tensors import ModelTensors, Product
from forerun.models.spec import Attention, Linear, Mlp, ModelSpec, Norm

_GATES = {"silu": Epilogue.swiglu, "gelu_tanh": Epilogue.geglu}
_SEPARATE_GATES = {"silu": Epilogue.silu_times, "gelu_tanh": Epilogue.gelu_times}
_TINY = 1e-30  # keeps a stream of zeros finite
_MAX_WINDOW = 2**30  # longer than any context, and small enough to add a position to


@dataclass(frozen=True)
class Lowered:
    program: Program
    cache_shape: CacheShape
    hidden: int  # the buffers in which a pass leaves its hidden states and its logits
    logits: int
    layer_states: list[int]  # and the stream before each layer and after the last, if asked to
    lm_head: Matrix
    weight_bytes: int


def lower(
    spec: ModelSpec,
    layers: Sequence[int],
    tensors: ModelTensors,
    cache_dtype: str,
    *,
    layer_states: bool = False,
) -> Lowered:
    """A pass through those of the spec's layers, over a cache with a place for all of them."""
    shapes = [(layer.attention.num_kv_heads, layer.attention.head_dim) for layer in spec.layers]
    cache_shape = CacheShape(shapes, Dtype[cache_dtype])
    ops = _Ops(Program(cache_shape), tensors, spec.hidden_size)
    embeddings, lm_head = tensors.tables()

    ops.embed(embeddings, spec.embedding_multiplier)
    states = [ops.copy_x()] if layer_states else []
    for index in layers:
        layer = spec.layers[index]
        attention, mlp, multiplier = layer.attention, layer.mlp, layer.residual_multiplier
        mixed = ops.attend(attention, index)
        if index == layers[-1]:  # the cache has all that it needs from the other rows
            ops.keep_logit_rows(ops.x, mixed)
        ops.add_to_x(attention.o_proj, mixed, attention.post_norm, multiplier)
        ops.add_to_x(mlp.down_proj, ops.gate(mlp), mlp.post_norm, multiplier)
        states += [ops.copy_x()] if layer_states else []
    logits = ops.output(spec, lm_head)

    matrices = ops.record()
    weight_bytes = sum(matrix.nbytes for matrix in matrices.values())
    return Lowered(ops.program, cache_shape, ops.x, logits, states, matrices[lm_head], weight_bytes)


class _Ops:
    """Ops wait in a list until `record`, so that every tensor is checked before any is packed."""

    def __init__(self, program: Program, tensors: ModelTensors, hidden_size: int) -> None:
        self.program = program
        self.x = program.buffer(hidden_size)  # the residual stream
        self._hidden_size = hidden_size
        self._tensors = tensors
        self._buffers: dict[tuple[str, int], int] = {}
        self._ops: list[Callable[[], None]] = []
        self._layouts: list[Layout] = []
        self._matrices: Mapping[Layout, Matrix] = {}

    def embed(self, table: Layout, multiplier: float) -> None:
        self._layouts.append(table)
        self._ops.append(lambda: self.program.embed(self._matrices[table], self.x, multiplier))

    def attend(self, attention: Attention, layer: int) -> int:
        """Returns the buffer with each head's mix of values."""
        a, tensors = attention, self._tensors
        projections = a.q_proj, a.k_proj, a.v_proj
        qkv = self._buffer("qkv", sum(padded(linear.outputs) for linear in projections))
        mixed = self._buffer("mixed", a.q_proj.outputs)
        for product in tensors.stacked(*projections):
            self._multiply(product, self.x, qkv, Epilogue.store, a.pre_norm)
        self._ops.append(
            partial(
                self.program.attention,
                qkv,
                mixed,
                layer=layer,
                heads=a.num_heads,
                scale=a.scale,
                rope=_kernels.Rope(**vars(a.rope)),
                window=min(a.window, _MAX_WINDOW),
                softcap=a.softcap,
                query_norm=tensors.norm(a.q_norm) if a.q_norm else None,
                key_norm=tensors.norm(a.k_norm) if a.k_norm else None,
            )
        )
        return mixed

    def gate(self, mlp: Mlp) -> int:
        """Returns the buffer with the MLP's inner activations."""
        gated = self._buffer("gated", mlp.gate_proj.outputs)
        if both := self._tensors.gated(mlp.gate_proj, mlp.up_proj):
            self._multiply(both, self.x, gated, _GATES[mlp.activation], mlp.pre_norm)
            return gated
        (up,), (gate,) = map(self._tensors.stacked, (mlp.up_proj, mlp.gate_proj))
        self._multiply(up, self.x, gated, Epilogue.store, mlp.pre_norm)
        self._multiply(gate, self.x, gated, _SEPARATE_GATES[mlp.activation], mlp.pre_norm)
        return gated

    def add_to_x(self, linear: Linear, source: int, norm: Norm | None, multiplier: float) -> None:
        """x += multiplier * norm(linear(source))."""
        (product,) = self._tensors.stacked(linear)
        if norm is None:
            self._multiply(product, source, self.x, Epilogue.add, scale=multiplier)
            return
        update, scaled = (
            self._buffer("update", linear.outputs),
            self._tensors.norm(norm, multiplier),
        )
        self._multiply(product, source, update, Epilogue.store)
        self._ops.append(partial(self.program.add_normalized, update, self.x, scaled))

    def copy_x(self) -> int:
        """Returns a new buffer with the stream as it is now, scaled to a mean square of 1."""
        copy = self.program.buffer(self._hidden_size)
        unit = _kernels.Norm(np.ones(self._hidden_size, np.float32), _TINY)
        self._ops.append(partial(self.program.normalize, self.x, copy, unit))
        return copy

    def keep_logit_rows(self, *buffers: int) -> None:
        self._ops += [partial(self.program.select, buffer) for buffer in buffers]

    def output(self, spec: ModelSpec, lm_head: Layout) -> int:
        """Normalises x in place, and returns the buffer with the logits."""
        logits, norm = self._buffer("logits", spec.vocab_size), self._tensors.norm(spec.norm)
        self._ops.append(partial(self.program.normalize, self.x, self.x, norm))
        scale, softcap = spec.logit_multiplier, spec.logit_softcap
        self._multiply(Product(lm_head), self.x, logits, Epilogue.store, None, scale, softcap)
        return logits

    def record(self) -> Mapping[Layout, Matrix]:
        """Pack the matrices, which are returned, and put the ops into the program."""
        embeddings, *multiplied = self._layouts
        self._matrices = self._tensors.pack([*multiplied, embeddings])
        while self._ops:
            self._ops.pop(0)()
        return self._matrices

    def _multiply(
        self,
        product: Product,
        source: int,
        out: int,
        epilogue: Epilogue,
        norm: Norm | None = None,
        scale: float = 1.0,
        softcap: float = 0.0,
    ) -> None:
        layout, bias, first_column = product
        input_norm = self._tensors.norm(norm) if norm else None
        options = epilogue, input_norm, bias, scale, softcap, first_column
        self._layouts.append(layout)
        self._ops.append(lambda: self.program.linear(self._matrices[layout], source, out, *options))

    def _buffer(self, use: str, width: int) -> int:
        """Layers of one shape share their buffers."""
        if (use, width) not in self._buffers:
            self._buffers[use, width] = self.program.buffer(width)
        return self._buffers[use, width]
