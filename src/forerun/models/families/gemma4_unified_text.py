"""Gemma 4 12B, whose text model is Gemma 4 without experts or inputs for each layer."""

from forerun.models.families import gemma4_text
from forerun.models.fields import Fields
from forerun.models.spec import ModelSpec

DEFAULTS = gemma4_text.DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
PER_LAYER = gemma4_text.PER_LAYER
GGUF = None  # the converter writes it as Gemma 4


def describe(config: Fields) -> ModelSpec:
    return gemma4_text.describe(
        config.updated(hidden_size_per_layer_input=0, enable_moe_block=False)
    )
