"""EAGLE-3 (Li et al. 2025), as its authors, SpecForge, DeepSpec and speculators store it."""

from collections.abc import Collection
from dataclasses import replace

from forerun.models import blocks
from forerun.models.drafts import parts
from forerun.models.drafts.spec import Fusion, StepSpec
from forerun.models.fields import Fields
from forerun.models.spec import Attention, Linear, Norm

_TAPS = "eagle_aux_hidden_state_layer_ids"


def describe(config: Fields, target_layers: int) -> StepSpec:
    own = parts.layer_config(config)
    if not parts.is_nested(config) and blocks.num_layers(own) > 1:
        raise own.unsupported("num_hidden_layers", "several layers that each read the embedding")
    for key in ("parallel_drafting", "ptd_token_id"):
        config.refuse(key, "P-EAGLE's parallel drafting")
    if not config.nested("eagle_config").flag("use_aux_hidden_state", True):
        raise config.unsupported("use_aux_hidden_state", "an EAGLE-3 that reads no inner layers")
    decoder = parts.plain_decoder(own, ("llama", "qwen3"))
    made_for, size = parts.target_shape(config, decoder), decoder.hidden_size
    taps = (
        parts.read_taps(config, "target_layer_ids", outputs=True)  # DeepSpec
        or parts.read_taps(config, _TAPS, outputs=False)  # speculators
        or parts.read_taps(config.nested("eagle_config"), _TAPS, outputs=True)  # SpecForge
        or parts.usual_taps(target_layers)
    )
    width = len(taps) * made_for.hidden_size

    def norm(name: str, size: int) -> Norm:
        return replace(decoder.norm, name=name, size=size)

    tap_norms = (norm(f"fc_norm.{i}", made_for.hidden_size) for i in range(len(taps)))
    first, *others = decoder.layers
    attention, state_norm = first.mixer, norm("layers.0.hidden_norm", size)
    assert isinstance(attention, Attention) and attention.k_proj and attention.v_proj
    q, k, v = (
        replace(linear, inputs=2 * size)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    joining = replace(attention, pre_norm=state_norm, q_proj=q, k_proj=k, v_proj=v)
    lm_head, offsets = parts.output_layer(config, decoder)
    return StepSpec(
        kind="eagle3",
        made_for=made_for,
        taps=taps,
        fusion=Fusion(
            Linear("fc", size, width),
            norm("input_norm", width) if config.flag("norm_before_fc") else None,
            tuple(tap_norms) if config.flag("fc_norm") else (),
        ),
        embedding_norm=attention.pre_norm,
        state_norm=state_norm,
        starts_normed=config.flag("norm_before_residual"),
        layers=(replace(first, mixer=joining), *others),
        norm=decoder.norm,
        feeds_normed=config.flag("norm_output"),
        embed_tokens=decoder.embed_tokens,
        lm_head=lm_head,
        offsets=offsets,
        spare=(*parts.SPARE, "d2t"),
    )


def as_stored(spec: StepSpec, stored: Collection[str]) -> StepSpec:
    """The original and SpecForge call their one layer `midlayer`."""
    is_mid = any(name.startswith("midlayer.") for name in stored)
    return parts.renamed(spec, "layers.0.", "midlayer.") if is_mid else spec
