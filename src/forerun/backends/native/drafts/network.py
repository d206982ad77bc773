"""What the drafters' networks share: programs whose rows come in and go out as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.native.cache import NativeCache
from forerun.backends.native.cache_layout import CacheLayout
from forerun.backends.native.matrix import Layout, multiply
from forerun.backends.native.recorder import Recorder
from forerun.backends.native.tensors import ModelTensors
from forerun.models.drafts.spec import Fusion
from forerun.models.spec import Norm, Values


class Rows(NamedTuple):
    """One cache's part in a pass, as in `Segment`."""

    cache: NativeCache
    parents: Sequence[int]
    wanted: Sequence[int] = ()  # the rows whose results are returned


def chained(cache: NativeCache, count: int, wanted: Sequence[int] = ()) -> Rows:
    return Rows(cache, range(-1, count - 1), wanted)


class Stage:
    """One program. Whoever records it names its inputs and results."""

    def __init__(self, layout: CacheLayout, tensors: ModelTensors, threads: int) -> None:
        self.ops = Recorder(_kernels.Program(layout.shape), tensors)
        self._inputs: list[int] = []
        self._results: list[tuple[int, int]] = []
        self._threads = threads

    def input(self, width: int) -> int:
        self._inputs.append(self.ops.program.buffer(width))
        return self._inputs[-1]

    def result(self, buffer: int, width: int) -> None:
        self._results.append((buffer, width))

    def run(self, parts: Sequence[Rows], *inputs: Floats, keep: bool = True) -> list[Floats]:
        """With `keep`, the rows stay pending in their caches."""
        grown = [[*part.cache.tree.parents, *part.parents] for part in parts]
        batch = [
            (part.cache.memory, parents, [0] * len(part.parents), part.wanted)
            for part, parents in zip(parts, grown, strict=True)
        ]
        count = sum(len(part.wanted) for part in parts)
        results = [
            (buffer, np.empty((count, width), np.float32)) for buffer, width in self._results
        ]
        given = list(zip(self._inputs, inputs, strict=True))
        self.ops.program.run(batch, results, self._threads, given)
        if keep:
            for part, parents in zip(parts, grown, strict=True):
                part.cache.tree.parents = parents
        return [array for _, array in results]


class Network:
    """It has a stage that only fills the cache, and one that guesses.

    Making it checks the tensors, and `finish` then packs them.
    """

    def __init__(
        self, fusion: Fusion | None, layout: CacheLayout, tensors: ModelTensors, threads: int
    ) -> None:
        self.layout = layout
        self.reading, self.guessing = (Stage(layout, tensors, threads) for _ in range(2))
        self._tensors = tensors
        self._threads = threads
        self._empty = _kernels.Cache(layout.shape)
        self._fusion = tensors.stacked(fusion.proj)[0].layout if fusion else None
        groups = [[fusion.norm] if fusion.norm else [], fusion.tap_norms] if fusion else []
        self._norms = [_Norms(norms, tensors) for norms in groups if norms]

    def finish(self, others: Sequence[Layout]) -> None:
        """`others` are the drafter's matrices outside this network."""
        fusion = [self._fusion] if self._fusion else []
        stages = self.reading.ops, self.guessing.ops
        self._matrices = self._tensors.pack(
            [*fusion, *(layout for ops in stages for layout in ops.layouts), *others]
        )
        for ops in stages:
            ops.finish()
        self.weight_bytes = sum(matrix.nbytes for matrix in self._matrices.values())
        shared = dict.fromkeys(fusion, 1.0)
        self.read_parameters = sum(
            layout.outputs * layout.shape[2] * share
            for layout, share in (shared | self.reading.ops.read_shares).items()
        )
        self.step_bytes = sum(
            self._matrices[layout].nbytes * share
            for layout, share in (shared | self.guessing.ops.read_shares).items()
        )

    def new_cache(self) -> NativeCache:
        return NativeCache(self._empty.empty(), self._threads, forgets=False)

    def fuse(self, taps: Floats) -> Floats:
        """(tokens, taps * the target's width) -> a state for each token."""
        for norms in self._norms:
            taps = norms(taps)
        return multiply(self._matrices[self._fusion], taps, self._threads) if self._fusion else taps


class _Norms:
    """Side by side, each over its own columns."""

    def __init__(self, norms: Sequence[Norm], tensors: ModelTensors) -> None:
        self._weights = np.stack([tensors.values(Values(str(n.name), (n.size,))) for n in norms])
        self._eps = norms[0].eps

    def __call__(self, rows: Floats) -> Floats:
        x = rows.reshape(len(rows), *self._weights.shape)
        with np.errstate(all="ignore"):  # whatever overflows only spoils a guess
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self._eps) * self._weights
        return np.asarray(x.reshape(rows.shape))
