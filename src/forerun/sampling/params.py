"""The sampling options, each declared once: its type, its range and its help.

The keyword arguments, the command-line flags and the server's fields are all made from these.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

from forerun.errors import RequestError

_Check = Callable[[str, Any], None]  # raises RequestError for a bad value of the option so named


def is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_whole(name: str, value: int, low: int, high: int | None = None) -> None:
    if not is_whole(value) or value < low or (high is not None and value > high):
        allowed = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise RequestError(f"{name} must be a whole number {allowed}, not {value!r:.40}", name)


def _is_within(value: float, low: float, high: float) -> bool:
    number: object = value
    return isinstance(number, Real) and not isinstance(number, bool) and low <= value <= high


def _whole(low: int, high: int | None = None) -> _Check:
    return partial(check_whole, low=low, high=high)


def _number(low: float, high: float) -> _Check:
    def check(name: str, value: Any) -> None:
        if not _is_within(value, low, high):
            raise RequestError(
                f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}", name
            )

    return check


def _check_biases(name: str, biases: Any) -> None:
    if not isinstance(biases, Mapping) or not all(
        is_whole(token) and (_is_within(bias, -100, 100) or bias == -math.inf)
        for token, bias in biases.items()
    ):
        raise RequestError(f"{name} must map token ids to numbers from -100 to 100, or -inf", name)


def _option(check: _Check, metavar: str, help: str) -> Any:
    return field(default=None, metadata={"check": check, "metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """An option that is None was not given. With none given, decoding is greedy."""

    temperature: float | None = _option(
        _number(0, 1e6), "T", "0 is greedy: the default, unless the model samples."
    )
    top_k: int | None = _option(_whole(-1), "K", "Sample from the K likeliest tokens. 0 is off.")
    top_p: float | None = _option(
        _number(0, 1), "P", "Sample from the likeliest tokens that together hold P."
    )
    min_p: float | None = _option(
        _number(0, 1), "P", "Drop tokens less than P times as likely as the likeliest."
    )
    # On tokens of the prompt and the reply, as in transformers.
    repetition_penalty: float | None = _option(
        _number(0.01, 100), "X", "Above 1, discourages tokens already seen."
    )
    # These two are on tokens of the reply only, as in OpenAI's API.
    presence_penalty: float | None = _option(
        _number(-100, 100), "X", "Taken off the logit of each token in the reply."
    )
    frequency_penalty: float | None = _option(
        _number(-100, 100), "X", "The same, for each time that it occurs."
    )
    logit_bias: Mapping[int, float] | None = _option(
        _check_biases, "ID=BIAS", "Add to a token's logit. Repeatable."
    )
    seed: int | None = _option(_whole(-(2**63), 2**64 - 1), "N", "Makes sampling repeatable.")

    def __post_init__(self) -> None:
        for option in fields(SamplingParams):
            if (value := getattr(self, option.name)) is not None:
                option.metadata["check"](option.name, value)

    def over(self, defaults: "SamplingParams") -> "SamplingParams":
        """`defaults`, with the options that were given here in place of its own."""
        given = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        return replace(defaults, **{k: v for k, v in given.items() if v is not None})


SAMPLING_OPTIONS = tuple(option.name for option in fields(SamplingParams))
