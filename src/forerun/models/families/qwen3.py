"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from forerun.models import blocks
from forerun.models.families import qwen2
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.rope import read_rope
from forerun.models.spec import Layer, ModelSpec

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
GGUF = Dialect("qwen3")


def describe(config: Fields) -> ModelSpec:
    head_dim, bias = blocks.head_dim(config), config.flag("attention_bias")
    rope = read_rope(config, head_dim)

    def layer(i: int, window: int) -> Layer:
        attention = replace(
            blocks.attention(config, i, rope, window, qkv_bias=bias, out_bias=bias),
            q_norm=blocks.norm(config, f"model.layers.{i}.self_attn.q_norm", head_dim),
            k_norm=blocks.norm(config, f"model.layers.{i}.self_attn.k_norm", head_dim),
        )
        return Layer(attention, blocks.mlp(config, i))

    return blocks.decoder(config, [layer(*each) for each in enumerate(qwen2.windows(config))])
