"""The layer for multi-token prediction (MTP) that Qwen3.5 has in its own checkpoint."""

from dataclasses import replace
from typing import NamedTuple

from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.weights import Weights
from forerun.drafters.tapped.published import Source, decoder, not_computed, renamed
from forerun.drafters.tapped.stepwise import EagleDrafter, Joining
from forerun.models.describe import import_family
from forerun.models.fields import Fields
from forerun.models.multimodal import writer_config
from forerun.models.spec import Linear

_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")


class MtpLayer(NamedTuple):
    config: Fields  # of the model that it belongs to
    weights: Weights  # only its own
    prefix: str  # how their names start

    def refuse_variants(self) -> None:
        if self.config.count("mtp_num_hidden_layers", 1, low=0) > 1:
            raise not_computed(self.config.model_name, "it has several MTP layers")
        if self.config.values.get("mtp_use_dedicated_embeddings"):
            raise not_computed(self.config.model_name, "its MTP layer has its own embeddings")


def find_mtp(checkpoint: Checkpoint) -> MtpLayer | None:
    """The MTP layer in these files, if they have one."""
    config = writer_config(checkpoint.config, checkpoint.name)
    if config.values.get("model_type") not in _FAMILIES:
        return None
    defaults, weights = import_family(config.values["model_type"]).DEFAULTS, checkpoint.weights()
    block = config.count("num_hidden_layers", defaults["num_hidden_layers"])
    for prefix, fc in (("mtp.", "fc"), ("model.mtp.", "fc"), (f"blk.{block}.", "nextn.eh_proj")):
        if f"{prefix}{fc}.weight" in weights:
            others = {name for name in weights if not name.startswith(prefix)}
            return MtpLayer(config, weights.without(others), prefix)
    return None


def is_only_mtp(checkpoint: Checkpoint) -> bool:
    """As llama.cpp's mtp-*.gguf files are."""
    return (
        checkpoint.is_gguf
        and bool(checkpoint.config.get("mtp_num_hidden_layers"))
        and not any(name.startswith("blk.0.") for name in checkpoint.weights())
    )


class Mtp(EagleDrafter):
    name = "mtp"

    def __init__(self, source: Source, found: MtpLayer) -> None:
        found.refuse_variants()
        config, weights, prefix = found
        one = config.updated(num_hidden_layers=1, layer_types=["full_attention"])
        spec = decoder(one, _FAMILIES)
        size = spec.hidden_size
        source.check_target(size, spec.vocab_size, config.values.get("num_hidden_layers"))
        parts = (
            spec.layers[0],
            spec.norm,
            replace(spec.norm, name="pre_fc_norm_embedding"),
            replace(spec.norm, name="pre_fc_norm_hidden"),
            Linear("fc", size, 2 * size),
        )
        if source.checkpoint.is_gguf:  # where all of these make one more of the model's layers
            parts, prefix = renamed(parts, "layers.0.", ""), prefix.replace("blk", "model.layers")
        parts = source.checkpoint.as_stored(renamed(parts, "", prefix))
        layer, norm, embedding_norm, state_norm, fc = parts
        super().__init__(source, replace(spec, layers=(layer,), norm=norm, spare=()), weights)
        self._record_programs(Joining(embedding_norm, state_norm, fc), feeds_normed=True)
        self._finish()
