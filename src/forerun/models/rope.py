"""Rotary position embeddings: the angle by which each pair of a head's values turns per token."""

import math
from dataclasses import replace

from forerun.models.fields import Fields
from forerun.models.spec import ModelSpec, Rope

_TRAINED = "original_max_position_embeddings"
_LONGEST = 2**31 - 1


def read_rope(
    config: Fields, head_dim: int, *, theta: float = 10_000, partial: bool = False
) -> Rope:
    """`theta` is the family's default, and `partial` whether it may leave dimensions unturned."""
    key = _settings_key(config)
    if any(isinstance(value, dict) for value in config.nested(key).values.values()):
        raise config.unsupported(key, "RoPE parameters that differ between layers")
    (rope,) = rope_settings(config)
    share, theta = (
        rope.number("partial_rotary_factor", 1),
        rope.number("rope_theta", theta, above=1),
    )
    if rope_type(rope) == "proportional":
        return _proportional(rope, head_dim, theta, share)
    if share != 1 and not partial:
        raise config.unsupported("partial_rotary_factor", "partial rotary embeddings")
    turned = int(head_dim * share)
    if not 0 < turned <= head_dim or turned % 2:
        raise rope.invalid("partial_rotary_factor", f"an even part of {head_dim} dimensions")
    base = tuple(math.pow(theta, -i / turned) for i in range(0, turned, 2))
    if rope.values.get("divisors") is not None:  # how a GGUF file holds Llama 3's scaling
        base = _divided(base, rope.numbers("divisors", len(base)))

    kind, context = rope_type(rope), config.count("max_position_embeddings")
    if kind is None and "factor" in rope.values:
        raise rope.invalid("rope_type", "given beside a scaling factor")
    if kind in ("default", None):
        return Rope(base)
    if kind == "linear":
        return Rope(tuple(frequency / rope.number("factor") for frequency in base))
    trained = trained_context(config, rope, context)
    if kind == "llama3":
        return Rope(_llama3(rope, base, trained))
    if kind == "yarn":
        return _yarn(rope, base, theta, trained, context)
    if kind == "longrope":
        return _longrope(rope, base, trained, context)
    raise config.unsupported(key, f"the RoPE type {kind!r:.40}")


def rope_settings(config: Fields) -> list[Fields]:
    """The model's one set of RoPE parameters, or a set for each type of layer.

    transformers 5 nests everything in rope_parameters; 4 kept rope_theta at the top.
    """
    nested = config.nested(_settings_key(config)).values
    shared = {
        k: config.values[k] for k in ("rope_theta", "partial_rotary_factor") if k in config.values
    }
    by_type = [value for value in nested.values() if isinstance(value, dict)]
    return [config.holding({**shared, **values}) for values in by_type or [dict(nested)]]


def rope_type(rope: Fields) -> object:
    return rope.values.get("rope_type", rope.values.get("type"))


def trained_context(config: Fields, rope: Fields, context: int) -> int:
    """The context before RoPE was stretched."""
    return config.count(_TRAINED, rope.count(_TRAINED, context))


def context_limits(config: Fields, stated: int) -> tuple[int, int]:
    """The default context and the longest, on both back ends. `stated` is the config's own."""
    default = most = stated
    for rope in rope_settings(config):
        kind = rope_type(rope)
        if kind == "longrope":
            return trained_context(config, rope, stated), min(stated, _LONGEST)
        if kind == "yarn":  # Qwen's instructions turn YaRN on without raising the stated context
            scaled = trained_context(config, rope, stated) * rope.number("factor", 1)
            default = max(default, int(scaled))
        if kind == "linear":  # some configs state the context before scaling, and some after
            most = max(most, int(stated * rope.number("factor")))
    return min(default, _LONGEST), min(max(default, most), _LONGEST)


def for_context(spec: ModelSpec, context: int | None) -> ModelSpec:
    """LongRoPE's frequencies are chosen once, by the context that was asked for.

    Changing them as a text grows would spoil its cached keys.
    """
    if not any(each.rope.long_frequencies for each in spec.attentions):
        return spec
    if (context or 0) <= spec.context:
        return replace(spec, max_context=spec.context)
    return spec.with_attention(
        lambda each: replace(each, rope=replace(each.rope, frequencies=each.rope.long_frequencies))
    )


def _settings_key(config: Fields) -> str:
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def _proportional(rope: Fields, head_dim: int, theta: float, share: float) -> Rope:
    """The pairs and frequencies of a whole head, of which only the fastest are turned."""
    if share > 1:
        raise rope.invalid("partial_rotary_factor", "at most 1")
    turned, factor = int(share * head_dim // 2), rope.number("factor", 1)
    frequencies = [math.pow(theta, -2 * i / head_dim) / factor for i in range(turned)]
    return Rope((*frequencies, *[0.0] * (head_dim // 2 - turned)))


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
    return Rope(frequencies, rope.number("attention_factor", scale))


def _longrope(rope: Fields, base: tuple[float, ...], trained: int, context: int) -> Rope:
    """Ding et al. 2024. `for_context` chooses between the two sets of frequencies."""
    stretch = max(1, rope.number("factor", context / trained))
    scale = math.sqrt(1 + math.log(stretch) / math.log(max(2, trained)))
    short, long = (
        _divided(base, rope.numbers(f"{n}_factor", len(base))) for n in ("short", "long")
    )
    return Rope(short, rope.number("attention_factor", scale), long_frequencies=long)


def _divided(base: tuple[float, ...], divisors: list[float]) -> tuple[float, ...]:
    return tuple(f / divisor for f, divisor in zip(base, divisors, strict=True))


def _blend(frequency: float, factor: float, share: float) -> float:
    """From `frequency` at a share of 0 or less to `frequency / factor` at 1 or more."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share) + frequency / factor * share
