"""What the rest of Forerun needs of a model's files, whatever their format."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from forerun.checkpoint.weights import Weights
from forerun.errors import ForerunError
from forerun.models.describe import describe
from forerun.models.spec import ModelSpec, Part
from forerun.tokenizer.codec import Codec


class Checkpoint(ABC):
    name: str  # as the user gave it
    folder: Path  # where its files lie
    is_gguf = False  # otherwise `folder` is in transformers' format, which torch can run and train
    config: dict[str, Any]  # under the keys of config.json
    generation_config: dict[str, Any]  # and of generation_config.json
    quantized = False  # whether some weights are stored in one of GGUF's quantised types
    usual_sampling: Mapping[str, float] = MappingProxyType({})  # if the files have lost theirs

    @cached_property
    def spec(self) -> ModelSpec:
        """Raises `UnsupportedError` for a model that only torch might run."""
        return describe(self.config, self.name)

    @property
    @abstractmethod
    def eos_ids(self) -> frozenset[int]:
        """The tokens that end a reply."""

    @abstractmethod
    def weights(self) -> Weights:
        """The tensors that `spec` names, after downloading them if need be."""

    @abstractmethod
    def codec(self) -> Codec:
        """The tokenizer and the chat template."""

    @abstractmethod
    def bytes_per_weight(self) -> float:
        """As stored, on average. It downloads nothing more."""

    @abstractmethod
    def contents(self) -> tuple[bytes, list[Path]]:
        """What makes it this model, wherever it lies: any separate config, and the weight files."""

    def has(self, filename: str) -> bool:
        """Whether the model has this file, downloaded or not. A GGUF model has no such files."""
        return False

    def fetch(self, filename: str) -> Path:
        """The path of a file that the model `has`, after downloading the file if need be."""
        raise ForerunError(f"{self.name} has no {filename}.")

    def as_stored(self, part: Part) -> Part:
        """A part of a model that `spec` leaves out, with its tensors as this format stores them."""
        return part


def fingerprint(checkpoint: Checkpoint) -> str:
    """Tell checkpoints apart wherever they lie, by their config and 256 samples of each file.

    Stored files hold it, so the recipe cannot change.
    """
    config, paths = checkpoint.contents()
    hasher = hashlib.sha256(config)
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(size * sample // 256)
                hasher.update(file.read(4096))
    return hasher.hexdigest()[:32]
