"""A checkpoint in the transformers format, in a folder or on the hub, and which files are read."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.checkpoint import filenames
from forerun.checkpoint.filenames import CONFIG, INDEX, WEIGHTS
from forerun.checkpoint.hub import Snapshot
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.safetensors import join_mxfp4, read_safetensors
from forerun.checkpoint.weights import BLOCKS, FLOATS, Weights
from forerun.checkpoint.zeros import refuse_zeros
from forerun.errors import ForerunError
from forerun.textfile import read_json_object, reading
from forerun.tokenizer.codec import Codec


class FolderCheckpoint(Checkpoint):
    """Opening reads the small files only, so a model can be refused before its weights download."""

    def __init__(self, name: str, folder: Path, snapshot: Snapshot | None = None) -> None:
        self.name = name
        self.folder = folder
        self._snapshot = snapshot
        if not self.has(CONFIG):
            raise self._lacks(CONFIG)
        small = list(filter(self.has, filenames.SMALL_FILES))
        if snapshot and snapshot.online:
            small += filter(self.has, filenames.RARE_FILES)
            snapshot.keep(small)
        for filename in small:
            self.fetch(filename)
        self.config = read_json_object(folder / CONFIG)
        self.generation_config: dict[str, Any] = {}
        if self.has("generation_config.json"):
            self.generation_config = read_json_object(folder / "generation_config.json")
        self.eos_ids  # noqa: B018  (so that a bad one is refused now)

    def codec(self) -> Codec:
        return Codec.from_folder(self.folder, self.name)

    def bytes_per_weight(self) -> float:
        spec, usual = self.spec, FLOATS[self.spec.dtype or "bf16"]
        packed = [
            (linear.num_parameters, BLOCKS[linear.dtype]) for linear in spec.linears if linear.dtype
        ]
        saved = sum(count * (usual - size / values) for count, (values, size) in packed)
        return usual - saved / spec.num_parameters

    def contents(self) -> tuple[bytes, list[Path]]:
        return (self.folder / CONFIG).read_bytes(), sorted(self.folder.glob("*.safetensors"))

    def has(self, filename: str) -> bool:
        if self._snapshot:
            return filename in self._snapshot.files
        # A dangling link counts, so that it is reported instead of passed over.
        return os.path.lexists(self.folder / filename)

    def fetch(self, filename: str) -> Path:
        if not self.has(filename):
            raise self._lacks(filename)
        if self._snapshot:
            return self._snapshot.fetch(filename)
        path = self.folder / filename
        if not os.path.isfile(path):
            raise ForerunError(f"{path} is a broken link or not a file. Put the file in its place.")
        return path

    def weights(self) -> Weights:
        stored = read_safetensors([self.fetch(filename) for filename in self._weight_files()])
        refuse_zeros(stored.values())
        return join_mxfp4(stored)

    def _weight_files(self) -> list[str]:
        """Those that transformers would read."""
        named = filenames.weights_file(self.config, self.has(WEIGHTS), self.name)
        if not self.has(named):
            raise self._lacks(WEIGHTS if named == INDEX else named)
        if named.endswith(".json"):
            return self._shards(named)
        shards = [named]
        if not self._snapshot and self.config.get("transformers_weights") is None:
            with suppress(ForerunError):  # an index without its shards leaves no choice
                shards = self._shards(INDEX)
        if shards != [named]:  # as saving twice into one folder leaves it
            raise ForerunError(
                f"{self.name} has two sets of weights: {WEIGHTS}, and the shards of {INDEX}. Move "
                "whichever of those two files is out of date out of the folder."
            )
        return shards

    def _shards(self, index: str) -> list[str]:
        shards = filenames.read_index(self.fetch(index))
        for shard in shards:
            if not self.has(shard):
                raise ForerunError(
                    f"{self.name} lacks {shard}, which {index} names. Download that file again."
                )
        return shards

    @cached_property
    def eos_ids(self) -> frozenset[int]:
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
        with reading(self.folder):
            files = self._snapshot.files if self._snapshot else os.listdir(self.folder)
        diagnosis = filenames.diagnose(filename, files, on_hub=bool(self._snapshot))
        return ForerunError(f"{self.name} has no {filename}{diagnosis}")
