"""What the drafters that have a `DraftSpec` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.drafts.network import Network
from forerun.drafters.interface import Drafter, Footprint, State
from forerun.drafters.tapped.clusters import ClusteredLayer
from forerun.drafters.tapped.shortlist import OutputLayer, Scores, Shortlist
from forerun.models.drafts.spec import DraftSpec

Spec = TypeVar("Spec", bound=DraftSpec)


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A drafter's weights, loaded."""

    description: str
    network: Network
    embeddings: Callable[[Sequence[int]], Floats]
    output: OutputLayer | ClusteredLayer
    footprint: Footprint


class TappedDrafter(Drafter[State], Generic[Spec, State]):
    def __init__(self, spec: Spec, parts: Parts) -> None:
        self.name = spec.kind
        self.taps = spec.taps
        self.footprint = parts.footprint
        self.spec = spec
        self.network = parts.network
        self._parts = parts

    def describe(self) -> str:
        return self._parts.description

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._parts.embeddings(tokens) * np.float32(self.spec.embedding_multiplier)

    def scores(self, states: Floats, shortlists: Sequence[Shortlist]) -> list[Scores]:
        multiplier, cap = self.spec.logit_multiplier, self.spec.logit_softcap
        scores = self._parts.output.scores(states, shortlists)
        if multiplier != 1:
            scores = [Scores(ids, logits * multiplier) for ids, logits in scores]
        return (
            [Scores(ids, cap * np.tanh(logits / cap)) for ids, logits in scores] if cap else scores
        )
