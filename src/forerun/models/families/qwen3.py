"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from forerun.models import blocks
from forerun.models.families import llama, qwen2
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.spec import ModelSpec

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
GGUF = Dialect("qwen3")


def describe(config: Fields) -> ModelSpec:
    plain = llama.describe(config.updated(mlp_bias=False), qwen2.windows(config))
    return plain.with_attention(blocks.with_head_norms)
