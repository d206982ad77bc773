"""What is slow to make from a checkpoint, kept on disk: packed weights, and parsed GGUF headers.

A file is the data, a label with the path of its source, and a checksum, which every start checks.
The files are disposable: whatever goes wrong here, the data is made again.
"""

import fcntl
import hashlib
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from forerun import atomic
from forerun.errors import log

_told: set[Path] = set()
VARIABLE = "FORERUN_CACHE"
VERSION = 4  # of these files, of the layouts in csrc/formats, and of the quantisers
MIN_BYTES = 64 * 2**20  # less is packed in a few hundredths of a second
MAX_BYTES = 20 * 10**9  # of all files, though the newest always stays
_DISK_SHARE = 0.2  # of the free space, for one file
_LABEL_START = b"made from "
_LABEL_BYTES = 4096
_CHECKSUM_BYTES = 16
_NAMES = "[0-9a-f]" * 32 + ".packed"
_PIECE_BYTES = 32 * 2**20  # threads check one piece at a time
_mappings: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()


def mapped_bytes() -> int:
    """Weights in use that the system counts as cached files, and so as free memory."""
    return sum(map(len, _mappings.values()))


def locate(sources: Iterable[Path], layout: str, size: int) -> Path | None:
    """Where these files, packed in this way, would be kept; None if they are not to be."""
    if size < MIN_BYTES or (folder := home()) is None:
        return None
    if not (stats := stamps(sources)):
        return None
    key = hashlib.sha256(f"{VERSION} {stats} {layout}".encode()).hexdigest()[:32]
    return folder / f"{key}.packed"


def stamps(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    """What changes whenever one of these files does; nothing, if one has gone."""
    try:
        return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    except OSError:
        return []


def copies() -> Iterator[tuple[Path, Path]]:
    """Each file with its source. One whose label cannot be read counts as its own source."""
    folder = home()
    for path in sorted(folder.glob(_NAMES)) if folder else ():
        with suppress(FileNotFoundError), path.open("rb") as file:
            _seek_label(file)
            label = file.read(_LABEL_BYTES).rstrip(b"\0")
            source = Path(os.fsdecode(label.removeprefix(_LABEL_START)))
            yield path, source if label.startswith(_LABEL_START) else path


def read(path: Path, threads: int = 1) -> NDArray[np.uint8] | None:
    """The data, mapped, if the file is there and whole."""
    _remove_abandoned(path.parent)
    try:
        with path.open("rb") as file:
            size = _seek_label(file)
            label = file.read(_LABEL_BYTES)
            if checksum := file.read() if size else b"":
                mapping = _mappings.get(path) or mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
    except OSError:
        return None
    if checksum:
        with suppress(OSError, AttributeError):  # Linux only
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8)
        if _checksum(path, data, label, threads) == checksum:
            _mappings[path] = mapping
            with suppress(OSError):
                os.utime(path)  # the least recently used go first
            return data
    log.warning(f"The contents of {path} are damaged, so they are made again.")
    _mappings.pop(path, None)
    with suppress(OSError):
        path.unlink()
    return None


def write(
    path: Path, data: NDArray[np.uint8], source: Path, threads: int = 1, notice: str = ""
) -> None:
    """A file appears under its name only once it is whole and on the disk."""
    named = _LABEL_START + os.fsencode(source.absolute())
    label = named[:_LABEL_BYTES].ljust(_LABEL_BYTES, b"\0")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        if len(data) > _DISK_SHARE * shutil.disk_usage(path.parent).free:
            return
        _evict(path.parent, MAX_BYTES - len(data))
        if notice and path.parent not in _told:  # a draft's copy comes straight after its target's
            _told.add(path.parent)
            log.info(notice)
        with (
            _locked(path.parent, fcntl.LOCK_SH),
            atomic.replacing(path) as partial,
            partial.open("wb") as file,
        ):
            file.write(data.data)
            file.write(label + _checksum(path, data, label, threads))


def home() -> Path | None:
    chosen = os.environ.get(VARIABLE)
    try:
        return None if chosen == "off" else Path(chosen or platformdirs.user_cache_path("forerun"))
    except (OSError, RuntimeError):  # the latter if there is no home folder
        return None


def _seek_label(file: BinaryIO) -> int:
    return file.seek(max(0, os.fstat(file.fileno()).st_size - _LABEL_BYTES - _CHECKSUM_BYTES))


def _checksum(path: Path, data: NDArray[np.uint8], label: bytes, threads: int) -> bytes:
    """It covers the file's name too, which stands for the checkpoint and the layout."""

    def digest(start: int) -> bytes:
        piece = xxhash.xxh3_128()
        piece.update(data[start : start + _PIECE_BYTES].data)  # unlike one call, this frees the GIL
        return piece.digest()

    with ThreadPoolExecutor(threads) as pool:
        digests = pool.map(digest, range(0, len(data), _PIECE_BYTES))
        return xxhash.xxh3_128_digest(b"".join([path.name.encode(), label, *digests]))


def _evict(folder: Path, room: int) -> None:
    for path in sorted(folder.glob(_NAMES), key=os.path.getmtime)[::-1]:
        if (room := room - path.stat().st_size) < 0:
            path.unlink()


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left, unless a live one holds the folder's lock."""
    with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for path in folder.glob(atomic.PARTIAL_FILES):
            path.unlink()


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, how)
        yield
    finally:
        os.close(handle)
