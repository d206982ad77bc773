"""The tensors that a `ModelSpec` names: checked, fused into matrices, and each given a format."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.native.matrix import (
    HALF_PANEL,
    Layout,
    Part,
    kernel_format,
    load_matrices,
    padded,
)
from forerun.checkpoint.weights import Tensor, Weights
from forerun.models.multimodal import Prefixes, find_prefixes
from forerun.models.spec import Linear, ModelSpec, Norm

_log = logging.getLogger("forerun")


class Product(NamedTuple):
    """One matrix product, which may do the work of several projections."""

    layout: Layout
    bias: Floats | None = None
    first_column: int = 0  # of the buffer that it writes


class ModelTensors:
    """Matrices are first only described, as `Layout`s, so that `pack` can place them together."""

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: str, threads: int) -> None:
        self._spec = spec
        self._weights = weights
        self._asked = dtype
        self._threads = threads
        self._prefixes = find_prefixes(weights)
        self._used: set[str] = set()
        self._matrices: dict[Layout, _kernels.Matrix] = {}
        sizes = Counter[str]()
        for linear in (linear for layer in spec.layers for linear in layer.linears):
            sizes[self._dtype(linear)] += linear.num_parameters
        self.dtype = sizes.most_common(1)[0][0]  # of most of the weights

    def norm(self, norm: Norm, multiplier: float = 1.0) -> _kernels.Norm:
        weight = self._require(f"{norm.name}.weight", (norm.size,)).read()
        return _kernels.Norm((norm.offset + weight) * multiplier, norm.eps)

    def stacked(self, *linears: Linear) -> list[Product]:
        """Projections of one input, side by side and each padded to whole panels.

        Neighbours in one format make one matrix, so that their input is prepared only once.
        """
        products, column = [], 0
        for dtype, members in groupby(linears, self._format):
            group = list(members)
            *starts, width = accumulate((padded(linear.outputs) for linear in group), initial=0)
            outputs = width if len(linears) > 1 else group[0].outputs
            halves = [start // HALF_PANEL for start in starts]
            products.append(Product(*self._fuse(group, dtype, outputs, halves, 1), column))
            column += width
        return products

    def gated(self, gate: Linear, up: Linear) -> Product | None:
        """The two taking turns by half panels, so that each gate lies beside what it scales.

        None if their formats differ.
        """
        if (dtype := self._format(gate)) != self._format(up):
            return None
        return Product(*self._fuse([gate, up], dtype, 2 * padded(gate.outputs), [0, 1], 2))

    def tables(self) -> tuple[Layout, Layout]:
        """The embeddings and the output matrix, which are one layout if they are one matrix."""
        spec = self._spec
        tables = [spec.embed_tokens, spec.lm_head]
        if spec.tied:
            stored = [t for t in tables if self._stored_name(f"{t.name}.weight") in self._weights]
            tables = stored or tables[:1]
            if _same(self._weight(tables[0]), self._weight(tables[-1])):
                tables = tables[-1:]

        def layout(table: Linear) -> Layout:
            # The output matrix suffers most from four bits, so it keeps eight, as in llama.cpp.
            dtype = "q8" if self._asked == "q4" else self._format(table)
            return Layout(dtype, table.outputs, (Part(self._weight(table)),))

        return layout(tables[0]), layout(tables[-1])

    def pack(self, layouts: Sequence[Layout]) -> Mapping[Layout, _kernels.Matrix]:
        """These matrices. The first call names all of the model's, in the order of their use."""
        if not self._matrices:
            self._report_unused()
            self._matrices = load_matrices(list(dict.fromkeys(layouts)), self._threads)
        return {layout: self._matrices[layout] for layout in layouts}

    def _dtype(self, linear: Linear) -> str:
        return self._weight(linear).dtype if self._asked == "auto" else self._asked

    def _format(self, linear: Linear) -> str:
        return kernel_format(self._dtype(linear))

    def _fuse(
        self, linears: Sequence[Linear], dtype: str, outputs: int, halves: Sequence[int], step: int
    ) -> tuple[Layout, Floats | None]:
        """One matrix and its bias. Each projection starts at its half panel, and goes by `step`."""
        parts, bias = [], np.zeros(outputs, np.float32)
        for linear, first in zip(linears, halves, strict=True):
            parts.append(Part(self._weight(linear), first, step))
            if linear.bias:
                half, lane = np.divmod(np.arange(linear.outputs), HALF_PANEL)
                bias[(first + half * step) * HALF_PANEL + lane] = self._rows(linear, "bias").read()
        biased = any(linear.bias for linear in linears)
        return Layout(dtype, outputs, tuple(parts)), bias if biased else None

    def _weight(self, linear: Linear) -> Tensor:
        return self._rows(linear, "weight", linear.inputs)

    def _rows(self, linear: Linear, kind: str, *row_shape: int) -> Tensor:
        first, stored = linear.within or (0, linear.outputs)
        whole = self._require(f"{linear.name}.{kind}", (stored, *row_shape))
        return replace(whole.rows(first, linear.outputs), interleaved=linear.interleaved)

    def _require(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._used.add(stored := self._stored_name(name))
        return self._weights.require(stored, shape)

    def _stored_name(self, name: str) -> str:
        return self._prefixes.stored_name(name)

    def _report_unused(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        unused = {n for n in self._weights if n not in self._used and not n.endswith("inv_freq")}
        if self._prefixes != Prefixes():
            _log.info("This checkpoint is multimodal. Only its text model is loaded.")
            unused = {name for name in unused if name.startswith(self._prefixes)}
        if unused:
            _log.warning(
                f"{self._weights.config} has no place for {len(unused)} of the stored tensors, "
                f"such as {min(unused)!r:.80}. They are left out; check that it fits them."
            )


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether tied embeddings that are stored twice are equal; if not, transformers uses both."""
    if a == b:
        return True
    step = 256
    buffers = [np.empty(step * tensor.row_bytes, np.uint8) for tensor in (a, b)]
    spans = ((start, min(start + step, a.shape[0])) for start in range(0, a.shape[0], step))
    return all(
        np.array_equal(a.read_rows(*span, buffers[0]), b.read_rows(*span, buffers[1]))
        for span in spans
    )
