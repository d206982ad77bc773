"""Prefixes on disk, so that a later process need not read a long prompt again.

Each piece of a cache has a key that is a hash chain over this machine's secret, the model's
fingerprint, the client's scope, and the tokens that the piece depends on. So conversations share
their common pages, a match is found without an index, and only the prompt opens its files.
"""

import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from queue import Queue
from typing import NamedTuple, TypeGuard, TypeVar, cast

import numpy as np

from forerun.backends.interface import Cache, Contents, Piece, StorableCache
from forerun.drafters.interface import Disk
from forerun.engine.marks import PAGE_TOKENS
from forerun.engine.task import Task
from forerun.engine.vault import KEY_BYTES, VARIABLE, Vault, machine_secret
from forerun.errors import WarningLog, log

SHORTEST_PROMPT = 256  # tokens. Fewer are soon read, and seldom come again
# A piece counts as used this much earlier for each page before it, so leaves go before roots.
_NS_PER_PAGE = 1000
_MOST_BEHIND_S = 30  # what waits to be written stays in memory, so a stalled disk gets no more

_Cache = TypeVar("_Cache", bound=Cache)


class _Keys:
    """Of the pieces of one model's cache of some tokens."""

    def __init__(self, secret: bytes, origin: object, tokens: Sequence[int]) -> None:
        self.length = len(tokens)
        self._tokens = np.array(tokens, "<u4")
        self._links = [blake2b(repr(origin).encode(), key=secret).digest()]

    def __getitem__(self, piece: Piece) -> bytes:
        assert piece.length <= self.length, "a key must cover all that its piece depends on"
        while len(self._links) <= piece.length // PAGE_TOKENS:
            page = self._tokens[(len(self._links) - 1) * PAGE_TOKENS :][:PAGE_TOKENS]
            self._links.append(blake2b(page.data, key=self._links[-1]).digest())
        pages, rest = divmod(piece.length, PAGE_TOKENS)
        last = self._tokens[piece.length - rest : piece.length].data
        kind = piece.kind.encode()
        return blake2b(last, key=self._links[pages], person=kind, digest_size=KEY_BYTES).digest()


class _Write(NamedTuple):
    keys: _Keys
    contents: Contents
    asked: float


