"""Llama 2 and 3, SmolLM2, and the many others that have their shape."""

from forerun.models import blocks
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.rope import read_rope
from forerun.models.spec import Layer, ModelSpec

DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
GGUF = Dialect("llama", interleaved=True)


def describe(config: Fields, windows: list[int] | None = None, theta: float = 1e4) -> ModelSpec:
    """A family that builds on this one gives each layer's window, and its default for RoPE."""
    rope = read_rope(config, blocks.head_dim(config), theta=theta)
    bias = config.flag("attention_bias")
    layers = [
        Layer(
            blocks.attention(config, i, rope, window, qkv_bias=bias, out_bias=bias),
            blocks.mlp(config, i, bias=config.flag("mlp_bias")),
        )
        for i, window in enumerate(windows or blocks.windows(config))
    ]
    return blocks.decoder(config, layers)
