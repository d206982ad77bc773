"""Phi-3, Phi-3.5 and Phi-4: projections stored fused, LongRoPE, and partial RoPE."""

from dataclasses import replace
from typing import Any

from forerun.models import blocks
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.rope import read_rope, rope_type
from forerun.models.spec import Layer, ModelSpec

DEFAULTS = {
    "vocab_size": 32_064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def describe(config: Fields) -> ModelSpec:
    config.refuse("layer_types", "windows in only some of Phi-3's layers")
    for key in ("rope_scaling", "rope_parameters"):  # early checkpoints have other names for it
        if rope_type(rope := config.nested(key)) in ("su", "yarn"):
            config = config.updated(**{key: {**rope.values, "rope_type": "longrope"}})
    positions = read_rope(config, blocks.head_dim(config), partial=True)
    window = config.count("sliding_window", 0, low=0)

    def layer(i: int) -> Layer:
        attention, mlp = blocks.attention(config, i, positions, window), blocks.mlp(config, i)
        assert attention.k_proj
        assert attention.v_proj
        q, k, v = blocks.stored_as_one(
            f"model.layers.{i}.self_attn.qkv_proj",
            [attention.q_proj, attention.k_proj, attention.v_proj],
        )
        gate, up = blocks.stored_as_one(
            f"model.layers.{i}.mlp.gate_up_proj", [mlp.gate_proj, mlp.up_proj]
        )
        return Layer(
            replace(attention, q_proj=q, k_proj=k, v_proj=v),
            replace(mlp, gate_proj=gate, up_proj=up),
        )

    return blocks.decoder(config, map(layer, range(blocks.num_layers(config))))


def _from_gguf(header: Fields, config: dict[str, Any]) -> dict[str, Any]:
    return {"sliding_window": header.count("attention.sliding_window", 0, low=0)}


GGUF = Dialect("phi3", _from_gguf, strips_after_special=True)
