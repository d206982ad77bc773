"""The target's replies on disk, one file each, and their split into training and held-out."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from forerun import atomic
from forerun.arrays import Floats
from forerun.digest import digest
from forerun.errors import log
from forerun.training import storage

MIN_HELD_OUT = 4
_ABANDONED_S = 3600  # a newer partial file may be one that another run is writing


@dataclass(frozen=True)
class Example:
    """A prompt and the target's greedy reply. Row i is about the choice of `reply[i]`."""

    prompt: NDArray[np.int32]
    reply: NDArray[np.int32]
    top_ids: NDArray[np.int32]  # (reply, k), likeliest first
    top_probs: Floats  # (reply, k); what a row lacks of 1 is the mass of all other tokens
    hidden: NDArray[np.float16]  # (reply - 1, hidden_size); nothing follows the last state
    # Of an invented one: the "seconds" of the run that it took, and how many tokens at its start
    # are "shared" with all others.
    notes: dict[str, Any] = field(default_factory=dict)


_TENSORS = ("prompt", "reply", "top_ids", "top_probs", "hidden")


def prompt_key(prompt_ids: Sequence[int]) -> str:
    return digest(list(prompt_ids))


class Replies:
    """The replies of one target, by the key of their prompt. Runs may share the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def add(self, key: str, example: Example) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: getattr(example, name) for name in _TENSORS}
        storage.save_tensors(save_file, tensors, self._path(key), example.notes)

    def stored(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def read(self, key: str) -> Example:
        with storage.open_tensors(self._path(key), "np") as (file, notes):
            return Example(**{name: file.get_tensor(name) for name in _TENSORS}, notes=notes)

    def notes(self, key: str) -> dict[str, Any]:
        with storage.open_tensors(self._path(key), "np") as (_, notes):
            return notes

    def lengths(self, key: str) -> tuple[int, int]:
        """The number of tokens in the prompt and in the reply."""
        with storage.open_tensors(self._path(key), "np") as (file, _):
            return file.get_slice("prompt").get_shape()[0], file.get_slice("reply").get_shape()[0]

    def discard_damaged(self, keys: Iterable[str]) -> None:
        """Delete what cannot be read, so that it is made again before training needs it."""
        for key in filter(self.__contains__, keys):
            try:
                self.read(key)
            except storage.DamagedError:
                log.warning("%s is damaged, and will be made again", self._path(key))
                self._path(key).unlink(missing_ok=True)
        for path in self.folder.glob(atomic.PARTIAL_FILES):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"


def split(keys: Iterable[str], holdout: float) -> tuple[list[str], list[str]]:
    """(training, held out). The key decides, so a prompt keeps its side when others are added."""
    ordered = sorted(keys)
    below = sum(int(key[:8], 16) < holdout * 16**8 for key in ordered)
    count = min(max(below, MIN_HELD_OUT), len(ordered) - MIN_HELD_OUT)
    return ordered[count:], ordered[:count]
