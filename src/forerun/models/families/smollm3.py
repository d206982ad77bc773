"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from forerun.models import blocks
from forerun.models.families import llama
from forerun.models.fields import Fields
from forerun.models.gguf.dialect import Dialect
from forerun.models.spec import NO_ROPE, ModelSpec

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def describe(config: Fields) -> ModelSpec:
    rotates = _rotates(config)
    window = config.count("sliding_window", 0, low=0) if config.flag("use_sliding_window") else 0
    spec = llama.describe(config, blocks.windows(config, window, lambda i: not rotates[i]), 2e6)
    turns = iter(rotates)
    return spec.with_attention(lambda each: each if next(turns) else replace(each, rope=NO_ROPE))


def _rotates(config: Fields) -> list[bool]:
    """Despite its name, `no_rope_layers` has 1 for a layer with RoPE, and 0 for one without."""
    count, flags = blocks.num_layers(config), config.values.get("no_rope_layers")
    if flags is None:
        return [(i + 1) % config.count("no_rope_layer_interval") != 0 for i in range(count)]
    if not isinstance(flags, list) or len(flags) < count or any(f not in (0, 1) for f in flags):
        raise config.invalid("no_rope_layers", f"a list with 0 or 1 for each of {count} layers")
    return [bool(flag) for flag in flags]


def _from_gguf(header: Fields, config: dict[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": header.values.get("attention.rope_pattern")}


GGUF = Dialect("smollm3", _from_gguf, interleaved=True)
