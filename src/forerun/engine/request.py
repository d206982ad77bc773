"""What a caller asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import RequestError
from forerun.sampling.grammar import Grammar
from forerun.sampling.params import SamplingParams, check_whole
from forerun.text.messages import Chat

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, chat messages or token ids


@dataclass(frozen=True, kw_only=True)
class Options(SamplingParams):
    """The keyword arguments of `Engine.generate`. None leaves the choice to the model's files."""

    max_tokens: int | None = None  # cut to what the context holds
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives to list for each token; 0 lists none
    system: str | None = None
    raw: bool = False  # complete the text as it is, without the chat template
    add_special_tokens: bool | None = None  # such as BOS. None adds them to raw text, not to a chat
    continue_final_message: bool = (
        False  # extend the assistant's last message, in place of a new one
    )
    template_args: Mapping[str, Any] | None = None
    prediction: str | None = None
    response_format: Mapping[str, Any] | None = None  # in OpenAI's form

    def __post_init__(self) -> None:
        """Refuses what is wrong for any model, so that a command need not load one first."""
        super().__post_init__()
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)
        for name in ("add_special_tokens", "continue_final_message"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise RequestError(f"{name} must be true or false, not {value!r:.40}", name)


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
    chat: Chat | None = None  # for a draft model that has a template of its own
    continues_text: bool = False  # the reply extends the prompt's text, so a leading space counts
    warnings: tuple[str, ...] = ()  # one line for each thing given that is not used as it was given
    choice: int = 0  # which of several replies to one seeded prompt this is
    gamma: int | None = None  # a fixed draft length in place of the engine's; 0 decodes plainly
