"""Rotary position embeddings: the angle by which each pair of a head's values turns per token."""

import math
from dataclasses import dataclass

from forerun.checkpoint.fields import Fields


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # (head_dim / 2,), in radians per position
    context: int
    scale: float = 1.0  # multiplies both cos and sin


def read_rope(config: Fields, head_dim: int, context: int) -> Rope:
    rope = _parameters(config)
    if rope.number("partial_rotary_factor", 1) != 1:
        raise config.unsupported("partial rotary embeddings")
    theta = rope.number("rope_theta", 10_000, above=1)
    base = tuple(math.pow(theta, -i / head_dim) for i in range(0, head_dim, 2))
    kind = rope.values.get("rope_type", rope.values.get("type"))
    if kind is None and "factor" in rope.values:
        raise rope.invalid("rope_type", "given beside a scaling factor")
    if kind in ("default", None):
        return Rope(base, context)
    if kind == "linear":
        return Rope(tuple(frequency / rope.number("factor") for frequency in base), context)
    if kind not in ("llama3", "yarn"):
        raise config.unsupported(f"the RoPE type {kind!r:.40}")
    key = "original_max_position_embeddings"
    trained = config.count(key, rope.count(key, context))
    if kind == "llama3":
        return Rope(_llama3(rope, base, trained), context)
    return _yarn(rope, base, theta, trained, context)


def _parameters(config: Fields) -> Fields:
    """transformers 5 nests everything in rope_parameters; 4 kept rope_theta at the top."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    nested = config.values.get(key) or {}
    if not isinstance(nested, dict):
        raise config.invalid(key, "an object")
    if any(isinstance(value, dict) for value in nested.values()):
        raise config.unsupported("RoPE parameters that differ between layers")
    shared = ("rope_theta", "partial_rotary_factor")
    return Fields(
        {k: config.values[k] for k in shared if k in config.values} | nested, config.model_name
    )


def _llama3(rope: Fields, base: tuple[float, ...], trained: int) -> tuple[float, ...]:
    """Slow the pairs that turn few times within the trained context, and keep the fast ones."""
    factor, low = rope.number("factor"), rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    return tuple(
        _blend(frequency, factor, (high - trained * frequency / math.tau) / (high - low))
        for frequency in base
    )


def _yarn(rope: Fields, base: tuple[float, ...], theta: float, trained: int, context: int) -> Rope:
    """Peng et al. 2023, with the ramp over pair indices that transformers uses."""
    factor = rope.number("factor", context / trained)

    def pair_that_turns(key: str, default: float) -> float:
        turns = rope.number(key) if rope.values.get(key) else default
        return len(base) * math.log(trained / (turns * math.tau)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    width = (last - first) or 0.001
    frequencies = tuple(_blend(f, factor, (i - first) / width) for i, f in enumerate(base))

    scale = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        scale = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    # Qwen's instructions turn YaRN on without raising max_position_embeddings.
    context = max(context, min(int(trained * factor), 2**31 - 1))
    return Rope(frequencies, context, rope.number("attention_factor", scale))


def _blend(frequency: float, factor: float, share: float) -> float:
    """From `frequency` at a share of 0 or less to `frequency / factor` at 1 or more."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share) + frequency / factor * share
