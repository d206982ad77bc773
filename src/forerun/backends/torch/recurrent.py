"""Recurrent and hybrid models, over their own kind of cache, which cannot be rolled back.

So they get no drafts and reuse no prefix, and their attention layers copy the past at each step.
"""

from collections.abc import Sequence

import torch

from forerun.backends.interface import Taps
from forerun.backends.torch.network import Network, Scores
from forerun.backends.torch.runner import Runner, Span, join


class RecurrentRunner(Runner):
    rollback = False

    def __init__(self, network: Network, *, resumes: bool) -> None:
        """Without `resumes`, the model can continue from a state only one token at a time."""
        if resumes and _forgets_state(network):
            raise TypeError("the model scans several tokens from an empty state")
        self._resumes = resumes

    def run(self, network: Network, spans: Sequence[Span], taps: Taps) -> Scores:
        parts = []
        for span in spans:
            cache = span.cache.scratch_state()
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
            span.state = cache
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
