"""Recurrent and hybrid models, over their own kind of cache, which cannot be rolled back."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from forerun.backends.interface import Taps
from forerun.backends.torch.network import Network, Scores
from forerun.backends.torch.runner import Runner, Span, join


@dataclass(frozen=True)
class State:
    cache: Any = None  # the model makes it in its first pass

    def move(self, slots: Sequence[int], start: int) -> NoReturn:
        raise ValueError("a recurrent state cannot be rolled back")

    def copy(self, length: int) -> NoReturn:
        raise ValueError("a recurrent state cannot be forked")

    def bytes_per_token(self) -> int:
        return sum(states[..., :1, :].nbytes for states in self._keys_and_values())

    def scratch(self) -> Any:
        """A cache for a pass to change. Keys and values are replaced, never written, so shared."""
        return copy.deepcopy(self.cache, {id(states): states for states in self._keys_and_values()})

    def _keys_and_values(self) -> list[torch.Tensor]:
        found = [
            getattr(layer, name, None)
            for layer in getattr(self.cache, "layers", ())
            for name in ("keys", "values")
        ]
        return [states for states in found if isinstance(states, torch.Tensor) and states.ndim > 1]


class RecurrentRunner(Runner[State]):
    rollback = False

    def __init__(self, network: Network, *, resumes: bool) -> None:
        """Without `resumes`, the model can continue from a state only one token at a time."""
        if resumes and _forgets_state(network):
            raise TypeError("the model scans several tokens from an empty state")
        self._resumes = resumes

    def new_memory(self) -> State:
        return State()

    def run(self, network: Network, spans: Sequence[Span[State]], taps: Taps) -> Scores:
        parts = []
        for span in spans:
            cache = span.memory.scratch()
            step = span.size if self._resumes or cache is None else 1
            for at in range(0, span.size, step):
                scores, cache = network(
                    [list(span.segment.tokens)[at : at + step]],
                    [row - at for row in span.segment.logit_rows if at <= row < at + step],
                    cache=cache,
                    positions=[span.positions[at : at + step]],
                    taps=taps,
                )
                parts.append(scores)
            span.memory = State(cache)
        return join(parts)


@torch.inference_mode()
def _forgets_state(network: Network) -> bool:
    """Mamba does. In half precision that can pass for rounding, so see whether a NaN carries on."""
    _, cache = network([[0, 0]], [], positions=[[0, 1]])
    states = [
        state
        for layer in getattr(cache, "layers", ())
        for state in getattr(layer, "recurrent_states", {}).values()
        if state is not None
    ]
    if not states:
        return False
    for state in states:
        state.fill_(torch.nan)
    scores, _ = network([[0, 0]], [1], cache=cache, positions=[[2, 3]])
    return not scores.logits.isnan().any()
