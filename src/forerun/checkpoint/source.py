"""A checkpoint in a folder or on the hub, and which of its files are read."""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, Self

from forerun.checkpoint.hub import Repository, is_hub_id
from forerun.checkpoint.weights import Weights
from forerun.errors import ForerunError
from forerun.text.files import read_json_object, replacement_advice

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_GGUF_REMEDY = (
    "Use the safetensors model that it was made from, with --dtype q8 or q4 to shrink it."
)


class Checkpoint:
    """Opening reads the small files only, so a model can be refused before its weights download."""

    def __init__(self, name: str, folder: Path, repository: Repository | None = None) -> None:
        self.name = name
        self.folder = folder
        self._repository = repository
        if not self.has("config.json"):
            raise self._lacks("config.json")
        for filename in filter(self.has, _SMALL_FILES):
            self.fetch(filename)
        if repository:
            repository.remember()
        self.config = read_json_object(folder / "config.json")
        self.generation_config: dict[str, Any] = {}
        if self.has("generation_config.json"):
            self.generation_config = read_json_object(folder / "generation_config.json")
        self.eos_ids = self._eos_ids()

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> Self:
        """A folder wins over a hub id of the same spelling. A path object is never a hub id."""
        text = os.fspath(name) if isinstance(name, str | os.PathLike) else None
        if not isinstance(text, str) or not text.strip():
            raise ForerunError(f"{name!r:.60} names no model. Give a hub id or a folder.")
        path = os.path.expanduser(text)
        if os.path.isdir(path):
            return cls(text, Path(path).absolute())
        if text.lower().endswith(".gguf") and (os.path.exists(path) or not is_hub_id(text)):
            raise ForerunError(f"{text} is a GGUF file, which is not supported. {_GGUF_REMEDY}")
        if os.path.exists(path):
            raise ForerunError(f"{text} is a file. Give the folder that holds its config.json.")
        if not isinstance(name, str) or not is_hub_id(text):
            raise ForerunError(
                f"{text!r} is neither a folder nor a hub id. Check the path, or write the id as "
                "owner/name."
            )
        repository = Repository(text)
        return cls(text, repository.folder, repository)

    def has(self, filename: str) -> bool:
        if self._repository:
            return filename in self._repository.files
        # A dangling link counts, so that it is reported instead of passed over.
        return os.path.lexists(self.folder / filename)

    def fetch(self, filename: str) -> Path:
        """The file's path, after downloading it if need be."""
        if not self.has(filename):
            raise ForerunError(f"{self.name} has no {filename}. Download the whole model again.")
        if self._repository:
            return self._repository.fetch(filename)
        path = self.folder / filename
        if not os.path.isfile(path):
            raise ForerunError(f"{path} is a broken link or not a file. Put the file in its place.")
        return path

    def weights(self) -> Weights:
        """model.safetensors, or else the shards that the index names. No other file is read."""
        if not self.has(_WEIGHTS) and not self.has(_INDEX):
            raise self._lacks(_WEIGHTS)
        filenames = [_WEIGHTS] if self.has(_WEIGHTS) else self._shards()
        return Weights([self.fetch(filename) for filename in filenames])

    def _shards(self) -> list[str]:
        path = self.fetch(_INDEX)
        placement = read_json_object(path).get("weight_map")
        if not isinstance(placement, dict) or not placement:
            raise ForerunError(f"{path} has no weight_map. {replacement_advice(path)}")
        shards = sorted(set(map(str, placement.values())))
        for shard in shards:
            relative = PurePosixPath(shard)
            outside = relative.is_absolute() or ".." in relative.parts or "\\" in shard
            if outside or relative.suffix != ".safetensors" or not shard.isprintable():
                raise ForerunError(
                    f"{path} names {shard!r:.100}, which is not a safetensors file in the model's "
                    f"folder. {replacement_advice(path)}"
                )
            if not self.has(shard):
                raise ForerunError(
                    f"{self.name} lacks {shard}, which {_INDEX} names. Download that file again."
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

    def _lacks(self, filename: str) -> ForerunError:
        try:
            files = self._repository.files if self._repository else os.listdir(self.folder)
        except OSError as error:
            return ForerunError(
                f"Cannot read {self.name}: {error.strerror}. Check its permissions."
            )
        return ForerunError(f"{self.name} has no {filename}{_diagnosis(filename, files)}")


def _diagnosis(missing: str, files: Collection[str]) -> str:
    """What the files are instead, and the remedy. It finishes the sentence "X has no Y"."""

    def first(*suffixes: str) -> str | None:
        return min((name for name in files if name.lower().endswith(suffixes)), default=None)

    if "adapter_config.json" in files or "adapter_model.safetensors" in files:
        return (
            ", only a PEFT adapter. Merge it into its base model with merge_and_unload, or pass "
            "the loaded model to forerun.load."
        )
    if found := first(".gguf"):
        return f", only GGUF weights ({found!r}), which are not supported. {_GGUF_REMEDY}"
    if missing == "config.json":
        return ". Give the folder or hub id of a model in the transformers format."
    if "medusa_lm_head.safetensors" in files:
        return ", only Medusa heads. Pass them as --draft, beside the model they were trained for."
    if found := first(".incomplete", ".part", ".crdownload"):
        return f", only an unfinished download ({found!r}). Download it again."
    if found := first(".safetensors"):
        return f" or {_INDEX} to say what {found!r} is. Download the whole model again."
    if found := first(".bin", ".pt", ".pth", ".ckpt"):
        return (
            f", only pickle weights ({found!r}), which can run code and are never loaded. If you "
            "trust them, convert them to safetensors with transformers' save_pretrained."
        )
    if found := first(".npz"):
        return f", only MLX weights ({found!r}). Use the safetensors model they were made from."
    return ". Download the model's safetensors weights."