class DiskPrefixes:
    """The engine's thread reads. A thread of its own writes, and fails no request."""

    def __init__(self, vault: Vault | None, threads: int) -> None:
        self.threads = threads
        self._vault = vault
        self._writes: Queue[_Write | None] = Queue()
        self._writing: float | None = None  # when the write under way was asked for
        self._log = WarningLog()
        if vault:
            self._thread = threading.Thread(target=self._run, args=[vault], daemon=True)
            self._thread.start()

    def of(self, request: Task) -> Disk:
        """What this request may read and write."""
        is_worth_it = len(request.prompt_ids) >= SHORTEST_PROMPT and not request.cold
        if self._vault and is_worth_it and (secret := self._secret):
            return _Scope(self, self._vault, secret, request.scope)
        return Disk()

    def write(self, keys: _Keys, contents: Contents) -> None:
        now = time.monotonic()
        if self._vault and now - (self._writing or now) < _MOST_BEHIND_S:
            self._writes.put(_Write(keys, contents, now))

    def flush(self) -> bool:
        """Wait for what is being written, which holds its pages. Returns whether there was any."""
        had_some = self._writes.unfinished_tasks > 0
        self._writes.join()
        return had_some

    def close(self) -> None:
        """Finish what is being written. Later requests neither read nor write."""
        if self._vault:
            self._vault = None
            self._writes.put(None)
            self._thread.join()

    @cached_property
    def _secret(self) -> bytes | None:
        assert self._vault
        try:
            secret, is_new = machine_secret(), not self._vault.folder.exists()
            self._vault.create()
        except (OSError, RuntimeError) as error:  # the latter if there is no home folder
            self._warn(error)
            return None
        if is_new:
            log.info(
                f"Keeping long prompts in {self._vault.folder}, encrypted, so that they are read "
                f"only once. {VARIABLE}=off does without."
            )
        return secret

    def _run(self, vault: Vault) -> None:
        failed = -math.inf
        while write := self._writes.get():
            self._writing = write.asked
            try:
                if write.asked > failed:  # or each would wait for a held lock in its turn
                    _keep(vault, write)
            except Exception as error:  # a full disk, as a rule
                failed = time.monotonic()
                self._warn(error)
            self._writing = write = None  # which frees its pages
            self._writes.task_done()
        self._writes.task_done()

    def _warn(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        folder = getattr(error, "filename", None)
        where = f" ({os.path.dirname(folder)})" if folder else ""
        self._log.write([f"A prompt could not be kept on disk: {cause}{where}."])


def _keep(vault: Vault, write: _Write) -> None:
    now = time.time_ns()
    for piece in sorted(write.contents):
        key, data = write.keys[piece], write.contents[piece]
        used = now - _NS_PER_PAGE * math.ceil(piece.length / PAGE_TOKENS)
        if not vault.touch(key, used) and data and not vault.write(key, data(), used):
            return


class _Scope(Disk):
    keeps = True

    def __init__(self, owner: DiskPrefixes, vault: Vault, secret: bytes, scope: object) -> None:
        self._owner = owner
        self._vault = vault
        self._secret = secret
        self._scope = scope

    def shared(self, cache: Cache, tokens: Sequence[int]) -> int:
        if not _is_storable(cache):
            return 0
        keys, pieces = self._keys(cache, tokens), cache.lacks(len(tokens))
        return max((piece.length for piece in pieces if self._vault.has(keys[piece])), default=0)

    def reach(self, cache: Cache, tokens: Sequence[int]) -> int:
        if not _is_storable(cache):
            return len(cache)
        return self._reach(cache, self._keys(cache, tokens), {})

    def restore(self, cache: _Cache, tokens: Sequence[int]) -> _Cache:
        if _is_storable(cache):
            with suppress(MemoryError, RuntimeError):  # no room for the pages, or for threads
                return cast(_Cache, self._restore(cache, self._keys(cache, tokens)))
        return cache

    def keep(self, cache: Cache, tokens: Sequence[int]) -> None:
        if _is_storable(cache):
            with suppress(MemoryError):
                self._owner.write(self._keys(cache, tokens), cache.contents())

    def _keys(self, cache: StorableCache, tokens: Sequence[int]) -> _Keys:
        return _Keys(self._secret, (cache.fingerprint, self._scope), tokens)

    def _restore(self, cache: StorableCache, keys: _Keys) -> StorableCache:
        """A piece that cannot be read counts as missing, and a shorter prefix is tried."""
        found: dict[Piece, bool] = {}
        while (length := self._reach(cache, keys, found)) > len(cache):
            longer, blanks = cache.extended(length)
            with ThreadPoolExecutor(self._owner.threads) as pool:
                read = pool.map(self._vault.read, [keys[each] for each in blanks], blanks.values())
                found.update(zip(blanks, read, strict=True))
            if all(found[piece] for piece in blanks):
                return longer
            del longer, blanks
        return cache

    def _reach(self, cache: StorableCache, keys: _Keys, found: dict[Piece, bool]) -> int:
        """The greatest length for which all pieces are there. `found` has those looked for."""

        def is_missing(piece: Piece) -> bool:
            if piece not in found:
                found[piece] = self._vault.has(keys[piece])
            return not found[piece]

        length = keys.length
        while length > len(cache):
            if not (missing := next(filter(is_missing, cache.lacks(length)), None)):
                return length
            length = missing.length  # since every length between them needs it too
            while length > len(cache) and is_missing(Piece(length, missing.kind)):
                length -= 1
        return len(cache)


def _is_storable(cache: Cache) -> TypeGuard[StorableCache]:
    return bool(cache.fingerprint)
