"""The target's replies on disk, one file each, and their split into training and held-out."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
        storage.save_tensors(save_file, vars(example), self._path(key), {})

    def read(self, key: str) -> Example:
        with storage.open_tensors(self._path(key), "np") as (file, _):
            names = Example.__dataclass_fields__
            return Example(**{name: file.get_tensor(name) for name in names})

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
