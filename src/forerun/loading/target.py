"""The target, as the loaders of drafters see it."""

from dataclasses import dataclass
from typing import Any

from forerun.backends.interface import Model
from forerun.checkpoint.interface import Checkpoint
from forerun.models.fields import Fields
from forerun.models.multimodal import writer_config
from forerun.tokenizer.codec import Codec


@dataclass(frozen=True)
class Target:
    model: Model
    codec: Codec
    config: dict[str, Any]
    checkpoint: Checkpoint | None  # None for a model that the caller holds

    @property
    def text_config(self) -> Fields:
        return writer_config(self.config, self.model.info.name)
