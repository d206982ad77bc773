"""DFlash and DSpark, as z-lab, SpecForge, DeepSpec and speculators store them."""

from dataclasses import replace

from forerun.models import blocks
from forerun.models.drafts import parts
from forerun.models.drafts.recognise import DSPARK, drafter_kind
from forerun.models.drafts.spec import BlockSpec, Fusion, Markov
from forerun.models.fields import Fields
from forerun.models.spec import Attention, Layer, Linear, ModelSpec

MAX_BLOCK = 64
_GEMMA = ("gemma4_text", "gemma4_unified_text")
_VARIANTS = {
    "conv_kernel_size": "DFlash2's convolutions",
    "selector_rank": "DFlash2's candidate selector",
    "attention_value_scale": "scaled attention values",
    "attention_sink_bias": "attention sinks",
}
_CHOICES = {"projector_type": ("dspark",), "attention_mode": ("gqa", "mha")}  # that are computed


def describe(config: Fields, target_layers: int) -> BlockSpec:
    inner = config.nested("dflash_config").values
    config = config.holding({**config.values, **{k: v for k, v in inner.items() if v is not None}})
    for key, feature in _VARIANTS.items():
        config.refuse(key, feature)
    for key, known in _CHOICES.items():
        if (value := config.values.get(key)) not in (None, *known):
            raise config.unsupported(key, f"{value!r:.40}")
    nested, decoder = parts.is_nested(config), _decoder(parts.layer_config(config))
    made_for, size = parts.target_shape(config, decoder), decoder.hidden_size
    taps = (
        parts.read_taps(config, "aux_hidden_state_layer_ids", outputs=False)
        or parts.read_taps(config, "target_layer_ids", outputs=True)
        or (parts.usual_taps(target_layers) if nested else None)
        or _spread_taps(made_for.num_layers or target_layers, len(decoder.layers))
    )
    # DeepSpec's DFlash is its DSpark with no heads, and has the same architecture's name.
    is_dspark = drafter_kind(config.values) == DSPARK or config.values.get("projector_type")
    lm_head, offsets = parts.output_layer(config, decoder)
    markov = _markov(config, decoder, lm_head, 256 if nested and is_dspark else 0)
    with_markov = (
        markov.table.inputs if markov and config.flag("confidence_head_with_markov", True) else 0
    )
    from_anchor = config.flag("sample_from_anchor", config.flag("shift_label", bool(is_dspark)))
    interleaved = not config.flag("rope_is_neox_style", True)
    return BlockSpec(
        kind="dspark" if markov else "dflash",
        made_for=made_for,
        taps=taps,
        fusion=Fusion(Linear("fc", size, len(taps) * made_for.hidden_size)),
        context_norm=replace(decoder.norm, name="hidden_norm"),
        mask_token=config.count("mask_token_id", low=0, high=decoder.vocab_size - 1),
        block_size=config.count("block_size", 8 if nested else 16, low=2, high=MAX_BLOCK),
        first_slot=0 if from_anchor else 1,
        layers=tuple(map(_interleaved, decoder.layers)) if interleaved else decoder.layers,
        causal=tuple(_is_causal(config, layer) for layer in decoder.layers),
        norm=decoder.norm,
        markov=markov,
        confidence=Linear("confidence_head.proj", 1, size + with_markov, bias=True),
        embed_tokens=decoder.embed_tokens,
        embedding_multiplier=config.number("input_embedding_scale", decoder.embedding_multiplier),
        lm_head=lm_head,
        offsets=offsets,
        logit_multiplier=config.number("output_multiplier", 1),
        logit_softcap=config.optional_number("final_logit_softcapping"),
        spare=(*parts.SPARE, "d2t"),
    )


def _decoder(own: Fields) -> ModelSpec:
    model_type = own.values.get("model_type")
    if model_type in _GEMMA:
        own = own.updated(layer_types=["full_attention"] * blocks.num_layers(own))
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers", "enable_moe_block"):
            own.refuse(key, "more than Gemma's plain layers")
        return parts.decoder(own.updated(hidden_size_per_layer_input=0), _GEMMA)
    if own.flag("use_swa"):
        own = own.updated(
            sliding_window=own.count("swa_window_size", own.values.get("sliding_window"))
        )
        if own.values.get("layer_types") is None:
            own = own.updated(layer_types=["sliding_attention"] * blocks.num_layers(own))
    # speculators builds Qwen3's layers from a Llama config too.
    if model_type == "llama":
        own = own.updated(model_type="qwen3", head_dim=blocks.head_dim(own))
    return parts.plain_decoder(own, ("qwen3",))


def _spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """z-lab's default: evenly from the second layer to the third last."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) + 1 for i in range(count))


def _markov(config: Fields, decoder: ModelSpec, lm_head: Linear, usual_rank: int) -> Markov | None:
    if not (rank := config.count("markov_rank", usual_rank, low=0)):
        return None
    if (kind := config.values.get("markov_head_type") or "vanilla") != "vanilla":
        raise config.unsupported("markov_head_type", f"a Markov head of the type {kind!r:.40}")
    return Markov(
        Linear("markov_head.markov_w1", decoder.vocab_size, rank),
        Linear("markov_head.markov_w2", lm_head.outputs, rank),
    )


def _is_causal(config: Fields, layer: Layer) -> bool:
    assert isinstance(layer.mixer, Attention)
    usual = bool(layer.mixer.window) and not config.flag("sliding_window_non_causal")
    return config.flag("is_causal", config.flag("causal", usual))


def _interleaved(layer: Layer) -> Layer:
    """RoPE turns neighbouring dimensions together, so reading sorts them into two halves."""
    a = layer.mixer
    assert isinstance(a, Attention) and a.k_proj and a.q_norm and a.k_norm
    q, k = (replace(linear, interleaved=a.head_dim) for linear in (a.q_proj, a.k_proj))
    q_norm, k_norm = (replace(norm, interleaved=True) for norm in (a.q_norm, a.k_norm))
    return replace(layer, mixer=replace(a, q_proj=q, k_proj=k, q_norm=q_norm, k_norm=k_norm))
