"""A checkpoint in a folder or on the hub, and which of its files are read."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from forerun.checkpoint import layout
from forerun.checkpoint.hub import Repository, is_hub_id
from forerun.checkpoint.layout import CONFIG, GGUF_REMEDY, INDEX, WEIGHTS
from forerun.checkpoint.weights import Weights
from forerun.errors import ForerunError
from forerun.text.files import read_json_object

_log = logging.getLogger("forerun")


class Checkpoint:
    """Opening reads the small files only, so a model can be refused before its weights download."""

    def __init__(self, name: str, folder: Path, repository: Repository | None = None) -> None:
        self.name = name
        self.folder = folder
        self._repository = repository
        self._warned = False
        if not self.has(CONFIG):
            raise self._lacks(CONFIG)
        older = layout.OLDER_FILES if repository and repository.online else ()
        for filename in filter(self.has, layout.SMALL_FILES + older):
            self.fetch(filename)
        if repository:
            repository.remember()
        self.config = read_json_object(folder / CONFIG)
        self.generation_config: dict[str, Any] = {}
        if self.has("generation_config.json"):
            self.generation_config = read_json_object(folder / "generation_config.json")
        self.eos_ids = self._eos_ids()

    @classmethod
    def open(cls, name: str | os.PathLike[str], *, config_only: bool = False) -> Self:
        """A folder wins over a hub id of the same spelling. A path object is never a hub id.

        With `config_only`, a cached config.json will do when the hub cannot be reached.
        """
        text = os.fspath(name) if isinstance(name, str | os.PathLike) else None
        if not isinstance(text, str) or not text.strip():
            raise ForerunError(f"{name!r:.60} names no model. Give a hub id or a folder.")
        path = os.path.expanduser(text)
        if os.path.isdir(path):
            return cls(text, Path(path).absolute())
        if text.lower().endswith(".gguf") and (os.path.exists(path) or not is_hub_id(text)):
            raise ForerunError(f"{text} is a GGUF file, which is not supported. {GGUF_REMEDY}")
        if os.path.exists(path):
            raise ForerunError(f"{text} is a file. Give the folder that holds its config.json.")
        if not isinstance(name, str) or not is_hub_id(text):
            raise ForerunError(
                f"{text!r} is neither a folder nor a hub id. Check the path, or write the id as "
                "owner/name."
            )
        repository = Repository(text, config_only=config_only)
        return cls(text, repository.folder, repository)

    def has(self, filename: str) -> bool:
        if self._repository:
            return filename in self._repository.files
        # A dangling link counts, so that it is reported instead of passed over.
        return os.path.lexists(self.folder / filename)

    def fetch(self, filename: str) -> Path:
        """The file's path, after downloading it if need be."""
        if not self.has(filename):
            raise self._lacks(filename)
        if self._repository:
            return self._repository.fetch(filename)
        path = self.folder / filename
        if not os.path.isfile(path):
            raise ForerunError(f"{path} is a broken link or not a file. Put the file in its place.")
        return path

    def weights(self) -> Weights:
        """model.safetensors, or else the shards that the index names. Warns of unused files."""
        if not self.has(WEIGHTS) and not self.has(INDEX):
            raise self._lacks(WEIGHTS)
        filenames = [WEIGHTS] if self.has(WEIGHTS) else self._shards()
        if not self._warned:
            self._warned = True
            for unused in layout.unused_files(self.folder, self._files()):
                _log.warning("%s has %s", self.name, unused)
        return Weights([self.fetch(filename) for filename in filenames])

    def _shards(self) -> list[str]:
        shards = layout.read_index(self.fetch(INDEX))
        for shard in shards:
            if not self.has(shard):
                raise ForerunError(
                    f"{self.name} lacks {shard}, which {INDEX} names. Download that file again."
                )
        return shards

    def _eos_ids(self) -> frozenset[int]:
        """generation_config.json replaces config.json, as in transformers."""
        sources = (
            ("generation_config.json", self.generation_config),
            ("config.json", self.config),
            ("config.json", self.config.get("text_config")),
        )
        for filename, config in sources:
            value = config.get("eos_token_id") if isinstance(config, dict) else None
            if value is None:
                continue
            ids = value if isinstance(value, list) else [value]
            if not all(type(i) in (int, float) and i % 1 == 0 for i in ids):
                raise ForerunError(
                    f"eos_token_id is {value!r:.60} in the {filename} of {self.name}. Make it a "
                    "token id or a list of them."
                )
            return frozenset(int(i) for i in ids if i >= 0)  # -1 means none
        return frozenset()

    def _files(self) -> Collection[str]:
        if self._repository:
            return self._repository.files
        try:
            return os.listdir(self.folder)
        except OSError as error:
            raise ForerunError(
                f"Cannot read {self.name}: {error.strerror}. Check its permissions."
            ) from error

    def _lacks(self, filename: str) -> ForerunError:
        diagnosis = layout.diagnose(filename, self._files())
        return ForerunError(f"{self.name} has no {filename}{diagnosis}")
