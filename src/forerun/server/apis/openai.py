"""The fields that OpenAI's chat and text completions share."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from pydantic import Field

from forerun.errors import RequestError, check_unicode
from forerun.requests.options import Options, Prompt
from forerun.requests.request import Request
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.server.limits import Limits
from forerun.server.notices import MAX_NAMED
from forerun.server.protocol import Call, Writer
from forerun.server.validation import Fields, Lacking, checked, stops, unknown

# A route that has one of these fields takes it.
LACKING: Lacking = {
    # OpenAI's
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": ([], ["text"]),
    "moderation": (),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
    # Those of other servers, which their clients send
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}

# Options with several spellings, of which the first that is given wins. The last are llama.cpp's.
_SPELLINGS: Mapping[str, tuple[str, ...]] = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
}
# How llama.cpp's clients ask for no seed, and for no limit but the context.
_UNSET: Mapping[str, tuple[int, ...]] = {
    "seed": (-1,),
    "max_completion_tokens": (-1,),
    "max_tokens": (-1,),
    "n_predict": (-1, -2),
}


class Framing(NamedTuple):
    n: int
    stream: bool
    include_usage: bool


class _StreamOptions(Fields):
    include_usage: bool | None = None


class Common(Fields):
    """The sampling options are among the extra fields, since `Options` checks them."""

    model: Any = None  # every name is served by the one model
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    add_special_tokens: bool | None = None
    stop: Any = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    prediction: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None


def framing(given: Common) -> Framing:
    return Framing(
        given.n, given.stream, bool(given.stream_options and given.stream_options.include_usage)
    )


def call(
    given: Common,
    prompts: list[Prompt],
    limits: Limits,
    writer: Callable[[Sequence[Request]], Writer],
    **route_options: Any,
) -> Call:
    if given.n * len(prompts) > limits.choices:
        raise RequestError(
            f"n times the number of prompts is over the limit of {limits.choices} replies; "
            "send several requests",
            "n" if given.n > 1 else "prompt",
        )
    values = {name: value for name, value in given if value is not None}
    options = Options(
        **sampling_options(values, "max_tokens"),
        stop=stops(given.stop, limits),
        add_special_tokens=given.add_special_tokens,
        prediction=_prediction(given.prediction),
        response_format=given.response_format,
        **route_options,
    )
    spelled = ([name for name in names if name in values] for names in _SPELLINGS.values())
    ignored = [name for names in spelled for name in names if values[name] != values[names[0]]]
    ignored += unknown(given, {*SAMPLING_OPTIONS, *LACKING, *chain(*_SPELLINGS.values())})
    extra = (name for name in given.prediction or () if name not in ("type", "content"))
    ignored += (f"prediction.{name}" for name in islice(extra, MAX_NAMED + 1))
    return Call(prompts=prompts, options=options, n=given.n, writer=writer, ignored=ignored)


def sampling_options(body: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Every route takes these, whether or not its own specification has them."""
    options = {}
    for option in (*others, *SAMPLING_OPTIONS):
        name = next((name for name in _SPELLINGS.get(option, (option,)) if name in body), None)
        if name == "logit_bias":
            options[option] = _logit_bias(body[name])
        elif name and body[name] not in _UNSET.get(name, ()):
            options[option] = checked(option, name, body[name])
    return options


def _logit_bias(bias: Any) -> dict[int, Any] | None:
    """JSON spells its token ids as text."""
    try:
        return {int(token): value for token, value in bias.items()} or None
    except (AttributeError, ValueError):
        raise RequestError("logit_bias must have token ids as its keys", "logit_bias") from None


def _prediction(prediction: Mapping[str, Any] | None) -> str | None:
    if prediction is None:
        return None
    content: Any = prediction.get("content") if prediction.get("type") == "content" else None
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(
            "prediction must have type 'content', and a string or text parts as its content",
            "prediction",
        )
    check_unicode(content, "prediction")
    return content
