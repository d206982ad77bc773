"""Gemma 4's assistant. It has no cache and reads no prompt, since it attends to the target's.

Every step stands at the newest token's position, and sees only the committed tokens. All that it
knows of earlier guesses is the state that it hands to itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, cast

import numpy as np

from forerun._kernels import Dtype, Matrix, Rope, allocate, packed_bytes
from forerun.arrays import Floats, Ids
from forerun.backends.interface import Segment, chain
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.matrix import padded
from forerun.backends.native.model import NativeModel
from forerun.checkpoint.weights import Tensor
from forerun.drafters.interface import Answer, Ask
from forerun.drafters.tapped.published import GEMMA, Source, gemma_decoder
from forerun.drafters.tapped.shortlist import OutputLayer, PackedTable, Scores, Shortlist
from forerun.drafters.tapped.states import NewestState
from forerun.drafters.tapped.stepwise import Joining, StepDrafter
from forerun.models.describe import describe
from forerun.models.multimodal import writer_config
from forerun.models.spec import Attention, Layer, Linear, ModelSpec

_SPARE = ("lm_head.", "model.embed_tokens.", "masked_embedding.")


class _ForeignCache(Protocol):
    def __len__(self) -> int: ...
    def keys_and_values(self, layer: int, start: int) -> tuple[Floats, Floats]: ...


class AssistantState(NewestState):
    copy: NativeCache | None = None  # of a target's cache that the kernels cannot read


class Assistant(StepDrafter[AssistantState]):
    name = "assistant"
    state_type = AssistantState
    _may_embed = False  # its own table has another width, and is only its output layer

    def __init__(self, source: Source) -> None:
        config, text = source.config, source.config.nested("text_config")
        text.refuse("use_double_wide_mlp", "more than Gemma's plain layers")
        own = text.holding({"model_type": GEMMA[0], **text.values, "num_kv_shared_layers": 0})
        spec = gemma_decoder(own, "model.")
        size, width = spec.hidden_size, config.count("backbone_hidden_size")
        centroids, self._top_k = None, 0  # only the tokens in so many clusters get logits
        if config.flag("use_ordered_embeddings"):
            count = config.count("num_centroids", 2048)
            if spec.vocab_size % count:
                raise config.invalid("num_centroids", f"a divisor of {spec.vocab_size} tokens")
            centroids = Linear("masked_embedding.centroids", count, size, exact=True)
            self._top_k = config.count("centroid_intermediate_top_k", 32, high=min(count, 1024))
        source.check_target(width, spec.vocab_size)
        spec, self._borrowed = _attached(spec, source)
        head = spec.embed_tokens if config.flag("tie_word_embeddings", True) else spec.lm_head
        spec = replace(spec, lm_head=head, embedding_multiplier=width**0.5, spare=_SPARE)
        super().__init__(source, spec, source.checkpoint.weights(), self._borrowed)

        if not isinstance(source.target, NativeModel):
            self._record_copying()
        ops = self.guessing
        _, normed = self._record(ops, Joining(proj=Linear("pre_projection", size, 2 * width)))
        state = ops.project("next state", normed, None, Linear("post_projection", width, size))
        ops.results.append((state, width))
        self._finish(centroids or self._head)

    def _record_copying(self) -> None:
        """Reading takes another back end's keys and values, and only stores them."""
        ops = self.reading
        for index, layer in self._borrowed.items():
            assert isinstance(layer.mixer, Attention)
            pair = ops.input(2 * padded(layer.mixer.num_kv_heads * layer.mixer.head_dim))
            ops.add(
                ops.program.attention, pair, pair, self._layout.attention[index], 0, 1, Rope([])
            )

    def propose(self, asks: Sequence[Ask[AssistantState]]) -> list[Answer]:
        return self._step(asks, keep=False)

    def _output_layer(self, matrices: Sequence[Matrix]) -> OutputLayer:
        if not self._top_k:
            return super()._output_layer(matrices)
        ordering = self._token_ids("masked_embedding.token_ordering")
        table = self._tensors.weight(self.spec.lm_head)
        return _ClusteredLayer(matrices[0], self._top_k, table, ordering, self._dtype)

    def _rows(self, ask: Ask[AssistantState]) -> tuple[Segment, Floats]:
        state, paths = ask.state, ask.paths
        assert state.newest is not None
        tokens = [path[-1] if path else state.context.tokens[-1] for path in paths]
        before = np.stack([state.guessed[path[:-1]] if path else state.newest for path in paths])
        return Segment(self._cache(state), tokens, [-1] * len(paths), range(len(paths))), before

    def _cache(self, state: AssistantState) -> NativeCache:
        if isinstance(state.context.target_cache, NativeCache):
            return state.context.target_cache
        theirs = cast(_ForeignCache, state.context.target_cache)
        copy = state.copy = self.new_cache() if state.copy is None else state.copy
        if tokens := state.context.tokens[len(copy) : len(theirs)]:
            pairs = (theirs.keys_and_values(layer, len(copy)) for layer in self._borrowed)
            self.reading.run([chain(copy, tokens)], *map(_side_by_side, pairs))
            copy.commit(range(len(tokens)))
        return copy


