"""Which kind of drafter a config.json belongs to, if any."""

from collections.abc import Mapping
from typing import Any

from forerun.models.drafts import assistant

# Words in an architecture's name. The first that fits counts, so variants come before their kinds.
_ARCHITECTURES = {
    "DFlash2": "DFlash2",
    "PEagle": "P-EAGLE",
    "XPress": "XPress",
    "DSpark": "DSpark",
    "DFlash": "DFlash",
    "Eagle3": "EAGLE-3",
}


def drafter_kind(config: Mapping[str, Any]) -> str | None:
    """Its name for people, whether or not Forerun computes it. None for an ordinary model."""
    if config.get("model_type") in assistant.MODEL_TYPES:
        return "Gemma 4 assistant"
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
        return "DFlash"
    return "EAGLE-3" if "draft_vocab_size" in config else None  # the first ones say only Llama
