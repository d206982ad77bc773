"""Granite: Llama with four multipliers."""

from dataclasses import replace

from forerun.models.families import llama
from forerun.models.fields import Fields
from forerun.models.spec import ModelSpec

DEFAULTS = llama.DEFAULTS | {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def describe(config: Fields) -> ModelSpec:
    spec = llama.describe(config)
    layers = tuple(
        replace(
            layer,
            attention=replace(layer.attention, scale=config.number("attention_multiplier")),
            residual_multiplier=config.number("residual_multiplier"),
        )
        for layer in spec.layers
    )
    return replace(
        spec,
        layers=layers,
        embedding_multiplier=config.number("embedding_multiplier"),
        logit_multiplier=1 / config.number("logits_scaling"),
    )
