"""The layer for multi-token prediction (MTP) that Qwen3.5 has in its own checkpoint."""

from collections.abc import Collection
from dataclasses import replace

from forerun.models.describe import import_family
from forerun.models.drafts import parts
from forerun.models.drafts.spec import StepSpec, TargetShape
from forerun.models.fields import Fields
from forerun.models.gguf import conversion
from forerun.models.spec import Linear

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
_PREFIXES = ("mtp.", "model.mtp.")
_IN_GGUF = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}


def describe(config: Fields, stored: Collection[str]) -> tuple[StepSpec, str] | None:
    """The layer and how its tensors' names start, if a text model with these tensors has one."""
    if config.values.get("model_type") not in FAMILIES:
        return None
    family = import_family(config.values["model_type"])
    block = config.count("num_hidden_layers", family.DEFAULTS["num_hidden_layers"])
    if f"blk.{block}.{_IN_GGUF['fc']}.weight" in stored:

        def in_block(name: str) -> str:
            return f"model.layers.{block}.{name.removeprefix('layers.0.')}"

        dialect = replace(family.GGUF, tensors={**family.GGUF.tensors, **_IN_GGUF})
        spec = parts.with_names(_layer(config), in_block)
        return conversion.converted(spec, dialect, stored), f"blk.{block}."
    for prefix in _PREFIXES:
        if f"{prefix}fc.weight" in stored:
            return parts.renamed(_layer(config), "", prefix), prefix
    return None


def _layer(config: Fields) -> StepSpec:
    if config.count("mtp_num_hidden_layers", 1, low=0) > 1:
        raise config.unsupported("mtp_num_hidden_layers", "several MTP layers")
    config.refuse("mtp_use_dedicated_embeddings", "an MTP layer with its own embeddings")
    one = config.updated(num_hidden_layers=1, layer_types=["full_attention"])
    decoder = parts.decoder(one, FAMILIES)
    size = decoder.hidden_size
    return StepSpec(
        kind="mtp",
        made_for=TargetShape(size, decoder.vocab_size, config.values.get("num_hidden_layers")),
        embedding_norm=replace(decoder.norm, name="pre_fc_norm_embedding"),
        state_norm=replace(decoder.norm, name="pre_fc_norm_hidden"),
        input_proj=Linear("fc", size, 2 * size),
        layers=decoder.layers,
        norm=decoder.norm,
    )