def _attached(spec: ModelSpec, source: Source) -> tuple[ModelSpec, dict[int, Layer]]:
    """Each layer reads the target's last cache of its own kind. Also returns those layers."""
    config, name = source.target_config, source.target.info.name
    is_gemma = writer_config(config, name).values.get("model_type") in GEMMA
    layers = describe(config, name).layers if is_gemma else ()
    last = {
        bool(layer.mixer.window): (index, layer.mixer)
        for index, layer in enumerate(layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.shares is None
    }

    def attach(own: Attention) -> Attention:
        index, theirs = last.get(bool(own.window), (0, None))
        if not theirs or own.head_dim != theirs.head_dim or own.num_heads % theirs.num_kv_heads:
            raise source.another_target("Gemma 4's KV cache", "one of another shape")
        return replace(own, k_proj=None, v_proj=None, k_norm=None, v_norm=None, shares=index)

    spec = spec.with_attention(attach)
    return spec, {a.shares: layers[a.shares] for a in spec.attentions if a.shares is not None}


def _side_by_side(pair: tuple[Floats, Floats]) -> Floats:
    """Keys and values, each padded as a projection leaves them."""
    width = pair[0].shape[1]
    return np.hstack([np.pad(part, ((0, 0), (0, padded(width) - width))) for part in pair])


class _ClusteredLayer(OutputLayer):
    """An output layer that first picks some clusters of tokens, and then scores only those."""

    def __init__(
        self, centroids: Matrix, top_k: int, table: Tensor, ordering: Ids, dtype: str
    ) -> None:
        """`ordering` lists the tokens of each cluster in turn."""
        super().__init__([PackedTable(centroids, 1)], np.arange(centroids.outputs), 1)
        self._top_k = top_k
        self._tokens = ordering.reshape(centroids.outputs, -1)
        shape = Dtype[dtype], self._tokens.shape[1], centroids.inputs
        memory = allocate(centroids.outputs * packed_bytes(*shape))
        self._clusters = [Matrix(part, *shape) for part in np.split(memory, centroids.outputs)]
        rows = table.read_rows(0, len(ordering)).reshape(len(ordering), -1)
        for cluster, tokens in zip(self._clusters, self._tokens, strict=True):
            cluster.fill(rows[tokens].ravel(), Dtype[table.dtype], 0, 1)
        self.nbytes = len(memory)
        self.step_bytes += top_k * packed_bytes(*shape)

    def scores(
        self, states: Floats, shortlists: Sequence[Shortlist], table: int = 0
    ) -> list[Scores]:
        """The products are too small to share among threads."""
        scores = []
        for state, (_, fits) in zip(states[:, None], super().scores(states, ()), strict=True):
            chosen = np.argpartition(-fits, self._top_k - 1)[: self._top_k]
            logits = np.empty((self._top_k, 1, self._tokens.shape[1]), np.float32)
            for cluster, out in zip(chosen.tolist(), logits, strict=True):
                self._clusters[cluster].multiply(state, out, 1)
            scores.append(Scores(self._tokens[chosen].ravel(), logits.ravel()))
        return scores
