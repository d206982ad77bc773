"""Qwen2 and Qwen2.5: biases on q, k and v, and optionally a window in the later layers."""

from forerun.models import blocks
from forerun.models.families import llama
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.rope import read_rope
from forerun.models.spec import Layer, ModelSpec

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
GGUF = Dialect("qwen2")


def describe(config: Fields) -> ModelSpec:
    rope = read_rope(config, blocks.head_dim(config))
    layers = [
        Layer(blocks.attention(config, i, rope, window, qkv_bias=True), blocks.mlp(config, i))
        for i, window in enumerate(windows(config))
    ]
    return blocks.decoder(config, layers)


def windows(config: Fields) -> list[int]:
    window = config.count("sliding_window", 0, low=0) if config.flag("use_sliding_window") else 0
    return blocks.windows(config, window, lambda i: i >= config.count("max_window_layers", low=0))
