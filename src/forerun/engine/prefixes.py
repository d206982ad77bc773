"""The caches of requests that have ended, kept for later ones that start the same way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.backends.interface import Cache
from forerun.drafters.interface import Proposer

MAX_PREFIXES = 32


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: NDArray[np.int64]  # those in `cache`
    cache: Cache
    draft_caches: Mapping[Proposer, Cache]  # each holds a prefix of `tokens`

    def shared(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(tokens), len(self.tokens))
        differences = np.flatnonzero(tokens[:length] != self.tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixStore:
    def __init__(self) -> None:
        self.prefixes: list[Prefix] = []  # the least recently used first

    def keep(self, prefix: Prefix) -> None:
        """Keep it, in place of those that it extends."""
        others = [old for old in self.prefixes if old.shared(prefix.tokens) < len(old.tokens)]
        self.prefixes = [*others, prefix][-MAX_PREFIXES:]

    def best(self, tokens: NDArray[np.int64], live: Iterable[Prefix]) -> tuple[Prefix, int] | None:
        """The kept or live prefix that shares most with `tokens`, and how much."""
        found = [(prefix, prefix.shared(tokens)) for prefix in (*reversed(self.prefixes), *live)]
        best = max(found, key=lambda pair: pair[1], default=None)
        if best is None or not best[1]:
            return None
        # A shared system prompt alone does not make a long conversation recently used.
        if best[0] in self.prefixes and 2 * best[1] >= len(best[0].tokens):
            self.prefixes.remove(best[0])
            self.prefixes.append(best[0])
        return best
