"""What the drafters' configs have in common."""

from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from forerun.models import blocks
from forerun.models.describe import import_family
from forerun.models.drafts.spec import TargetShape
from forerun.models.fields import Fields
from forerun.models.spec import Attention, Linear, ModelSpec, Norm, Values

_Part = TypeVar("_Part")
_MAX_TAPS = 64
# What training leaves in a checkpoint: a mask of the draft's vocabulary, and parts of the target.
SPARE = ("t2d", "verifier_")


def layer_config(config: Fields) -> Fields:
    """speculators nests the layers' own config, and the other layouts are flat."""
    return config.nested("transformer_layer_config") if is_nested(config) else config


def is_nested(config: Fields) -> bool:
    return "transformer_layer_config" in config.values


def decoder(config: Fields, model_types: Collection[str], prefix: str = "") -> ModelSpec:
    """The drafter's layers as its family describes them, with `prefix` in place of "model."."""
    model_type = str(config.values.get("model_type"))
    if model_type not in model_types:
        raise config.unsupported("model_type", f"layers of the type {model_type!r:.40}")
    family = import_family(model_type)
    spec: ModelSpec = family.describe(config.holding({**family.DEFAULTS, **config.values}))
    return renamed(spec, "model.", prefix)


def plain_decoder(config: Fields, model_types: Collection[str]) -> ModelSpec:
    """The same for Llama's or Qwen3's layers, of which any may slide if `layer_types` says so."""
    if "sliding_attention" not in str(config.values.get("layer_types")):
        return decoder(config, model_types)
    windows = blocks.windows(config, config.count("sliding_window"))
    spec = decoder(config.updated(layer_types=None, sliding_window=None), model_types)
    layers = []
    for layer, window in zip(spec.layers, windows, strict=True):
        assert isinstance(layer.mixer, Attention)
        layers.append(replace(layer, mixer=replace(layer.mixer, window=window)))
    return replace(spec, layers=tuple(layers))


def usual_taps(target_layers: int) -> tuple[int, ...]:
    """EAGLE-3's, which speculators also takes where a config names none."""
    return 2, target_layers // 2, max(0, target_layers - 3)


def renamed(part: _Part, old: str, new: str) -> _Part:
    """With `new` in place of `old` at the start of its tensors' names."""

    def rename(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    return cast(_Part, with_names(part, rename))


def with_names(part: Any, rename: Callable[[str], str]) -> Any:
    if type(part) is tuple:
        return tuple(with_names(each, rename) for each in part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    changes = {field.name: with_names(getattr(part, field.name), rename) for field in fields(part)}
    if isinstance(part, Linear | Norm | Values) and part.name:
        changes["name"] = rename(part.name)
    return replace(part, **changes)


def read_taps(config: Fields, key: str, *, outputs: bool) -> tuple[int, ...] | None:
    """Some layouts name the layers whose `outputs` they read, and others whose inputs."""
    layers = config.values.get(key)
    if layers is None:
        return None
    if not isinstance(layers, list) or not 0 < len(layers) <= _MAX_TAPS:
        raise config.invalid(key, f"a list of 1 to {_MAX_TAPS} layers")
    return tuple(layer + outputs for layer in config.counts(key, len(layers), low=-outputs))


def target_shape(config: Fields, own: ModelSpec) -> TargetShape:
    verifier = config.nested("speculators_config").nested("verifier").values
    name = verifier.get("name_or_path") or config.values.get("target_model_name_or_path")
    return TargetShape(
        config.count("target_hidden_size", own.hidden_size),
        own.vocab_size,
        config.count("num_target_layers", 0, low=0) or None,
        f"{name!r:.100}" if name else None,
    )


def output_layer(config: Fields, own: ModelSpec) -> tuple[Linear, str | None]:
    """The drafter's own, and the tensor that says which tokens it has, if not all."""
    size = config.count("draft_vocab_size", own.vocab_size, high=own.vocab_size)
    return replace(own.lm_head, outputs=size), "d2t" if size < own.vocab_size else None
