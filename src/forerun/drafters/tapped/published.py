"""A published drafter's files: what their configs have in common, and whether they fit a target."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forerun.backends.interface import Model
from forerun.checkpoint.interface import Checkpoint
from forerun.errors import ForerunError
from forerun.models import blocks
from forerun.models.describe import import_family
from forerun.models.fields import Fields
from forerun.models.spec import Linear, ModelSpec, Norm, Part, Values, map_parts

GEMMA = ("gemma4_text", "gemma4_unified_text")
_MAX_TAPS = 64
# What training leaves in a checkpoint: maps of the draft's vocabulary, and parts of the target.
_SPARE = ("t2d", "d2t", "verifier_")


@dataclass(frozen=True)
class Source:
    """A drafter's files, and what they are to be loaded for."""

    checkpoint: Checkpoint
    target: Model
    target_config: Mapping[str, Any]
    dtype: str  # a value of --draft-dtype
    threads: int
    memory: int | None  # what is left of --memory

    @property
    def config(self) -> Fields:
        return Fields(self.checkpoint.config, self.checkpoint.name)

    def check_target(self, width: int, vocab_size: int, num_layers: int | None = None) -> None:
        """Refuse a target of another shape. One of the same, such as a fine-tune, may do well."""
        info = self.target.info
        for what, theirs, ours in (
            ("a width of {}", width, info.hidden_size),
            ("{} tokens", vocab_size, info.vocab_size),
            ("{} layers", num_layers or info.num_layers, info.num_layers),
        ):
            if theirs != ours:
                raise self.another_target(what.format(theirs), what.format(ours))

    def checked(self, config: Fields, spec: ModelSpec, taps: Sequence[int]) -> ModelSpec:
        """The same by the keys of EAGLE-3 and DFlash, which may also trim the output layer."""
        width, vocab_size = config.count("target_hidden_size", spec.hidden_size), spec.vocab_size
        self.check_target(width, vocab_size, config.count("num_target_layers", 0, low=0))
        if max(taps) > (num_layers := self.target.info.num_layers):
            raise self.another_target(f"at least {max(taps)} layers", str(num_layers))
        rows = config.count("draft_vocab_size", vocab_size, high=vocab_size)
        return replace(spec, lm_head=replace(spec.lm_head, outputs=rows), spare=_SPARE)

    def another_target(self, theirs: str, ours: str) -> ForerunError:
        verifier = self.config.nested("speculators_config").nested("verifier").values
        name = verifier.get("name_or_path") or self.config.values.get("target_model_name_or_path")
        made_for = f"{name!r:.100}" if name else "a model"
        return ForerunError(
            f"The drafter {self.checkpoint.name} was made for {made_for} with {theirs}, and "
            f"{self.target.info.name} has {ours}. Use a drafter that was trained for this model, "
            "or --draft auto."
        )


def not_computed(name: str, feature: str) -> ForerunError:
    return ForerunError(
        f"Forerun does not compute the drafter in {name}: {feature}. Use another one; "
        "docs/models.md lists those that it runs."
    )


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
    windows = iter(blocks.windows(config, config.count("sliding_window")))
    spec = decoder(config.updated(layer_types=None, sliding_window=None), model_types)
    return spec.with_attention(lambda attention: replace(attention, window=next(windows)))


def gemma_decoder(config: Fields, prefix: str = "") -> ModelSpec:
    """The same for Gemma 4's layers."""
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers", "enable_moe_block"):
        config.refuse(key, "more than Gemma's plain layers")
    return decoder(config.updated(hidden_size_per_layer_input=0), GEMMA, prefix)


def renamed(holder: Part, old: str, new: str) -> Part:
    """With `new` in place of `old` at the start of its tensors' names."""

    def rename(part: object) -> object:
        if isinstance(part, Linear | Norm | Values) and part.name and part.name.startswith(old):
            return replace(part, name=new + part.name.removeprefix(old))
        return part

    return map_parts(holder, rename)


def usual_taps(target_layers: int) -> tuple[int, ...]:
    """EAGLE-3's, which speculators also takes where a config names none."""
    return 2, target_layers // 2, max(0, target_layers - 3)


def read_taps(config: Fields, key: str, *, outputs: bool) -> tuple[int, ...] | None:
    """Some layouts name the layers whose `outputs` they read, and others whose inputs."""
    layers = config.values.get(key)
    if layers is None:
        return None
    if not isinstance(layers, list) or not 0 < len(layers) <= _MAX_TAPS:
        raise config.invalid(key, f"a list of 1 to {_MAX_TAPS} layers")
    return tuple(layer + outputs for layer in config.counts(key, len(layers), low=-outputs))
