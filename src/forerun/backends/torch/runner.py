"""What the ways of running a pass have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from forerun.backends.interface import Segment, Taps
from forerun.backends.torch.cache import TorchCache
from forerun.backends.torch.network import Network, Scores


@dataclass
class Span:
    """A checked segment."""

    segment: Segment
    cache: TorchCache
    positions: list[int]
    state: Any = None  # which the cache takes over once the whole pass has succeeded

    @property
    def size(self) -> int:
        return len(self.positions)


class Runner:
    """One way to turn spans into calls of a network."""

    trees = False
    rollback = True

    def run(self, network: Network, spans: Sequence[Span], taps: Taps) -> Scores:
        """The logit rows of all spans, in order. Slots in use must be left as they are."""
        raise NotImplementedError


class PassCache(Cache):
    """What a model is given as its cache for one call over our slots.

    It has no `layers`, so a model that wants more of a cache than keys and values raises.
    """

    is_compileable = False
    is_sliding = is_linear = is_dummy = ()  # type: ignore[assignment]

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans

    def __bool__(self) -> bool:
        return True

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> Any:
        return self.append((layer_idx, 0), key_states), self.append((layer_idx, 1), value_states)

    def append(self, name: tuple[int, int], states: torch.Tensor) -> Any:
        """Write each span's part to its cache, and return all that attention is to read."""
        raise NotImplementedError


def logit_rows(spans: Sequence[Span], starts: Iterable[int]) -> list[int]:
    """Their places in a flattened batch, in which the spans begin at `starts`."""
    placed = zip(spans, starts, strict=False)
    return [start + row for span, start in placed for row in span.segment.logit_rows]


def join(parts: Sequence[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    states = {tap: torch.cat([part.states[tap] for part in parts]) for tap in parts[0].states}
    return Scores(torch.cat([part.logits for part in parts]), states)
