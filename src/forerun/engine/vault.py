"""A folder of encrypted files, each of which is found and opened by a key that is stored nowhere.

A file is a nonce and an AES-GCM message. That detects damage too, so nothing is synced: what a
kill or a power cut spoils is a miss. Any number of processes may use the folder at once.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from forerun.arrays import Bytes
from forerun.checkpoint import store
from forerun.errors import ForerunError
from forerun.settings import parse_size

VARIABLE = "FORERUN_PROMPT_CACHE"
_NAME_BYTES, _SECRET_BYTES = 16, 32
KEY_BYTES = _NAME_BYTES + _SECRET_BYTES  # the start of a key names its file, and the rest opens it
_NONCE_BYTES, _TAG_BYTES = 12, 16
_SUFFIX = ".page"
_MAX_BYTES = 8 * 10**9
_DISK_SHARE = 0.1  # of the free space
_EVICTED_TO = 0.9  # of the limit, so that most writes need not list the folder
_LOCK_WAIT_S, _LOCK_POLL_S = 5, 0.002  # a process that holds a lock may have been suspended


class File(NamedTuple):
    used_ns: int
    size: int
    path: str


@dataclass(frozen=True)
class Vault:
    folder: Path
    chosen_limit: int | None = None

    @property
    def limit(self) -> int:
        if self.chosen_limit is not None:
            return self.chosen_limit
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        return min(_MAX_BYTES, int(_DISK_SHARE * shutil.disk_usage(nearest).free))

    def create(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def has(self, key: bytes) -> bool:
        return os.access(self._path(key), os.F_OK)

    def read(self, key: bytes, into: Bytes) -> bool:
        """Returns whether the file was whole. If not, it is removed, and `into` is spoiled."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            with open(self._path(key), "rb") as file:
                nonce, message = file.read(_NONCE_BYTES), file.read(len(into) + _TAG_BYTES)
            AESGCM(key[_NAME_BYTES:]).decrypt_into(nonce, message, None, into.data)
        except OSError:
            return False
        except (InvalidTag, ValueError):  # the latter for a wrong length
            with suppress(OSError):
                os.unlink(self._path(key))
            return False
        return True

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Returns whether the file is there."""
        with suppress(FileNotFoundError):
            os.utime(self._path(key), ns=(used_ns, used_ns))
            return True
        return False

    def write(self, key: bytes, data: Bytes, used_ns: int) -> bool:
        """Returns False if files that were used later take all the room."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        message = AESGCM(key[_NAME_BYTES:]).encrypt(nonce, data.data, None)
        with self._locked() as tally:
            if not self._make_room(tally, len(nonce) + len(message), used_ns):
                return False
            with self._partial() as partial:
                with open(partial, "xb", opener=_privately) as file:
                    file.writelines([nonce, message])
                os.utime(partial, ns=(used_ns, used_ns))
                partial.replace(self._path(key))
        return True

    def files(self) -> list[File]:
        """The least recently used first."""
        files = []
        for entry in os.scandir(self.folder) if self.folder.is_dir() else ():
            with suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIX):
                    status = entry.stat()
                    files.append(File(status.st_mtime_ns, status.st_size, entry.path))
        return sorted(files)

    def clear(self) -> None:
        if self.folder.is_dir():
            with self._locked() as tally, self._partial():
                os.ftruncate(tally, 0)
                for file in self.files():
                    Path(file.path).unlink(missing_ok=True)

    def _make_room(self, tally: int, size: int, used_ns: int) -> bool:
        """The tally holds no less than the files' total size, and is put right when it is full."""
        limit, counted = self.limit, os.pread(tally, 32, 0)
        total = int(counted) if counted.isdigit() else limit
        if total + size > limit:
            files = self.files()
            total = sum(file.size for file in files)
            goal = limit if total + size <= limit else _EVICTED_TO * limit
            for file in files if size <= limit else ():
                if total + size <= goal or file.used_ns >= used_ns:
                    break
                Path(file.path).unlink(missing_ok=True)
                total -= file.size
        fits = total + size <= limit
        os.pwrite(tally, b"%020d" % (total + size * fits), 0)
        return fits

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self.create()
        with _open_locked(self.folder / "size") as tally:
            yield tally

    @contextmanager
    def _partial(self) -> Iterator[Path]:
        """Only the lock's holder writes, so one name will do, and a kill leaves just one file."""
        path = self.folder / "partial"
        path.unlink(missing_ok=True)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _path(self, key: bytes) -> str:
        return f"{self.folder}/{key[:_NAME_BYTES].hex()}{_SUFFIX}"


def find_vault() -> Vault | None:
    """The one that the environment names. Its limit is 0 if only prompts are not to be kept."""
    if (home := store.home()) is None:
        return None
    chosen = os.environ.get(VARIABLE)
    limit = 0 if chosen in ("off", "0") else parse_size(chosen) if chosen else None
    if chosen and limit is None:
        raise ForerunError(
            f"{VARIABLE} must be off, or a size of 1MB or more such as 20GB, not {chosen!r:.40}."
        )
    return Vault(home.absolute() / "prompt-cache", limit)


def machine_secret() -> bytes:
    """It lies apart from the cache, so that a copy of the cache cannot even confirm a guess."""
    path = platformdirs.user_state_path("forerun") / "prompt-cache-secret"
    with suppress(FileNotFoundError):  # it may be mounted read-only
        if len(secret := path.read_bytes()) == _SECRET_BYTES:
            return secret
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _open_locked(path) as handle:
        if len(secret := os.pread(handle, _SECRET_BYTES, 0)) < _SECRET_BYTES:
            os.pwrite(handle, secret := os.urandom(_SECRET_BYTES), 0)
        return secret


def _privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


@contextmanager
def _open_locked(path: Path) -> Iterator[int]:
    handle, deadline = _privately(path, os.O_RDWR | os.O_CREAT), time.monotonic() + _LOCK_WAIT_S
    try:
        while not _try_lock(handle):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held {path} for {_LOCK_WAIT_S} s")
            time.sleep(_LOCK_POLL_S)
        yield handle
    finally:
        with suppress(OSError):  # a child that was forked meanwhile would otherwise hold the lock
            fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)


def _try_lock(handle: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
