"""From a `DraftSpec` and its tensors to a drafter on the native kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from forerun._kernels import Matrix
from forerun.arrays import Floats, Ids
from forerun.backends.interface import Model, ModelInfo, Taps, chain
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.drafts.block import lower_block
from forerun.backends.native.drafts.network import Network
from forerun.backends.native.drafts.stepwise import lower_steps
from forerun.backends.native.loading import check_room
from forerun.backends.native.matrix import BYTES_PER_WEIGHT
from forerun.backends.native.model import MAX_CONTEXT, NativeModel
from forerun.backends.native.tensors import ModelTensors
from forerun.drafters.interface import Drafter, Footprint
from forerun.drafters.tapped.assistant import AssistantDrafter
from forerun.drafters.tapped.block import BlockDrafter, SlotHeads
from forerun.drafters.tapped.clusters import ClusteredLayer
from forerun.drafters.tapped.drafter import Parts
from forerun.drafters.tapped.dtype import fastest_dtype
from forerun.drafters.tapped.eagle import EagleDrafter
from forerun.drafters.tapped.shortlist import OutputLayer, PackedTable, Table, common_size
from forerun.errors import ForerunError
from forerun.loading.published import Published
from forerun.loading.target import Target
from forerun.models.describe import describe
from forerun.models.drafts.spec import BlockSpec, DraftSpec, StepSpec
from forerun.models.spec import Layer, Linear

_QUANTIZED_BYTES = 0.6  # a weight of a GGUF file's usual types


def load_tapped(
    published: Published, target: Target, dtype: str, threads: int, memory: int | None
) -> Drafter[Any]:
    return _Assembly(published, target, dtype, threads, memory).drafter()


class _Assembly:
    """Every tensor is looked up first, and then all matrices are packed together."""

    def __init__(
        self, published: Published, target: Target, dtype: str, threads: int, memory: int | None
    ) -> None:
        self._name, self._spec, self._weights = published
        self._target, self._model, self._threads = target, target.model, threads
        spec = self._spec
        # How many of the output layer's rows a step reads, apart from the few in clusters.
        scored = spec.lm_head.outputs if spec.offsets and spec.lm_head else None
        rows = 0 if spec.clusters else scored or common_size(spec.made_for.vocab_size)
        layers = sum(linear.num_parameters for linear in spec.linears)
        if dtype == "auto":
            dtype = fastest_dtype(layers + rows * spec.norm.size, self._model.info)
        self._tensors = ModelTensors(spec, self._weights, dtype, threads)
        dtype = self._tensors.dtype if dtype == "auto" else dtype
        self._dtype = dtype if dtype in BYTES_PER_WEIGHT else "q8"  # for what is packed here
        self._head = self._stored(spec.lm_head, needed=bool(spec.offsets or spec.clusters))
        size = layers + (self._head.num_parameters if self._head else rows * spec.norm.size)
        check_room(self._name, size * BYTES_PER_WEIGHT[self._dtype], self._dtype, memory)
        _check_taps(spec, self._model)

    def drafter(self) -> Drafter[Any]:
        spec, tensors = self._spec, self._tensors
        layers = dict(enumerate(spec.layers))
        if isinstance(spec, BlockSpec):
            heads = SlotHeads(
                tensors.table(spec.markov.table) if spec.markov else None,
                tensors.vector(spec.confidence) if tensors.has(spec.confidence.name) else None,
            )
            network = lower_block(spec, self._cache_layout(layers), tensors, self._threads)
            parts = self._parts(network, spec.markov.proj if spec.markov else None)
            return BlockDrafter(spec, parts, heads)
        assert isinstance(spec, StepSpec)
        if not spec.borrows_cache:
            network = lower_steps(spec, self._cache_layout(layers), tensors, self._threads)
            return EagleDrafter(spec, self._parts(network))
        if isinstance(self._model, NativeModel):
            layout, copied = self._model.layout, {}
        else:
            theirs = describe(self._target.config, self._model.info.name).layers
            copied = {a.shares: theirs[a.shares] for a in spec.attentions if a.shares is not None}
            layout = self._cache_layout(copied)
        network = lower_steps(spec, layout, tensors, self._threads, copied)
        return AssistantDrafter(spec, self._parts(network, caches=bool(copied)), list(copied))

    def _parts(self, network: Network, markov: Linear | None = None, caches: bool = True) -> Parts:
        spec, tensors, info = self._spec, self._tensors, self._model.info
        embeddings: Callable[[Sequence[int]], Floats] = self._model.embeddings
        if own := self._stored(spec.embed_tokens):
            embeddings = tensors.table(own).look_up
        embeddings([0])  # which the target may hide
        tables = [spec.clusters.centroids] if spec.clusters else [self._head, markov]
        layouts = [tensors.stacked(linear)[0].layout for linear in tables if linear]
        ids = self._token_ids()
        if unused := tensors.unused:
            raise ForerunError(
                f"Forerun does not compute the drafter in {self._name}: {spec.kind} has no place "
                f"for {len(unused)} of its tensors, such as {min(unused)!r:.80}. Use another one."
            )
        network.finish(layouts)
        layer = self._output(list(tensors.pack(layouts).values()), ids)
        source = "" if self._name == info.name else f" from {self._name}"
        return Parts(
            description=f"{spec.kind}{source} ({tensors.dtype})",
            network=network,
            embeddings=embeddings,
            output=layer,
            footprint=Footprint(
                step_bytes=int(network.step_bytes + layer.step_bytes),
                own_bytes=network.weight_bytes + layer.nbytes,
                cache_bytes_per_token=network.layout.bytes_per_token if caches else 0,
                prefill_share=_prefill_share(spec, network, info),
            ),
        )

    def _token_ids(self) -> Ids:
        """The token of each row of the output layer, or of each place in its clusters."""
        spec, size = self._spec, self._spec.made_for.vocab_size
        ids: Ids = np.arange(self._head.outputs if self._head else size)
        if spec.clusters:
            ids = self._tensors.integers(tensor := spec.clusters.ordering, size)
        elif spec.offsets:
            ids += self._tensors.integers(tensor := spec.offsets, len(ids))
        else:
            return ids
        if ids.min() < 0 or ids.max() >= size or len(np.unique(ids)) < len(ids):
            raise ForerunError(
                f"{tensor} in {self._name} does not give distinct tokens among the {size} of "
                f"{self._model.info.name}. Download the drafter again."
            )
        return ids

    def _output(self, matrices: Sequence[Matrix], ids: Ids) -> OutputLayer | ClusteredLayer:
        if (clusters := self._spec.clusters) and self._head:
            table = self._tensors.weight(self._head)
            return ClusteredLayer(matrices[0], clusters.top_k, table, ids, self._dtype)
        tables: list[Table] = [PackedTable(matrix, self._threads) for matrix in matrices]
        layer = OutputLayer(tables if self._head else [self._model, *tables], ids, self._threads)
        if not self._spec.offsets:
            layer.trim(self._dtype)
        return layer

    def _stored(self, table: Linear | None, needed: bool = False) -> Linear | None:
        """The drafter's own table, unless the target's can and must stand in for it."""
        fits = table is None or table.inputs == self._model.info.hidden_size
        return table if table and (needed or not fits or self._tensors.has(table.name)) else None

    def _cache_layout(self, layers: dict[int, Layer]) -> CacheLayout:
        """Taps are gone once they are read, so what the cache forgot could not be read again."""
        dtype = "f32" if self._dtype == "f32" else "f16"
        return CacheLayout(layers, dtype, MAX_CONTEXT, keeps_past=True)


def _check_taps(spec: DraftSpec, model: Model) -> None:
    """Now, since a failure in the target's pass would be a request's."""
    if isinstance(model, NativeModel):
        return
    taps = Taps(frozenset(spec.taps), every_row=True)
    states = model.forward([chain(model.new_cache(), [0, 0])], taps=taps).states
    if any(state.shape != (2, model.info.hidden_size) for state in states.values()):
        raise ForerunError(f"{model.info.name} has hidden states that no drafter can read.")


def _prefill_share(spec: DraftSpec, network: Network, info: ModelInfo) -> float | None:
    """The drafter's own work for a token, and the layers that its taps keep from being skipped."""
    if not network.read_parameters:
        return None
    weights = info.pass_bytes() / BYTES_PER_WEIGHT.get(info.dtype, _QUANTIZED_BYTES)
    in_layer = max(1, weights - info.vocab_size * info.hidden_size) / info.num_layers
    usual = max(1, info.prompt_layers or info.num_layers)  # the layers that a prompt goes through
    stops_early = 0 <= min(spec.taps) <= max(spec.taps) <= usual
    added = network.read_parameters / in_layer + (0 if stops_early else info.num_layers - usual)
    return added / usual
