"""The native Cache."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from forerun import _kernels
from forerun.backends.pending import PendingTree


class NativeCache:
    """A saved state is a fork that is left as it is. It shares all that has not changed since."""

    def __init__(
        self,
        memory: _kernels.Cache,
        threads: int,
        *,
        forgets: bool,
        saved: Iterable[_kernels.Cache] = (),
    ) -> None:
        self.memory = memory
        self.tree = PendingTree(memory.length)
        self._threads = threads
        self._forgets = forgets
        self._saved = list(saved)
        self._marks: Collection[int] = ()

    def __len__(self) -> int:
        return self.tree.committed

    def commit(self, path: Sequence[int]) -> None:
        self.tree.check_path(path)
        saved = []
        for count in {mark - len(self) for mark in self._marks}:
            if 0 < count <= len(path):
                with suppress(MemoryError):  # it would only have spared some reading
                    copy = self.memory.copy()
                    copy.commit(path[:count], self._threads)
                    saved.append(copy.fork(copy.length))
        self.memory.commit(path, self._threads)
        self._saved += saved
        self.tree.settle(self.memory.length)

    def reachable(self, length: int) -> int:
        states = (self.memory, *self._saved)
        return max((min(length, s.length) for s in states if s.earliest <= length), default=0)

    def mark(self, lengths: Collection[int]) -> None:
        if self._forgets:
            passed = {n for n in lengths if 0 < n <= len(self) and self.reachable(n) == n}
            self._saved, self._marks = [self._source(n).fork(n) for n in passed], set(lengths)

    def truncate(self, length: int) -> None:
        other = self.fork(length)
        self.memory, self._saved = other.memory, other._saved
        self.tree.settle(length)

    def fork(self, length: int) -> "NativeCache":
        self.tree.check_length(length)
        memory = self._source(length).fork(length) if length else self.memory.empty()
        saved = (state for state in self._saved if state.length <= length)
        return NativeCache(memory, self._threads, forgets=self._forgets, saved=saved)

    def _source(self, length: int) -> _kernels.Cache:
        """Of the states that can go back to this length, the one that remembers most before it."""
        able = [s for s in (self.memory, *self._saved) if s.earliest <= length <= s.length]
        if not able:
            raise ValueError(f"the cache can go back to {self.reachable(length)}, not to {length}")
        return min(able, key=lambda state: state.earliest)
