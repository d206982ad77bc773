"""What is slow to make from a checkpoint, kept on disk: packed weights, and parsed GGUF headers.

A file is the data and then its checksum, which every start checks. The files are disposable:
whatever goes wrong here, the data is made again.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from forerun import atomic

_told: set[Path] = set()
_log = logging.getLogger("forerun")
VARIABLE = "FORERUN_CACHE"
VERSION = 3  # of the layouts in csrc/formats, and of the quantisers
MIN_BYTES = 64 * 2**20  # less is packed in a few hundredths of a second
MAX_BYTES = 20 * 10**9  # of all files, though the newest always stays
_DISK_SHARE = 0.2  # of the free space, for one file
_CHECKSUM_BYTES = 16
_PIECE_BYTES = 32 * 2**20  # threads check one piece at a time
_mappings: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()


def mapped_bytes() -> int:
    """Weights in use that the system counts as cached files, and so as free memory."""
    return sum(map(len, _mappings.values()))


def locate(sources: Iterable[Path], layout: str, size: int) -> Path | None:
    """Where these files, packed in this way, would be kept; None if they are not to be."""
    chosen = os.environ.get(VARIABLE)
    if chosen == "off" or size < MIN_BYTES:
        return None
    try:
        home = chosen or platformdirs.user_cache_path("forerun")
        stats = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, sources)]
    except (OSError, RuntimeError):  # the latter if there is no home folder
        return None
    key = hashlib.sha256(f"{VERSION} {stats} {layout}".encode()).hexdigest()[:32]
    return Path(home, f"{key}.packed")


def read(path: Path, threads: int = 1) -> NDArray[np.uint8] | None:
    """The data, mapped, if the file is there and whole."""
    _remove_abandoned(path.parent)
    try:
        with path.open("rb") as file:
            size = file.seek(max(0, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES))
            if checksum := file.read() if size else b"":
                mapping = _mappings.get(path) or mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
    except OSError:
        return None
    if checksum:
        with suppress(OSError, AttributeError):  # Linux only
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8)
        if _checksum(path, data, threads) == checksum:
            _mappings[path] = mapping
            with suppress(OSError):
                os.utime(path)  # the least recently used go first
            return data
    _log.warning(f"The contents of {path} are damaged, so they are made again.")
    _mappings.pop(path, None)
    with suppress(OSError):
        path.unlink()
    return None


def write(path: Path, data: NDArray[np.uint8], threads: int = 1, notice: str = "") -> None:
    """A file appears under its name only once it is whole and on the disk."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent)
        if len(data) > _DISK_SHARE * shutil.disk_usage(path.parent).free:
            return
        _evict(path.parent, MAX_BYTES - len(data))
        if notice and path.parent not in _told:  # a draft's copy comes straight after its target's
            _told.add(path.parent)
            _log.info(notice)
        with (
            _locked(path.parent, fcntl.LOCK_SH),
            atomic.replacing(path) as partial,
            partial.open("wb") as file,
        ):
            file.write(data.data)
            file.write(_checksum(path, data, threads))


def _checksum(path: Path, data: NDArray[np.uint8], threads: int) -> bytes:
    """It covers the file's name too, which stands for the checkpoint and the layout."""

    def digest(start: int) -> bytes:
        piece = xxhash.xxh3_128()
        piece.update(data[start : start + _PIECE_BYTES].data)  # unlike one call, this frees the GIL
        return piece.digest()

    with ThreadPoolExecutor(threads) as pool:
        digests = pool.map(digest, range(0, len(data), _PIECE_BYTES))
        return xxhash.xxh3_128_digest(b"".join([path.name.encode(), *digests]))


def _evict(folder: Path, room: int) -> None:
    for path in sorted(folder.glob("[0-9a-f]" * 32 + ".packed"), key=os.path.getmtime)[::-1]:
        if (room := room - path.stat().st_size) < 0:
            path.unlink()


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left, unless a live one holds the folder's lock."""
    with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for pattern in (atomic.PARTIAL_FILES, "tmp*.packed-part"):  # the latter from release 0.1.0
            for path in folder.glob(pattern):
                path.unlink()


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, how)
        yield
    finally:
        os.close(handle)
