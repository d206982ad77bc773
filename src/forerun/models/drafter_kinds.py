"""Which kind of drafter a config.json belongs to, if any."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError

EAGLE3, DFLASH, DSPARK, ASSISTANT = "EAGLE-3", "DFlash", "DSpark", "Gemma 4 assistant"
# Words in an architecture's name. The first that fits counts, so variants come before their kinds.
_ARCHITECTURES = {
    "DFlash2": "DFlash2",
    "PEagle": "P-EAGLE",
    "XPress": "XPress",
    "DSpark": DSPARK,
    "DFlash": DFLASH,
    "Eagle3": EAGLE3,
}


def drafter_kind(config: Mapping[str, Any]) -> str | None:
    """Its name for people, whether or not Forerun computes it. None for an ordinary model."""
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return ASSISTANT
    if declared := config.get("speculators_model_type"):
        kinds = {word.lower(): kind for word, kind in _ARCHITECTURES.items()}
        return kinds.get(str(declared), f"speculators' {declared!r:.40}")
    architecture = str(config.get("architectures"))
    if "ForConditionalGeneration" in architecture:  # some vision models are called Eagle too
        return None
    for word, kind in _ARCHITECTURES.items():
        if word in architecture:
            return kind
    if "dflash_config" in config:
        return DFLASH
    return EAGLE3 if "draft_vocab_size" in config else None  # the first ones say only Llama


def refuse_drafter(config: Mapping[str, Any], name: str) -> None:
    """For files that were given as a model."""
    if kind := drafter_kind(config):
        raise ForerunError(
            f"{name} is a drafter ({kind}), and cannot write text alone. Pass it as --draft, "
            "beside the model that it was trained for."
        )
