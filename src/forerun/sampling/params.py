"""The sampling options. One that is declared here is a flag, a keyword and a request field."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from forerun.declared import Bounds, Declared, is_whole, number, option, whole

_ADDED = number(-100, 100)  # to a logit
_BIASES = Bounds(
    lambda biases: (
        isinstance(biases, Mapping)
        and all(is_whole(t) and (_ADDED.holds(b) or b == -math.inf) for t, b in biases.items())
    ),
    "a mapping from token ids to numbers from -100 to 100, or -inf",
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Declared):
    """An option that is None was not given. With none given, decoding is greedy."""

    temperature: float | None = option("How freely to sample. 0 is greedy.", number(0, 1e6), "T")
    top_k: int | None = option("Sample from the K likeliest tokens. 0 is off.", whole(-1), "K")
    top_p: float | None = option(
        "Sample from the likeliest tokens that together hold P.", number(0, 1), "P"
    )
    min_p: float | None = option(
        "Drop tokens less than P times as likely as the likeliest.", number(0, 1), "P"
    )
    repetition_penalty: float | None = option(
        "Above 1, discourages the tokens of the prompt and the reply.", number(0.01, 100), "X"
    )
    presence_penalty: float | None = option(
        "Taken off the logit of each token in the reply.", _ADDED, "X"
    )
    frequency_penalty: float | None = option(
        "Taken off a token's logit for each time that it is in the reply.", _ADDED, "X"
    )
    logit_bias: Mapping[int, float] | None = option("Added to a token's logit.", _BIASES, "ID=BIAS")
    seed: int | None = option("Makes sampling repeatable.", whole(-(2**63), 2**64 - 1), "N")

    def over(self, defaults: "SamplingParams") -> "SamplingParams":
        """`defaults`, with the options that were given here in place of its own."""
        given = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        return replace(defaults, **{k: v for k, v in given.items() if v is not None})


SAMPLING_OPTIONS = tuple(each.name for each in fields(SamplingParams))
