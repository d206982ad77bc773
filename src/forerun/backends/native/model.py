"""The native Model and Cache."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import ModelInfo, Output, Segment
from forerun.backends.native.llama import Llama, record
from forerun.backends.native.matrix import multiply
from forerun.backends.pending import PendingTree
from forerun.errors import ForerunError

_MAX_CONTEXT = 2**23


class NativeCache:
    """Pending token i is in slot `committed + i`; committing moves a path into position order."""

    def __init__(self, pages: _kernels.Pages, committed: int = 0) -> None:
        self.pages = pages
        self.tree = PendingTree(committed)

    def __len__(self) -> int:
        return self.tree.committed

    def commit(self, path: Sequence[int]) -> None:
        self.tree.check_path(path)
        first = len(self)
        self.pages.gather([first + node for node in path], first)
        self.tree.settle(first + len(path))

    def truncate(self, length: int) -> None:
        self.tree.check_length(length)
        self.pages.shrink(length)
        self.tree.settle(length)

    def fork(self, length: int) -> "NativeCache":
        self.tree.check_length(length)
        return NativeCache(self.pages.fork(length), length)


class NativeModel:
    """Models of one architecture and `cache_dtype` can work on each other's caches."""

    def __init__(self, name: str, llama: Llama, dtype: str, cache_dtype: str, threads: int) -> None:
        a = llama.architecture
        self.cache_dtype = cache_dtype
        self._llama = llama
        self._threads = threads
        self._shape = _kernels.CacheShape(
            a.num_layers, a.num_kv_heads, a.head_dim, _kernels.Dtype[cache_dtype]
        )
        self._program, self._hidden, self._logits = record(llama, self._shape)
        self.info = ModelInfo(
            name=name,
            backend="native",
            dtype=dtype,
            runs_on=f"{_kernels.instruction_set()} kernels, {threads} thread{'s' * (threads > 1)}",
            vocab_size=a.vocab_size,
            hidden_size=a.hidden_size,
            num_layers=len(llama.layers),
            context=min(a.context, _MAX_CONTEXT),
            weight_bytes=llama.nbytes,
            cache_bytes_per_token=self._shape.page_bytes // _kernels.PAGE,
        )

    def new_cache(self) -> NativeCache:
        return NativeCache(_kernels.Pages(self._shape))

    def forward(self, segments: Sequence[Segment], *, taps: bool = False) -> Output:
        grown: dict[NativeCache, list[int]] = {}
        batch = []
        for segment in segments:
            cache = segment.cache
            if not isinstance(cache, NativeCache) or cache in grown:
                raise ValueError("each segment needs a cache of its own, made by this model")
            cache.tree.positions(segment, self.info)
            grown[cache] = [*cache.tree.parents, *segment.parents]
            batch.append(
                (cache.pages, len(cache), grown[cache], segment.tokens, segment.logit_rows)
            )
        rows = sum(len(segment.logit_rows) for segment in segments)
        logits = np.empty((rows, self.info.vocab_size), np.float32)
        results = [(self._logits, logits)]
        hidden = np.empty((rows, self.info.hidden_size), np.float32) if taps else None
        if hidden is not None:
            results.append((self._hidden, hidden))
        self._program.run(batch, results, self._threads)
        for cache, parents in grown.items():
            cache.tree.parents = parents
        return Output(logits, hidden)

    def project(self, hidden: Floats) -> Floats:
        return multiply(self._llama.lm_head, hidden, self._threads)

    def without_layers(self, layers: Collection[int]) -> "NativeModel":
        kept = [layer for index, layer in enumerate(self._llama.layers) if index not in layers]
        count, name = self.info.num_layers, self.info.name
        if not kept or not all(0 <= index < count for index in layers):
            raise ForerunError(f"{name} has layers 0 to {count - 1}. Skip some of those, not all.")
        llama = replace(self._llama, layers=kept)
        return NativeModel(name, llama, self.info.dtype, self.cache_dtype, self._threads)
