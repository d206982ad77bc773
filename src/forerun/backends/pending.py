"""The checks and bookkeeping of pending trees that all back ends share."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from forerun.backends.interface import ModelInfo, Segment, Taps
from forerun.errors import ForerunError
from forerun.models.spec import FINAL


def check_taps(taps: Taps, info: ModelInfo) -> None:
    if not all(FINAL <= tap <= info.num_layers for tap in taps.layers):
        raise ValueError(f"taps go from 0 to {info.num_layers}, not {sorted(taps.layers)}")


def check_skipping(layers: Collection[int], info: ModelInfo) -> None:
    if not set(layers) < set(range(count := info.num_layers)):
        raise ForerunError(f"{info.name} has layers 0 to {count - 1}. Skip some of those, not all.")


class PendingTree:
    """The shape of a cache: how many tokens are committed, and the tree of those that are not."""

    def __init__(self, committed: int = 0) -> None:
        self.committed = committed
        self.parents: list[int] = []

    def check_path(self, path: Sequence[int]) -> None:
        for parent, node in pairwise([-1, *path]):
            if not 0 <= node < len(self.parents) or self.parents[node] != parent:
                raise ValueError(f"{list(path)} is not a chain of pending tokens")

    def check_length(self, length: int) -> None:
        if not 0 <= length <= self.committed:
            raise ValueError(f"cannot keep {length} of {self.committed} committed tokens")

    def settle(self, committed: int) -> None:
        self.committed = committed
        self.parents = []

    def positions(self, segment: Segment, info: ModelInfo) -> list[int]:
        """Check `segment` against this tree and the model, and return its tokens' positions."""
        tokens, rows = segment.tokens, segment.logit_rows
        if not tokens or len(tokens) != len(segment.parents):
            raise ValueError("a segment needs at least one token, and one parent for each")
        if min(tokens) < 0 or max(tokens) >= info.vocab_size:
            raise ValueError(f"token ids must be from 0 to {info.vocab_size - 1}")
        if any(a >= b for a, b in pairwise([-1, *rows, len(tokens)])):
            raise ValueError("logit rows must be ascending indices into the segment's tokens")
        positions: list[int] = []
        for node, parent in enumerate([*self.parents, *segment.parents]):
            if not -1 <= parent < node:
                raise ValueError("a token's parent must come before it")
            if parent != node - 1 and not info.trees:
                raise ValueError(f"{info.name} scores chains only")
            positions.append(self.committed if parent < 0 else positions[parent] + 1)
        if max(positions) >= info.max_context:
            raise ValueError(f"position {max(positions)} is past the context of {info.max_context}")
        return positions[len(self.parents) :]
