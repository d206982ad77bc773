"""Mistral: Llama without biases, and with a sliding window."""

from forerun.models import blocks
from forerun.models.families import llama
from forerun.models.fields import Fields
from forerun.models.spec import ModelSpec

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
GGUF = None  # the converter writes it as a Llama, and leaves out the window


def describe(config: Fields) -> ModelSpec:
    windows = blocks.windows(config, config.count("sliding_window", 0, low=0))
    return llama.describe(config.updated(attention_bias=False, mlp_bias=False), windows)
