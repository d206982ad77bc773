"""What the ways of running a pass have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from transformers import Cache

from forerun.backends.interface import Segment, Taps
from forerun.backends.torch.cache import KeyValues, M, TorchCache
from forerun.backends.torch.network import Network, Scores


@dataclass
class Span(Generic[M]):
    """A checked segment. The cache takes over `memory` once the whole pass has succeeded."""

    segment: Segment
    cache: TorchCache[M]
    positions: list[int]
    memory: M

    @property
    def size(self) -> int:
        return len(self.positions)


class Runner(Generic[M]):
    """One way to turn spans into calls of a network."""

    trees = False
    rollback = True
    caveat: str | None = None  # what users are told at load, after the model's name

    def new_memory(self) -> M:
        raise NotImplementedError

    def run(self, network: Network, spans: Sequence[Span[M]], taps: Taps) -> Scores:
        """The logit rows of all spans, in order. Slots in use must be left as they are."""
        raise NotImplementedError


class PassCache(Cache):
    """What a model is given as its cache for one call over our memory.

    It has no `layers`, so a model that wants more of a cache than keys and values raises.
    """

    is_compileable = False
    is_sliding = is_linear = is_dummy = ()  # type: ignore[assignment]

    def __init__(self, spans: Sequence[Span[KeyValues]]) -> None:
        self.spans = spans

    def __bool__(self) -> bool:
        return True


def join(parts: Sequence[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    states = {tap: torch.cat([part.states[tap] for part in parts]) for tap in parts[0].states}
    return Scores(torch.cat([part.logits for part in parts]), states)
