"""Mistral: Llama without biases, and with a sliding window."""

from forerun.models import blocks
from forerun.models.families import llama
from forerun.models.fields import Fields
from forerun.models.rope import read_rope
from forerun.models.spec import Layer, ModelSpec

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
GGUF = None  # the converter writes it as a Llama, and leaves out the window


def describe(config: Fields) -> ModelSpec:
    rope = read_rope(config, blocks.head_dim(config))
    windows = blocks.windows(config, config.count("sliding_window", 0, low=0))
    layers = [
        Layer(blocks.attention(config, i, rope, window), blocks.mlp(config, i))
        for i, window in enumerate(windows)
    ]
    return blocks.decoder(config, layers)
