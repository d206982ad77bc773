"""The output folder: who wrote it, the checkpoint of an unfinished run, and the result."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from forerun import atomic
from forerun.errors import ForerunError, log
from forerun.training import storage

MANIFEST = "forerun-training.json"
_LOCK = ".forerun.lock"
_CONFIG = "config.json"


@dataclass(frozen=True)
class Run:
    """What a run trains, and how far it has come."""

    recipe: dict[str, Any]  # everything that must be the same for a run to be resumed
    keys: list[str]  # the replies that it uses, held-out ones included
    minutes: float | None
    step: int = 0
    done: float = 0.0  # the place in the learning-rate schedule, from 0 to 1
    seconds: float = 0.0  # spent so far, the data step included

    @classmethod
    def from_record(cls, record: Any, path: Path) -> "Run":
        try:
            return cls(**{name: record[name] for name in cls.__dataclass_fields__})
        except (KeyError, TypeError):
            raise storage.DamagedError(path) from None


class OutputFolder:
    """Refuses, before any work, a folder that holds anything and was not written by training."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._scratch = path / "unfinished"
        self.checkpoint = self._scratch / "checkpoint.safetensors"
        if (path / MANIFEST).is_file():
            self._read_manifest()
        elif path.exists() and not (path.is_dir() and self._is_empty()):
            raise ForerunError(
                f"{path} exists and was not written by `forerun train`; give --out a new folder"
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ForerunError(
                    f"another run is writing {self.path}; wait for it, or give --out a new folder"
                ) from None
            try:
                if not (self.path / MANIFEST).exists():
                    self._write_manifest([], None)
                self._scratch.mkdir(exist_ok=True)
                for stale in self._scratch.iterdir():  # what a killed run was writing
                    if stale.is_file() and stale != self.checkpoint:
                        stale.unlink()
                yield
            finally:
                if not self.checkpoint.exists():
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    if self._is_empty(MANIFEST):  # nothing came of it, so the folder is not ours
                        (self.path / MANIFEST).unlink(missing_ok=True)

    def earlier_run(self, recipe: dict[str, Any], minutes: float | None) -> Run | None:
        """The run to resume, or to report on again. An unfinished one is never thrown away."""
        if self.checkpoint.exists():
            with storage.open_tensors(self.checkpoint, "np") as (_, record):
                run = Run.from_record(record, self.checkpoint)
            if changed := [name for name in recipe if recipe[name] != run.recipe.get(name)]:
                raise ForerunError(
                    f"{self.path} holds an unfinished run that differs in {', '.join(changed)}; "
                    f"repeat its command to resume it, or delete {self._scratch} to start again"
                )
            log.info("resuming after step %d", run.step)
            return replace(run, minutes=minutes)
        if (finished := self._read_manifest().get("run")) is not None:
            run = Run.from_record(finished, self.path / MANIFEST)
            if (run.recipe, run.minutes) == (recipe, minutes):
                log.info("%s already holds the result of this command", self.path)
                return run
            log.info("the drafter in %s will be replaced when this run ends", self.path)
        return None

    def publish(self, run: Run, write: Callable[[Path], None]) -> None:
        """Swap in what `write` saves. No folder opens without config.json, so that moves last."""
        staged = self._scratch / "result"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        with atomic.naming(staged):
            write(staged)
        new = sorted((path.name for path in staged.iterdir()), key=lambda name: name == _CONFIG)
        old = self._read_manifest()["files"]
        self._write_manifest(sorted({*old, *new}), None)
        (self.path / _CONFIG).unlink(missing_ok=True)
        for path in list(self.path.iterdir()):
            if path.name in old:
                path.unlink()
        for name in new:
            # safetensors makes its files private, and a server may run as another user.
            shutil.copymode(self.path / MANIFEST, staged / name)
            atomic.move(staged / name, self.path / name)
        self._write_manifest(new, run)
        self.checkpoint.unlink(missing_ok=True)

    def _is_empty(self, *apart_from: str) -> bool:
        return all(
            path.name in (_LOCK, *apart_from) or path.match(atomic.PARTIAL_FILES)
            for path in self.path.iterdir()
        )

    def _read_manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        record = storage.load_record(path.read_bytes(), path)
        if not isinstance(record.get("files"), list):
            raise storage.DamagedError(path)
        return record

    def _write_manifest(self, files: list[str], run: Run | None) -> None:
        with atomic.replacing(self.path / MANIFEST) as partial:
            record = {"files": files, "run": run and asdict(run)}
            partial.write_text(storage.dump_record(record), encoding="utf-8")
