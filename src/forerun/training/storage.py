"""Files that survive a kill and say which format they are in."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from forerun import atomic
from forerun.errors import ForerunError

FORMAT_VERSION = 1


class DamagedError(ForerunError):
    """A stored file cannot be read, and not because a later release wrote it."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged; delete it and run the command again")


def dump_record(record: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n"


def load_record(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(text)
        version = record.pop("format_version")
        newer = version > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(path) from None
    if newer:
        raise ForerunError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Forerun"
        )
    return record


def save_tensors(
    save_file: Callable[..., None], tensors: Mapping[str, Any], path: Path, record: Any
) -> None:
    """Replace `path` in one step, through safetensors' `save_file` for that kind of tensor."""
    try:
        with atomic.replacing(path) as partial:
            save_file(tensors, partial, {"forerun": dump_record(record)})
    except SafetensorError as error:
        raise ForerunError(f"cannot write {path} ({error}); is the disk full?") from None


@contextmanager
def open_tensors(path: Path, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield an open safetensors file and its record."""
    try:
        with safe_open(path, framework) as file:
            yield file, load_record((file.metadata() or {}).get("forerun", ""), path)
    except SafetensorError:
        raise DamagedError(path) from None
