"""DFlash and DSpark, as z-lab, SpecForge, DeepSpec and speculators store them.

One pass over [newest token, mask, mask, ...] guesses a token in each slot. Each layer's cache holds
its keys and values of the fused taps. No slot sees what the others guess. DSpark mends that with a
Markov head, which adds to a slot's logits according to the token before it, and so is applied along
each path of the tree.

A sliding window counts back from each slot, as in z-lab's code. speculators trains with one that
counts from the block's first slot, and so reaches a few tokens further back.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forerun._kernels import Sight
from forerun.arrays import Floats
from forerun.backends.interface import Cache, chain
from forerun.backends.native.mixers import remember
from forerun.drafters.interface import Answer, Ask, Context, Path
from forerun.drafters.tapped import published
from forerun.drafters.tapped.drafter import TappedDrafter
from forerun.drafters.tapped.published import Source, read_taps
from forerun.drafters.tapped.shortlist import Scores, Shortlist
from forerun.drafters.tapped.states import ReadingState
from forerun.drafters.trees import MAX_NODES, Ranking, best_tree
from forerun.models import blocks
from forerun.models.drafter_kinds import DSPARK, drafter_kind
from forerun.models.fields import Fields
from forerun.models.spec import Attention, Linear, ModelSpec
from forerun.sampling.guess import Guess

_MAX_BLOCK = 64
_WIDTH = 8  # alternatives for a slot
_VARIANTS = {
    "conv_kernel_size": "DFlash2's convolutions",
    "selector_rank": "DFlash2's candidate selector",
    "attention_value_scale": "scaled attention values",
    "attention_sink_bias": "attention sinks",
}
_CHOICES = {"projector_type": ("dspark",), "attention_mode": ("gqa", "mha")}  # that are computed


class DFlash(TappedDrafter[ReadingState]):
    def __init__(self, source: Source) -> None:
        config, info = _flattened(source.config), source.target.info
        nested, spec = published.is_nested(config), _decoder(config)
        self.taps = taps = (
            read_taps(config, "aux_hidden_state_layer_ids", outputs=False)
            or read_taps(config, "target_layer_ids", outputs=True)
            or (published.usual_taps(info.num_layers) if nested else None)
            or _spread_taps(info.num_layers, len(spec.layers))
        )
        # DeepSpec's DFlash is its DSpark with no heads, and has the same architecture's name.
        is_dspark = drafter_kind(config.values) == DSPARK or config.values.get("projector_type")
        rank = config.count("markov_rank", 256 if nested and is_dspark else 0, low=0)
        if rank and (kind := config.values.get("markov_head_type") or "vanilla") != "vanilla":
            raise config.unsupported("markov_head_type", f"a Markov head of the type {kind!r:.40}")
        self.name = "dspark" if rank else "dflash"
        # The slot that guesses the next token: 0, or 1 if each guesses its own.
        from_anchor = config.flag("sample_from_anchor", config.flag("shift_label", bool(is_dspark)))
        self._first_slot = 0 if from_anchor else 1
        self.block_size = config.count("block_size", 8 if nested else 16, low=2, high=_MAX_BLOCK)
        mask = config.count("mask_token_id", low=0, high=spec.vocab_size - 1)
        spec = source.checked(config, spec, taps)
        super().__init__(source, spec, source.checkpoint.weights())

        # The Markov head adds proj(table[the token before]) to a slot's logits.
        table = Linear("markov_head.markov_w1", info.vocab_size, rank)
        self._markov = self._tensors.table(table) if rank else None
        # sigmoid(head([the slot's state, and perhaps the Markov row])) is the acceptance rate.
        inputs = spec.hidden_size + rank * config.flag("confidence_head_with_markov", True)
        head = Linear("confidence_head.proj", 1, inputs, bias=True)
        self._confidence = self._tensors.vector(head) if self._tensors.has(head.name) else None
        self._config = config
        self._record_reading(Linear("fc", spec.hidden_size, len(taps) * info.hidden_size))
        self._record_layers(self.guessing, self.guessing.input(spec.hidden_size))
        proj = Linear("markov_head.markov_w2", spec.vocab_size, rank)
        self._finish(self._head, proj if rank else None)
        self._masks = self.embed([mask] * self.block_size)

    def _record_reading(self, fc: Linear) -> None:
        ops, norm = self.reading, replace(self.spec.norm, name="hidden_norm")
        fused = ops.project("fused", ops.input(fc.inputs), None, fc)
        for index, attention in enumerate(self.spec.attentions):
            remember(attention, ops, fused, norm, self._layout.attention[index])

    def _sight(self, attention: Attention) -> Sight:
        flag = self._config.flag
        usual = bool(attention.window) and not flag("sliding_window_non_causal")
        return Sight.causal if flag("is_causal", flag("causal", usual)) else Sight.all

    def open(self, context: Context, earlier: ReadingState | None = None) -> ReadingState:
        return ReadingState(context, self.new_cache, self._read, earlier)

    def propose(self, asks: Sequence[Ask[ReadingState]]) -> list[Answer]:
        size, first, states = self.block_size, self._first_slot, [ask.state for ask in asks]
        taps, tokens = zip(*(state.take() for state in states), strict=True)
        known = [chain(state.cache, own) for state, own in zip(states, tokens, strict=True)]
        self.reading.run(known, np.concatenate(taps))
        for segment in known:
            segment.cache.commit(range(len(segment.tokens)))

        # The block is always whole, as in training, even where fewer guesses are wanted.
        embeddings = np.tile(self._masks, (len(asks), 1))
        embeddings[::size] = self.embed([state.context.tokens[-1] for state in states])
        slots = [range(first, min(size, first + ask.depth)) for ask in asks]
        segments = [chain(s.cache, [0] * size, own) for s, own in zip(states, slots, strict=True)]
        (normed,) = self.guessing.run(segments, embeddings, keep=False)
        shortlists = [s.shortlist for s, own in zip(states, slots, strict=True) for _ in own]
        results = zip(
            normed, map(self._capped, self._output.scores(normed, shortlists)), strict=True
        )
        return [
            {(): self._tree(ask, [next(results) for _ in own])}
            for ask, own in zip(asks, slots, strict=True)
        ]

    def slot(
        self, state: Floats, scores: Scores, before: int, shortlist: Shortlist
    ) -> tuple[Scores, float]:
        """A slot's scores after the token `before`, and the chance that a draw is kept."""
        if self._markov:
            row = self._markov.look_up([before])
            (bias,) = self._output.scores(row, [shortlist], table=1)
            scores, state = Scores(scores.ids, scores.logits + bias.logits), np.append(state, row)
        if not self._confidence:
            return scores, 1.0
        weights, offset = self._confidence
        logit = float((weights * state[: len(weights)]).sum()) + offset
        return scores, (1 + math.tanh(logit / 2)) / 2 if math.isfinite(logit) else 0.0

    def _capped(self, scores: Scores) -> Scores:
        cap = np.float32(self.spec.logit_softcap)
        logits = scores.logits * np.float32(self.spec.logit_multiplier)
        return Scores(scores.ids, cap * np.tanh(logits / cap) if cap else logits)

    def _tree(self, ask: Ask[ReadingState], slots: Sequence[tuple[Floats, Scores]]) -> list[Guess]:
        context, vocab_size = ask.state.context, self._target.info.vocab_size
        width = _WIDTH if ask.width > 1 else 1
        rankings: dict[tuple[int, int], Ranking] = {}

        def following(path: Path) -> Ranking:
            """Paths that give a slot the same logits share the ranking of the likeliest one."""
            before = path[-1] if path else context.tokens[-1]
            key = len(path), before if self._markov else 0
            if key not in rankings:
                scores, chance = self.slot(*slots[len(path)], before, ask.state.shortlist)
                ranked = scores.guesses(context.sampler, vocab_size, path, width, may_draw=False)
                rankings[key] = [(each.token, chance * each.confidence) for each in ranked]
            return rankings[key]

        return best_tree(following, len(slots), MAX_NODES)

    def _read(self, cache: Cache, taps: Floats, tokens: Sequence[int]) -> None:
        self.reading.run([chain(cache, tokens)], taps)


