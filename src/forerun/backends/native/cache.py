"""The native Cache, and which part of one each layer of a model has."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from forerun import _kernels
from forerun._kernels import (
    PAGE,
    CacheDtype,
    CacheShape,
    ConvolutionShape,
    DeltaShape,
    KeysAndValues,
)
from forerun.arrays import Bytes
from forerun.backends.interface import CacheBounds, Contents, Piece
from forerun.backends.pending import PendingTree
from forerun.models.spec import Attention, DeltaNet, Layer, ShortConvolution


def cache_dtype_for(weights_dtype: str) -> str:
    return "f32" if weights_dtype == "f32" else "i16"


class CacheLayout:
    """Each dict takes a layer to its number among the parts of that kind."""

    def __init__(
        self, layers: Mapping[int, Layer], dtype: str, max_context: int, *, keeps_past: bool = False
    ) -> None:
        """With `keeps_past`, layers that see only a window still forget nothing."""
        self.attention: dict[int, int] = {}
        self.convolutions: dict[int, int] = {}
        self.deltas: dict[int, int] = {}
        attention, convolutions = list[KeysAndValues](), list[ConvolutionShape]()
        deltas: list[DeltaShape] = []
        for index, mixer in ((index, layer.mixer) for index, layer in layers.items()):
            if isinstance(mixer, Attention) and mixer.shares is not None:
                self.attention[index] = self.attention[mixer.shares]
            elif isinstance(mixer, Attention):
                self.attention[index] = len(attention)
                window = mixer.window if mixer.window < max_context else 0
                attention.append(
                    KeysAndValues(mixer.num_kv_heads, mixer.head_dim, window, keeps_past)
                )
            if isinstance(mixer, ShortConvolution | DeltaNet):
                self.convolutions[index] = len(convolutions)
                convolutions.append(ConvolutionShape(*mixer.convolution.weight.shape))
            if isinstance(mixer, DeltaNet):
                self.deltas[index] = len(deltas)
                heads = mixer.num_key_heads, mixer.num_heads
                deltas.append(DeltaShape(*heads, mixer.key_dim, mixer.head_norm.size, mixer.tiled))
        self.shape = CacheShape(attention, convolutions, deltas, CacheDtype[dtype])
        self._empty = _kernels.Cache(self.shape)

    def new_cache(self, threads: int, fingerprint: str = "") -> "NativeCache":
        return NativeCache(self._empty.empty(), self, threads, fingerprint)

    def pieces(self, start: int, length: int) -> Iterator[Piece]:
        """Those of a cache of `length` tokens, but for the full pages before `start`."""
        shape = self.shape
        firsts = {"whole": start} if shape.whole_page_bytes else {}
        firsts |= {"sliding": max(0, length + 1 - shape.window)} if shape.window else {}
        for kind, first in firsts.items():
            for slot in range(first - first % PAGE, length, PAGE):
                yield Piece(min(slot + PAGE, length), kind)
        if shape.record_bytes:
            yield Piece(length, "state")

    @property
    def bytes_per_token(self) -> int:
        return (self.shape.whole_page_bytes + self.shape.sliding_page_bytes) // PAGE

    @property
    def bounds(self) -> CacheBounds | None:
        shape = self.shape
        if not shape.window and not shape.record_bytes:
            return None
        # The window is kept with a page to spare, and has a part of a page at either end. A saved
        # state has its own copy of the last page.
        return CacheBounds(
            sliding_bytes_per_token=shape.sliding_page_bytes // PAGE,
            sliding_tokens=shape.window + 3 * PAGE,
            state_bytes=shape.state_bytes + shape.whole_page_bytes + shape.sliding_page_bytes,
        )


class NativeCache:
    """A saved state is a fork that is left as it is. It shares all that has not changed since."""

    def __init__(
        self,
        memory: _kernels.Cache,
        layout: CacheLayout,
        threads: int,
        fingerprint: str,
        saved: Iterable[_kernels.Cache] = (),
    ) -> None:
        self.memory = memory
        self.tree = PendingTree(memory.length)
        self.fingerprint = fingerprint
        self._layout = layout
        self._threads = threads
        self._forgets = bool(layout.bounds)
        self._saved = list(saved)
        self._marks: Collection[int] = ()

    def __len__(self) -> int:
        return self.tree.committed

    def commit(self, path: Sequence[int]) -> None:
        self.tree.check_path(path)
        saved = []
        for count in {mark - len(self) for mark in self._marks if self._forgets}:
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
            self._saved = self._states(lengths)
        self._marks = set(lengths)

    def truncate(self, length: int) -> None:
        other = self.fork(length)
        self.memory, self._saved = other.memory, other._saved
        self.tree.settle(length)

    def fork(self, length: int) -> "NativeCache":
        self.tree.check_length(length)
        memory = self._source(length).fork(length) if length else self.memory.empty()
        return self._holding(memory)

    def contents(self) -> Contents:
        passed = (mark for mark in self._marks if 0 < mark <= len(self))
        return {piece: None for mark in passed for piece in self._layout.pieces(0, mark)} | {
            piece: partial(_cleared_bytes, state, piece)
            for state in self._states([*self._marks, len(self)])
            for piece in self._layout.pieces(0, state.length)
        }

    def lacks(self, length: int) -> Iterator[Piece]:
        return self._layout.pieces(len(self), length)

    def extended(self, length: int) -> tuple["NativeCache", dict[Piece, Bytes]]:
        memory = self.memory.extended(length)
        return self._holding(memory), {piece: _bytes(memory, piece) for piece in self.lacks(length)}

    def _holding(self, memory: _kernels.Cache) -> "NativeCache":
        saved = (state for state in self._saved if state.length <= memory.length)
        return NativeCache(memory, self._layout, self._threads, self.fingerprint, saved)

    def _states(self, lengths: Iterable[int]) -> list[_kernels.Cache]:
        """Forks at those of these lengths that it can go back to."""
        passed = {n for n in lengths if 0 < n <= len(self) and self.reachable(n) == n}
        return [self._source(n).fork(n) for n in passed]

    def _source(self, length: int) -> _kernels.Cache:
        """Of the states that can go back to this length, the one that remembers most before it."""
        able = [s for s in (self.memory, *self._saved) if s.earliest <= length <= s.length]
        if not able:
            raise ValueError(f"the cache can go back to {self.reachable(length)}, not to {length}")
        return min(able, key=lambda state: state.earliest)


def _bytes(memory: _kernels.Cache, piece: Piece) -> Bytes:
    if piece.kind == "state":
        return memory.state()
    return (memory.whole_page if piece.kind == "whole" else memory.sliding_page)(piece.length - 1)


def _cleared_bytes(memory: _kernels.Cache, piece: Piece) -> Bytes:
    """The rest of a page that is not full may hold later tokens, or refused guesses."""
    return _bytes(memory.cleared() if piece.length % PAGE else memory, piece)
