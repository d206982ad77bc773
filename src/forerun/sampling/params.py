"""The sampling options of one request, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real

from forerun.errors import RequestError

_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults are greedy decoding with every filter off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the reply, as in transformers
    presence_penalty: float = 0.0  # on tokens of the reply, as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not _is_within(value := getattr(self, name), low, high):
                raise RequestError(
                    f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}", name
                )
        check_whole("top_k", self.top_k, -1)
        if self.seed is not None:
            check_whole("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.logit_bias, Mapping) or not all(
            is_whole(token) and (_is_within(bias, -100, 100) or bias == -math.inf)
            for token, bias in self.logit_bias.items()
        ):
            raise RequestError(
                "logit_bias must map token ids to numbers from -100 to 100, or -inf", "logit_bias"
            )


def is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_whole(name: str, value: int, low: int, high: int | None = None) -> None:
    if not is_whole(value) or value < low or (high is not None and value > high):
        allowed = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise RequestError(f"{name} must be a whole number {allowed}, not {value!r:.40}", name)


def _is_within(value: float, low: float, high: float) -> bool:
    number: object = value
    return isinstance(number, Real) and not isinstance(number, bool) and low <= value <= high
