"""The Llama family (Llama, Mistral, Qwen2, Qwen3): its weights, and its pass as a list of ops."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from forerun._kernels import CacheShape, Epilogue, Matrix, Program
from forerun.arrays import Floats
from forerun.backends.native.matrix import HALF_PANEL, Layout, Part, load_matrices, padded
from forerun.checkpoint.architecture import Architecture
from forerun.checkpoint.weights import Tensor, Weights

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Linear:
    layout: Layout
    bias: Floats | None


@dataclass(frozen=True)
class Layer:
    index: int
    input_layernorm: Floats
    qkv_proj: Linear
    q_norm: Floats | None
    k_norm: Floats | None
    o_proj: Linear
    post_attention_layernorm: Floats
    gate_up_proj: Linear
    down_proj: Linear

    @property
    def layouts(self) -> list[Layout]:
        linears = (self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj)
        return [linear.layout for linear in linears]


@dataclass(frozen=True)
class Llama:
    architecture: Architecture
    embed_tokens: Matrix
    layers: Sequence[Layer]
    norm: Floats
    lm_head: Matrix
    matrices: Mapping[Layout, Matrix]

    @property
    def nbytes(self) -> int:
        tables = sum(table.nbytes for table in {self.embed_tokens, self.lm_head})
        return tables + sum(self.matrices[m].nbytes for layer in self.layers for m in layer.layouts)


def record(llama: Llama, cache: CacheShape) -> tuple[Program, int, int]:
    """The ops of one pass, and the buffers that end up holding its hidden states and logits."""
    a = llama.architecture
    program = Program(cache, a.rope_frequencies, a.rope_scale, a.norm_eps)
    x = program.buffer(a.hidden_size)
    qkv = program.buffer(llama.layers[0].qkv_proj.layout.outputs)
    mixed = program.buffer(a.num_heads * a.head_dim)
    gated = program.buffer(a.intermediate_size)
    logits = program.buffer(a.vocab_size)

    def linear(op: Linear, source: int, out: int, end: Epilogue, norm: Floats | None) -> None:
        program.linear(llama.matrices[op.layout], source, out, end, norm, op.bias)

    program.embed(llama.embed_tokens, x)
    for layer in llama.layers:
        linear(layer.qkv_proj, x, qkv, Epilogue.store, layer.input_layernorm)
        window = min(a.windows[layer.index], 2**30)
        program.attention(qkv, mixed, layer.index, a.num_heads, window, layer.q_norm, layer.k_norm)
        if layer is llama.layers[-1]:  # the cache has all that it needs from the other rows
            program.select(x)
            program.select(mixed)
        linear(layer.o_proj, mixed, x, Epilogue.add, None)
        linear(layer.gate_up_proj, x, gated, Epilogue.swiglu, layer.post_attention_layernorm)
        linear(layer.down_proj, gated, x, Epilogue.add, None)
    program.normalize(x, x, llama.norm)
    program.linear(llama.lm_head, x, logits, Epilogue.store)
    return program, x, logits


def read_llama(a: Architecture, weights: Weights, dtype: str, threads: int) -> Llama:
    """Check every tensor's shape, then pack them in the order that a pass reads them."""
    reader = _Reader(a, weights, dtype)
    layers = [reader.layer(index) for index in range(a.num_layers)]
    # The output matrix suffers most from four bits, so q4 keeps it at eight, as llama.cpp does.
    table_dtype = "q8" if dtype == "q4" else dtype
    tables = [Layout(table_dtype, a.vocab_size, (Part(tensor),)) for tensor in reader.tables()]
    norm = reader.vector("model.norm.weight", a.hidden_size)
    if reader.unused:
        _log.warning(
            f"config.json has no place for {len(reader.unused)} of the stored tensors, such as "
            f"{min(reader.unused)!r:.80}. They are left out; check that it is the right config."
        )
    matrices = load_matrices([*(m for layer in layers for m in layer.layouts), *tables], threads)
    return Llama(a, matrices[tables[-1]], layers, norm, matrices[tables[0]], matrices)


class _Reader:
    def __init__(self, architecture: Architecture, weights: Weights, dtype: str) -> None:
        self._architecture = architecture
        self._weights = weights
        self._dtype = dtype
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        self.unused = {name for name in weights if not name.endswith("inv_freq")}

    def _require(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.unused.discard(name)
        return self._weights.require(name, shape)

    def vector(self, name: str, size: int) -> Floats:
        return self._require(name, (size,)).read()

    def tables(self) -> list[Tensor]:
        """The output matrix, then the embeddings if they are another matrix."""
        a, weights = self._architecture, self._weights
        names = ["lm_head.weight", "model.embed_tokens.weight"]
        if a.tied:
            names = [name for name in names if name in weights] or names[1:]
        tensors = [self._require(name, (a.vocab_size, a.hidden_size)) for name in names]
        return tensors[:1] if a.tied and _same(tensors[0], tensors[-1]) else tensors

    def layer(self, index: int) -> Layer:
        a, prefix = self._architecture, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = a.hidden_size, a.intermediate_size
        q, kv = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Layer(
            index=index,
            input_layernorm=self.vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv_proj=self._linear(qkv, hidden, a.qkv_bias),
            q_norm=self.vector(f"{attention}.q_norm.weight", a.head_dim) if a.qk_norm else None,
            k_norm=self.vector(f"{attention}.k_norm.weight", a.head_dim) if a.qk_norm else None,
            o_proj=self._linear({f"{attention}.o_proj": hidden}, q, a.out_bias),
            post_attention_layernorm=self.vector(
                f"{prefix}.post_attention_layernorm.weight", hidden
            ),
            gate_up_proj=self._linear(gate_up, hidden, a.mlp_bias, interleave=True),
            down_proj=self._linear({f"{mlp}.down_proj": hidden}, inner, a.mlp_bias),
        )

    def _linear(
        self, sizes: dict[str, int], inputs: int, biased: bool, *, interleave: bool = False
    ) -> Linear:
        """Several projections as one, each padded: end to end, or taking turns by half panels."""
        *starts, outputs = accumulate(map(padded, sizes.values()), initial=0)
        if len(sizes) == 1:
            (outputs,) = sizes.values()
        parts, bias = [], np.zeros(outputs, np.float32) if biased else None
        for i, (name, size) in enumerate(sizes.items()):
            first, step = (i, len(sizes)) if interleave else (starts[i] // HALF_PANEL, 1)
            parts.append(Part(self._require(f"{name}.weight", (size, inputs)), first, step))
            if bias is not None:
                half, lane = np.divmod(np.arange(size), HALF_PANEL)
                bias[(first + half * step) * HALF_PANEL + lane] = self.vector(f"{name}.bias", size)
        return Linear(Layout(self._dtype, outputs, tuple(parts)), bias)


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether tied embeddings that are stored twice are equal; if not, transformers uses both."""
    if a is b:
        return True
    step = 256
    buffers = [np.empty(step * tensor.row_bytes, np.uint8) for tensor in (a, b)]
    spans = ((start, min(start + step, a.shape[0])) for start in range(0, a.shape[0], step))
    return all(
        np.array_equal(a.read_rows(*span, buffers[0]), b.read_rows(*span, buffers[1]))
        for span in spans
    )
