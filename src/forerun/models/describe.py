"""From any config.json to a `ModelSpec`, or to the reason why there is none."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models import families
from forerun.models.drafter_kinds import refuse_drafter
from forerun.models.fields import Fields
from forerun.models.multimodal import text_config
from forerun.models.spec import ModelSpec

FAMILIES = tuple(module.name for module in iter_modules(families.__path__))


def import_family(model_type: str) -> ModuleType:
    return import_module(f"{families.__name__}.{model_type}")


def describe(config: Mapping[str, Any], name: str, place: str = "config.json") -> ModelSpec:
    """Raises `UnsupportedError` for what only torch might run, and `ForerunError` for the rest."""
    refuse_drafter(config, name)
    whole = Fields(config, name, place)
    if not isinstance(config.get("model_type"), str):
        raise whole.invalid("model_type", "the name of an architecture, such as llama")
    text = whole if config["model_type"] in FAMILIES else text_config(whole)
    if text is None or text.values.get("model_type") not in FAMILIES:
        raise whole.unsupported("model_type", f"the architecture {config['model_type']!r:.40}")
    family = import_family(text.values["model_type"])
    for fields in (whole, text):
        _refuse_variants(fields, family)
    spec: ModelSpec = family.describe(text.holding({**family.DEFAULTS, **text.values}))
    return spec


def _refuse_variants(fields: Fields, family: ModuleType) -> None:
    config = fields.values
    remedy = "Use the unquantised model, with --dtype q8 or q4 to shrink it"
    if config.get("quantization"):
        raise ForerunError(f"{fields.model_name} is quantised for MLX. {remedy}.")
    for key in ("quantization_config", "compression_config"):
        if scheme := config.get(key):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            if method in getattr(family, "QUANTIZATIONS", ()):
                continue
            how = f" with {method!r:.40}" if method else ""
            raise UnsupportedError(
                f"{fields.model_name} is quantised{how}, which the native back end cannot read. "
                f"{remedy}, or try --backend torch.",
                f"{key}: quantised{how}",
            )
    # These share the decoder's tensors, so with tied embeddings they would load and write nonsense.
    classes = str(config.get("architectures"))
    if (
        "Classification" in classes
        or "QuestionAnswering" in classes
        or not fields.flag("is_causal", True)
    ):
        raise ForerunError(
            f"{fields.model_name} is a classifier or an encoder, and cannot write text. Use a "
            "causal language model."
        )
    changes = fields.nested("per_layer_config")
    for layer in changes.values:
        if unknown := set(changes.nested(layer).values) - set(getattr(family, "PER_LAYER", ())):
            feature = f"layers that differ in {min(unknown)!r:.40}"
            raise fields.unsupported("per_layer_config", feature)
