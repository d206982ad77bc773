"""The text model inside a multimodal checkpoint: its config, and where its tensors are stored."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forerun.models.fields import Fields


class Prefixes(NamedTuple):
    """What stands in a checkpoint's tensor names where a text-only one has these."""

    body: str = "model."
    head: str = "lm_head."

    def stored_name(self, name: str) -> str:
        part, _, rest = name.partition(".")
        prefix = {"model": self.body, "lm_head": self.head}.get(part)
        return prefix + rest if prefix else name


# Which of these a checkpoint has depends on the model and on the transformers that saved it.
_NESTED = (
    Prefixes("model.language_model."),
    Prefixes("language_model.model.", "language_model.lm_head."),
    Prefixes("language_model.", "language_model.lm_head."),
    Prefixes("model.text_model."),
)


def text_config(config: Fields) -> Fields | None:
    """The nested config, if the checkpoint's replies to text come from that model alone."""
    outer, nested = config.values, config.values.get("text_config")
    classes = str(outer.get("architectures") or "ForConditionalGeneration")
    writes_text = "ForConditionalGeneration" in classes or "ForCausalLM" in classes
    if not isinstance(nested, dict) or not writes_text or outer.get("is_encoder_decoder"):
        return None
    # The output layer belongs to the outer model. If it is tied but stored, it is still read.
    shared = {
        key: outer[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if key in outer
    }
    return config.holding({"tie_word_embeddings": True, **nested, **shared})


def writer_config(values: Mapping[str, Any], name: str) -> Fields:
    """The config of the model that writes text, whether it is nested or not."""
    whole = Fields(values, name)
    return text_config(whole) or whole


def find_prefixes(stored: Collection[str]) -> Prefixes:
    return next((p for p in _NESTED if f"{p.body}embed_tokens.weight" in stored), Prefixes())
