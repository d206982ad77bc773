"""What the drafters with layers of their own share: their tensors, cache and output layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats, Ids
from forerun.backends.interface import Model, Taps, chain
from forerun.backends.native.cache import CacheLayout, NativeCache, cache_dtype_for
from forerun.backends.native.loading import check_room
from forerun.backends.native.lowering import after_mixing, scale_output
from forerun.backends.native.matrix import BYTES_PER_WEIGHT
from forerun.backends.native.mixers import attend, remember
from forerun.backends.native.model import MAX_CONTEXT, NativeModel
from forerun.backends.native.recorder import Recorder
from forerun.backends.native.tensors import ModelTensors
from forerun.checkpoint.weights import Weights
from forerun.drafters.interface import Drafter, Footprint, State
from forerun.drafters.model import fastest_dtype
from forerun.drafters.tapped.published import Source, not_computed
from forerun.drafters.tapped.shortlist import OutputLayer, PackedTable, Table, common_size
from forerun.errors import ForerunError
from forerun.models.spec import FINAL, Attention, Layer, Linear, ModelSpec

_QUANTIZED_BYTES = 0.6  # a weight of a GGUF file's usual types


class TappedDrafter(Drafter[State]):
    """It has two programs: `reading` only fills its cache, and `guessing` makes states.

    A subclass reads its config first, so that a refusal comes before any large download. It then
    calls this `__init__`, records the programs, which checks every tensor, and calls `_finish`.
    """

    taps: Sequence[int] = (FINAL,)
    _may_embed = True  # with its own `embed_tokens`, if it has such a tensor

    def __init__(
        self,
        source: Source,
        spec: ModelSpec,
        weights: Weights,
        borrowed: Mapping[int, Layer] | None = None,
    ) -> None:
        """`borrowed` are the target's layers that it attends to, if it has no keys of its own."""
        target, info = source.target, source.target.info
        self.spec, self._origin = spec, source.checkpoint.name
        self._target, self._threads = target, source.threads
        self._has_offsets = spec.vocab_size < info.vocab_size  # d2t then names each row's token
        rows = spec.vocab_size if self._has_offsets else common_size(spec.vocab_size)
        layers, scored = sum(each.num_parameters for each in spec.linears), rows * spec.hidden_size
        dtype = fastest_dtype(source.dtype, layers + scored, info, "q4")  # few layers bear q4 well
        self._tensors = tensors = ModelTensors(spec, weights, dtype, source.threads)
        dtype = tensors.dtype if dtype == "auto" else dtype
        self._dtype = dtype if dtype in BYTES_PER_WEIGHT else "q8"  # for what is packed here
        self._head = spec.lm_head if self._has_offsets or self._is_own(spec.lm_head) else None
        size = layers + (self._head.num_parameters if self._head else scored)
        nbytes, remedy = size * BYTES_PER_WEIGHT[self._dtype], "Free some, or use another --draft."
        check_room(self._origin, nbytes, f"in {self._dtype}", source.memory, remedy)

        self._embeddings: Callable[[Sequence[int]], Floats] = target.embeddings
        if self._may_embed and self._is_own(spec.embed_tokens):
            self._embeddings = tensors.table(spec.embed_tokens).look_up
        self._embeddings([0])  # which the target may hide
        _check_taps(self.taps, target)

        if borrowed and isinstance(target, NativeModel):
            self._layout, self._cache_bytes = target.layout, 0
        else:  # taps are gone once they are read, so what a cache forgot could not be read again
            cached = borrowed or dict(enumerate(spec.layers))
            cache_dtype = cache_dtype_for(self._dtype)
            self._layout = CacheLayout(cached, cache_dtype, MAX_CONTEXT, keeps_past=True)
            self._cache_bytes = self._layout.bytes_per_token
        self.reading = Recorder(self._layout, tensors)
        self.guessing = Recorder(self._layout, tensors)

    def describe(self) -> str:
        origin = "" if self._origin == self._target.info.name else f" from {self._origin}"
        return f"{self.name}{origin} ({self._tensors.dtype})"

    def new_cache(self) -> NativeCache:
        return self._layout.new_cache(self._threads, self._fingerprint)

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._embeddings(tokens) * np.float32(self.spec.embedding_multiplier)

    def _is_own(self, table: Linear) -> bool:
        """The target's table stands in for one of its width that is not stored."""
        return table.inputs != self._target.info.hidden_size or self._tensors.has(table.name)

    def _record_layers(self, ops: Recorder, x: int, joined: int | None = None) -> int:
        """Take the buffer `x` through the layers. Returns the result, after the last norm.

        The first attention reads `joined`, if that is given. `reading` stops at the last keys.
        """
        spec, program = self.spec, ops.program
        for index, (layer, a) in enumerate(zip(spec.layers, spec.attentions, strict=True)):
            source, norm = (x, a.pre_norm) if index or joined is None else (joined, None)
            part = self._layout.attention[index if a.shares is None else a.shares]
            is_last = index == len(spec.layers) - 1
            if is_last and ops is self.reading:
                remember(a, ops, source, norm, part)
                return x
            mixed = attend(a, ops, source, norm, part, self._sight(a))
            for buffer in (x, mixed) if is_last else ():
                ops.add(program.select, buffer)
            after_mixing(layer, ops, x, mixed)
            scale_output(layer, ops, x)
        normed = ops.buffer("normed", spec.hidden_size)
        ops.add(program.normalize, x, normed, ops.tensors.norm(spec.norm))
        ops.results.append((normed, spec.hidden_size))
        return normed

    def _sight(self, attention: Attention) -> _kernels.Sight:
        return _kernels.Sight.causal if attention.shares is None else _kernels.Sight.committed

    def _finish(self, *tables: Linear | None) -> None:
        """Pack the programs' matrices together with these, which make the output layer."""
        tensors, shares = self._tensors, self.reading.read_shares | self.guessing.read_shares
        layouts = [tensors.stacked(table)[0].layout for table in tables if table]
        if unused := tensors.unused:
            extra = f"{len(unused)} of its tensors, such as {min(unused)!r:.80}"
            raise not_computed(self._origin, f"{self.name} has no place for {extra}")
        self._matrices = matrices = tensors.pack([*shares, *layouts])
        self.reading.finish()
        self.guessing.finish()
        self._output = self._output_layer([matrices[layout] for layout in layouts])
        step_bytes = sum(matrices[layout].nbytes * share for layout, share in shares.items())
        self.traits = replace(
            self.traits,
            step_bytes=step_bytes + self._output.step_bytes,
            prefill_share=self._prefill_share(),
        )
        own_bytes = sum(matrix.nbytes for matrix in matrices.values()) + self._output.nbytes
        self.footprint = Footprint(own_bytes, self._cache_bytes)
        of_target = self._target.info.fingerprint
        self._fingerprint = of_target and tensors.fingerprint(of_target, list(self.taps))

    def _output_layer(self, matrices: Sequence[_kernels.Matrix]) -> OutputLayer:
        tables: list[Table] = [PackedTable(matrix, self._threads) for matrix in matrices]
        ids: Ids = np.arange(self.spec.vocab_size)
        if self._has_offsets:
            return OutputLayer(tables, self._token_ids("d2t", ids), self._threads)
        tables = tables if self._head else [self._target, *tables]
        return OutputLayer(tables, ids, self._threads, shortlist_dtype=self._dtype)

    def _token_ids(self, tensor: str, offsets: Ids | int = 0) -> Ids:
        """The token that each row of the output layer stands for."""
        ids = self._tensors.integers(tensor, self.spec.vocab_size) + offsets
        info = self._target.info
        if ids.min() < 0 or ids.max() >= info.vocab_size or len(np.unique(ids)) < len(ids):
            raise ForerunError(
                f"{tensor} in {self._origin} does not give distinct tokens among "
                f"the {info.vocab_size} of {info.name}. Download the drafter again."
            )
        return ids

    def _prefill_share(self) -> float | None:
        """Its own work for a token, and the layers that its taps keep from being skipped."""
        info, shares = self._target.info, self.reading.read_shares
        if not shares:
            return None
        own = sum(layout.outputs * layout.shape[2] * share for layout, share in shares.items())
        weights = info.pass_bytes() / BYTES_PER_WEIGHT.get(info.dtype, _QUANTIZED_BYTES)
        in_layer = max(1, weights - info.vocab_size * info.hidden_size) / info.num_layers
        usual = max(1, info.prompt_layers or info.num_layers)  # layers that a prompt goes through
        stops_early = 0 <= min(self.taps) <= max(self.taps) <= usual
        return (own / in_layer + (0 if stops_early else info.num_layers - usual)) / usual


def _check_taps(taps: Sequence[int], target: Model) -> None:
    """While loading, since a failure in the target's pass would be a request's."""
    if isinstance(target, NativeModel):
        return
    wanted = Taps(frozenset(taps), every_row=True)
    states = target.forward([chain(target.new_cache(), [0, 0])], taps=wanted).states
    if any(state.shape != (2, target.info.hidden_size) for state in states.values()):
        raise ForerunError(f"{target.info.name} has hidden states that no drafter can read.")
