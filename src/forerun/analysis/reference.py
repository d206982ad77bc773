"""What the target says by itself, with the decoding loop left out."""

from collections.abc import Sequence

import numpy as np

from forerun.arrays import Floats
from forerun.backends.interface import Model, chain
from forerun.backends.prefill import prefill
from forerun.engine.sequence import TokenSequence
from forerun.requests.request import Request
from forerun.sampling.sampler import Sampler

# How far the torch back end's rounding may move a logit, as a share of the largest: two to four
# steps of a 16-bit format. SmolLM2-135M needs up to 2^-7 in bf16, and 2^-20 in f32.
_ROUNDING = {"f32": 2**-16, "f16": 2**-9}
_COARSEST = 2**-6
# A random nudge moves two given logits in given ways once in four, so this many try every pair.
_NUDGES = 48


class Reference:
    """The target's view of the replies to one request. Use it only while the engine is idle."""

    def __init__(self, target: Model, request: Request) -> None:
        self._target, self._request = target, request
        self._cache = target.new_cache()
        prefill(target, self._cache, request.prompt_ids[:-1])

    def logits(self, reply: Sequence[int]) -> Floats:
        """The logits of the token after the prompt and `reply`."""
        tokens = [self._request.prompt_ids[-1], *reply]
        logits = self._target.forward([chain(self._cache, tokens, [len(reply)])]).logits
        self._cache.truncate(len(self._cache))
        return np.array(logits[0])

    def sampler(self, reply: Sequence[int]) -> Sampler:
        """The request's sampler, as it stands after `reply`."""
        sampler = TokenSequence(self._request).context.sampler
        for token in reply:
            sampler.push(token)
        return sampler

    def nearby(self, logits: Floats) -> list[Floats]:
        """Logits that a pass of another shape might round to; none on the native back end."""
        info = self._target.info
        if info.backend == "native":
            return []
        largest = abs(logits[np.isfinite(logits)]).max()
        step = np.float32(largest * _ROUNDING.get(info.dtype, _COARSEST))
        raised = np.random.default_rng(0).integers(2, size=(_NUDGES, len(logits)), dtype=bool)
        return list(logits + np.where(raised, step, -step))
