"""Gemma 4's assistant, whose layers attend to the target's own keys and values."""

from dataclasses import replace

from forerun.models.drafts import parts
from forerun.models.drafts.spec import Clusters, StepSpec, TargetShape
from forerun.models.fields import Fields
from forerun.models.spec import Attention, Linear, ModelSpec

FAMILIES = ("gemma4_text", "gemma4_unified_text")


def describe(config: Fields) -> StepSpec:
    """Its layers share nothing yet: see `attached`."""
    text = config.nested("text_config")
    for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        text.refuse(key, "more than Gemma's plain layers")
    plain = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    own = text.holding({"model_type": FAMILIES[0], **text.values, **plain})
    decoder = parts.decoder(own, FAMILIES, "model.")
    size, width = decoder.hidden_size, config.count("backbone_hidden_size")
    clusters = None
    if config.flag("use_ordered_embeddings"):
        count = config.count("num_centroids", 2048)
        if decoder.vocab_size % count:
            raise config.invalid("num_centroids", f"a divisor of {decoder.vocab_size} tokens")
        clusters = Clusters(
            Linear("masked_embedding.centroids", count, size, exact=True),
            "masked_embedding.token_ordering",
            config.count("centroid_intermediate_top_k", 32, high=min(count, 1024)),
        )
    return StepSpec(
        kind="assistant",
        made_for=TargetShape(width, decoder.vocab_size),
        embedding_multiplier=width**0.5,
        input_proj=Linear("pre_projection", size, 2 * width),
        layers=decoder.layers,
        norm=decoder.norm,
        output_proj=Linear("post_projection", width, size),
        lm_head=decoder.embed_tokens
        if config.flag("tie_word_embeddings", True)
        else decoder.lm_head,
        clusters=clusters,
        spare=("lm_head.", "model.embed_tokens.", "masked_embedding."),
    )


def attached(spec: StepSpec, target: ModelSpec) -> StepSpec | None:
    """Each layer reads the target's last cache of its own kind. None if those do not fit."""
    sources = {
        bool(layer.mixer.window): (index, layer.mixer)
        for index, layer in enumerate(target.layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.shares is None
    }
    layers = []
    for layer, own in zip(spec.layers, spec.attentions, strict=True):
        index, theirs = sources.get(bool(own.window), (0, None))
        if not theirs or own.head_dim != theirs.head_dim or own.num_heads % theirs.num_kv_heads:
            return None
        reading = replace(own, k_proj=None, v_proj=None, k_norm=None, v_norm=None, shares=index)
        layers.append(replace(layer, mixer=reading))
    return replace(spec, layers=tuple(layers))
