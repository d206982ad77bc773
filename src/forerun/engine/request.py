"""What a caller asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.sampling.grammar import Grammar
from forerun.sampling.params import SamplingParams

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, chat messages or token ids


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Engine.generate`. None leaves the choice to the model's files."""

    max_tokens: int | None = None  # cut to what the context holds
    temperature: float | None = None
    top_k: int | None = None  # 0 or -1 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives to list for each token; 0 lists none
    system: str | None = None
    raw: bool = False  # complete the text as it is, without the chat template
    template_args: Mapping[str, Any] | None = None
    prediction: str | None = None
    response_format: Mapping[str, Any] | None = None  # in OpenAI's form


@dataclass(frozen=True, kw_only=True)
class Request:
    """A checked and tokenised request. It holds no state, so it can be submitted many times."""

    prompt_ids: tuple[int, ...]
    max_tokens: int
    sampling: SamplingParams
    eos_ids: frozenset[int]
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    prediction_ids: tuple[int, ...] = ()
    grammar: Grammar | None = None
    continues_text: bool = False  # the reply extends the prompt's text, so a leading space counts
    choice: int = 0  # which of several replies to one seeded prompt this is
    gamma: int | None = None  # a fixed draft length in place of the engine's; 0 decodes plainly
