"""The ops of a pass, collected before their matrices exist, and then run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from forerun import _kernels
from forerun._kernels import Epilogue, Matrix, Program
from forerun.arrays import Floats
from forerun.backends.interface import Segment
from forerun.backends.native.cache import CacheLayout, NativeCache
from forerun.backends.native.matrix import Layout, padded
from forerun.backends.native.tensors import ModelTensors, Product
from forerun.models.spec import Activation, ClampedSilu, Linear, Norm


class Recorder:
    """Ops wait in a list until `finish`, so that every tensor is checked before any is packed.

    Buffers go by their numbers. `norm` is always that of a product's input.
    """

    def __init__(self, cache: CacheLayout, tensors: ModelTensors) -> None:
        self.program = Program(cache.shape)
        self.tensors = tensors
        self.results: list[tuple[int, int]] = []  # each buffer that `run` returns, and its width
        self.read_shares: dict[Layout, float] = {}  # of each matrix, what one row reads
        self._inputs: list[int] = []
        self._buffers: dict[tuple[str, int, int], int] = {}
        self._ops: list[Callable[[], object]] = []
        self._tables: list[Layout] = []
        self._matrices: Mapping[Layout, Matrix] = {}

    def buffer(self, use: str, width: int, rows_per_token: int = 1) -> int:
        """Layers of one shape share their buffers."""
        if (key := (use, width, rows_per_token)) not in self._buffers:
            self._buffers[key] = self.program.buffer(width, rows_per_token)
        return self._buffers[key]

    def input(self, width: int) -> int:
        """A buffer that the caller of `run` fills."""
        self._inputs.append(self.program.buffer(width))
        return self._inputs[-1]

    def add(self, op: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """A method of the program that takes no matrix."""
        self._ops.append(partial(op, *arguments, **options))

    def embed(self, table: Layout, out: int, multiplier: float) -> None:
        self._tables.append(table)
        self._ops.append(lambda: self.program.embed(self._matrices[table], out, multiplier))

    def project(self, use: str, source: int, norm: Norm | None, *linears: Linear) -> int:
        """Returns a buffer with these projections side by side, each padded to whole panels."""
        width = sum(padded(each.outputs) for each in linears) if linears[1:] else linears[0].outputs
        out = self.buffer(use, width)
        for product in self.tensors.stacked(*linears):
            self.multiply(product, source, out, Epilogue.store, norm)
        return out

    def gate(
        self,
        gate: Linear,
        up: Linear,
        activation: Activation,
        source: int,
        norm: Norm,
        top_k: int = 1,
    ) -> int:
        """Returns a buffer with activation(gate(source)) * up(source)."""
        out = self.buffer("gated", gate.outputs, top_k)
        if both := self.tensors.gated(gate, up):
            self.multiply(both, source, out, Epilogue.gated, norm, activation, top_k=top_k)
        else:
            (values,) = self.tensors.stacked(up)
            self.multiply(values, source, out, Epilogue.store, norm, top_k=top_k)
            self.gate_buffer(gate, activation, source, norm, out, top_k)
        return out

    def gate_buffer(
        self,
        gate: Linear,
        activation: Activation,
        source: int,
        norm: Norm | None,
        out: int,
        top_k: int = 1,
    ) -> None:
        """out *= activation(gate(source))."""
        (product,) = self.tensors.stacked(gate)
        self.multiply(product, source, out, Epilogue.gate_output, norm, activation, top_k=top_k)

    def add_projection(
        self, linear: Linear, source: int, out: int, post_norm: Norm | None, multiplier: float = 1
    ) -> None:
        """out += multiplier * post_norm(linear(source))."""
        if post_norm:
            self.add_normalized(
                self.project("update", source, None, linear), out, post_norm, multiplier
            )
        else:
            (product,) = self.tensors.stacked(linear)
            self.multiply(product, source, out, Epilogue.add, scale=multiplier)

    def add_normalized(self, source: int, out: int, norm: Norm, multiplier: float = 1) -> None:
        self.add(self.program.add_normalized, source, out, self.tensors.norm(norm, multiplier))

    def multiply(
        self,
        product: Product,
        source: int,
        out: int,
        epilogue: Epilogue,
        norm: Norm | None = None,
        activation: Activation = "identity",
        *,
        scale: float = 1,
        softcap: float = 0,
        top_k: int = 1,
    ) -> None:
        layout, bias, first_column, experts = product
        input_norm, gate = self.tensors.norm(norm) if norm else None, _gate(activation)
        options = epilogue, input_norm, bias, scale, softcap, first_column, gate, experts
        self.read_shares[layout] = top_k / max(1, experts)
        self._ops.append(lambda: self.program.linear(self._matrices[layout], source, out, *options))

    def finish(self) -> Mapping[Layout, Matrix]:
        """Pack the matrices, which are returned, and put the ops into the program."""
        self._matrices = self.tensors.pack([*self.read_shares, *self._tables])
        while self._ops:
            self._ops.pop(0)()
        return self._matrices

    def run(
        self,
        segments: Sequence[Segment],
        *inputs: Floats,
        tapped: Sequence[tuple[int, Floats]] = (),
        keep: bool = True,
    ) -> list[Floats]:
        """The results of the logit rows. With `keep`, all rows stay pending in their caches."""
        grown, batch = {}, []
        for segment in segments:
            cache = cast(NativeCache, segment.cache)
            grown[cache] = [*cache.tree.parents, *segment.parents]
            batch.append((cache.memory, grown[cache], segment.tokens, segment.logit_rows))
        count = sum(len(segment.logit_rows) for segment in segments)
        results = [(buffer, np.empty((count, width), np.float32)) for buffer, width in self.results]
        given = list(zip(self._inputs, inputs, strict=True))
        self.program.run(batch, results, self.tensors.threads, given, tapped)
        if keep:
            for cache, parents in grown.items():
                cache.tree.parents = parents
        return [array for _, array in results]


def _gate(activation: Activation) -> _kernels.Gate:
    if isinstance(activation, ClampedSilu):
        return _kernels.Gate(_kernels.Activation.clamped_silu, *activation)
    return _kernels.Gate(_kernels.Activation[activation])
