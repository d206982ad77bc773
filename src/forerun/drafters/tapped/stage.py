"""A program of the native kernels whose rows come in and go out as arrays."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import Segment
from forerun.backends.native.cache import CacheLayout, NativeCache
from forerun.backends.native.recorder import Recorder
from forerun.backends.native.tensors import ModelTensors


class Stage(Recorder):
    """Whoever records its ops also names its inputs and results."""

    def __init__(self, layout: CacheLayout, tensors: ModelTensors, threads: int) -> None:
        super().__init__(_kernels.Program(layout.shape), tensors)
        self.results: list[tuple[int, int]] = []  # each buffer and its width
        self._inputs: list[int] = []
        self._threads = threads

    def input(self, width: int) -> int:
        self._inputs.append(self.program.buffer(width))
        return self._inputs[-1]

    def run(self, segments: Sequence[Segment], *inputs: Floats, keep: bool = True) -> list[Floats]:
        """The results of the logit rows. With `keep`, all rows stay pending in their caches."""
        grown, batch = {}, []
        for segment in segments:
            cache = cast(NativeCache, segment.cache)
            grown[cache] = [*cache.tree.parents, *segment.parents]
            batch.append((cache.memory, grown[cache], segment.tokens, segment.logit_rows))
        count = sum(len(segment.logit_rows) for segment in segments)
        results = [(buffer, np.empty((count, width), np.float32)) for buffer, width in self.results]
        given = list(zip(self._inputs, inputs, strict=True))
        self.program.run(batch, results, self._threads, given)
        if keep:
            for cache, parents in grown.items():
                cache.tree.parents = parents
        return [array for _, array in results]
