"""Packed weights on disk, so that a later start maps them instead of packing again.

The files are disposable: whatever goes wrong here, the weights are packed from the checkpoint.
"""

import hashlib
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

_log = logging.getLogger("forerun")
VARIABLE = "FORERUN_CACHE"
VERSION = 1  # of the layouts in csrc/kernels.h and of the quantisers
MIN_BYTES = 64 * 2**20  # less is packed in a few hundredths of a second
MAX_BYTES = 20 * 10**9  # of all files, though the newest always stays
_DISK_SHARE = 0.2  # of the free space, for one file
_ABANDONED_S = 3600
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
        home = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forerun")
        stats = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, sources)]
    except (OSError, RuntimeError):  # the latter if there is no home folder
        return None
    key = hashlib.sha256(f"{VERSION} {stats} {layout}".encode()).hexdigest()[:32]
    return Path(home, f"{key}.packed")


def read(path: Path, size: int) -> NDArray[np.uint8] | None:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != size:
                return None
            mapping = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
            mapping = _mappings.setdefault(path, mapping)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    with suppress(OSError, AttributeError):  # Linux only
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def write(path: Path, data: NDArray[np.uint8]) -> None:
    """A file appears under its name only once it is whole and on the disk."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if len(data) > _DISK_SHARE * shutil.disk_usage(path.parent).free:
            return
        _evict(path.parent, MAX_BYTES - len(data))
        handle, partial = tempfile.mkstemp(".packed-part", dir=path.parent)
        try:
            _log.info(
                f"Keeping {len(data) / 1e9:.1f} GB of packed weights in {path.parent}, for faster "
                f"starts. {VARIABLE}=off turns this off."
            )
            with open(handle, "wb") as file:
                file.write(data.data)
                file.flush()
                os.fsync(handle)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _evict(folder: Path, room: int) -> None:
    for path in sorted(folder.glob("[0-9a-f]" * 32 + ".packed"), key=os.path.getmtime)[::-1]:
        if (room := room - path.stat().st_size) < 0:
            path.unlink()
    for path in folder.glob("tmp*.packed-part"):
        if time.time() - path.stat().st_mtime > _ABANDONED_S:
            path.unlink()