def _flattened(config: Fields) -> Fields:
    """With the keys of `dflash_config` at the top. Variants that are not computed are refused."""
    inner = config.nested("dflash_config").values
    config = config.holding({**config.values, **{k: v for k, v in inner.items() if v is not None}})
    for key, feature in _VARIANTS.items():
        config.refuse(key, feature)
    for key, known in _CHOICES.items():
        if (value := config.values.get(key)) not in (None, *known):
            raise config.unsupported(key, f"{value!r:.40}")
    return config


def _decoder(config: Fields) -> ModelSpec:
    own = published.layer_config(config)
    model_type, count = own.values.get("model_type"), blocks.num_layers(own)
    if model_type in published.GEMMA:
        spec = published.gemma_decoder(own.updated(layer_types=["full_attention"] * count))
    else:
        if own.flag("use_swa"):
            window = own.count("swa_window_size", own.values.get("sliding_window"))
            types = own.values.get("layer_types") or ["sliding_attention"] * count
            own = own.updated(sliding_window=window, layer_types=types)
        if model_type == "llama":  # speculators builds Qwen3's layers from a Llama config too
            own = own.updated(model_type="qwen3", head_dim=blocks.head_dim(own))
        spec = published.plain_decoder(own, ("qwen3",))
    return replace(
        spec if config.flag("rope_is_neox_style", True) else spec.with_attention(_interleaved),
        embedding_multiplier=config.number("input_embedding_scale", spec.embedding_multiplier),
        logit_multiplier=config.number("output_multiplier", 1),
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def _spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """z-lab's default: evenly from the second layer to the third last."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) + 1 for i in range(count))


def _interleaved(a: Attention) -> Attention:
    """RoPE turns neighbouring dimensions together, so reading sorts them into two halves."""
    assert a.k_proj and a.q_norm and a.k_norm
    q, k = (replace(linear, interleaved=a.head_dim) for linear in (a.q_proj, a.k_proj))
    q_norm, k_norm = (replace(norm, interleaved=True) for norm in (a.q_norm, a.k_norm))
    return replace(a, q_proj=q, k_proj=k, q_norm=q_norm, k_norm=k_norm)
