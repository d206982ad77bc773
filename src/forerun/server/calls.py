"""From the fields of an OpenAI request to the engine's prompts and options.

Types and the server's limits are checked here. The engine checks values and messages.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forerun.engine.request import Options, Prompt
from forerun.errors import RequestError
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.server.limits import Limits
from forerun.server.notices import MAX_NAMED
from forerun.text.messages import check_unicode

# Fields that would change the reply and that we lack, each with the values that change nothing.
# A field that is not known at all is ignored, and the client is told.
_LACKING: Mapping[str, tuple[object, ...]] = {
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


@dataclass(frozen=True, kw_only=True)
class Call:
    """One HTTP request: `n` replies to each of its prompts."""

    prompts: list[Prompt]
    options: Options
    n: int
    stream: bool
    include_usage: bool
    echo: bool = False
    ignored: list[str]  # the names of fields that have no effect

    @property
    def has_schema(self) -> bool:
        wanted = self.options.response_format or {}
        return wanted.get("type") == "json_schema" or "schema" in wanted


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Fields):
    include_usage: bool | None = None


class _Common(_Fields):
    """The sampling options are among the extra fields, since `Options` checks them."""

    model: Any = None  # every name is served by the one model
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    add_special_tokens: bool | None = None
    logit_bias: dict[str, float] = {}  # JSON spells its token ids as text
    stop: Any = []
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prediction: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None


class _Chat(_Common):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: Any = None


class _Completion(_Common):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None


_Kind = TypeVar("_Kind", bound=_Common)


def chat_call(body: Mapping[str, Any], limits: Limits) -> Call:
    fields = _validate(_Chat, body)
    if not all(isinstance(message, dict) for message in fields.messages):
        raise RequestError("messages must be a list of objects with role and content", "messages")
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if fields.add_generation_prompt not in (None, not fields.continue_final_message):
        raise RequestError(
            "add_generation_prompt must be the opposite of continue_final_message; leave it out",
            "add_generation_prompt",
        )
    return _call(
        fields,
        [fields.messages],
        limits,
        logprobs=fields.top_logprobs if fields.logprobs else None,
        template_args=fields.chat_template_kwargs,
        continue_final_message=fields.continue_final_message,
    )


def completion_call(body: Mapping[str, Any], limits: Limits) -> Call:
    if body.get("logprobs") is False:  # clients that share one body between both endpoints
        body = {**body, "logprobs": None}
    fields = _validate(_Completion, body)
    if fields.best_of not in (None, 1, fields.n):
        raise RequestError("best_of is not supported; ask for n replies and pick one", "best_of")
    if fields.echo and fields.logprobs is not None:
        raise RequestError("echo is not supported with logprobs; leave one of them out", "echo")
    prompts = _prompts(fields.prompt)
    return _call(fields, prompts, limits, logprobs=fields.logprobs, raw=True, echo=fields.echo)


def _validate(kind: type[_Kind], body: Mapping[str, Any]) -> _Kind:
    for name, harmless in _LACKING.items():
        if name in body and name not in kind.model_fields and body[name] not in harmless:
            raise RequestError(f"{name} is not supported by this server; leave it out", name)
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = str(first["loc"][0]) if first["loc"] else None
        raise RequestError(f"{field or 'a field'} is not valid: {first['msg']}", field) from None


def _call(
    fields: _Common,
    prompts: list[Prompt],
    limits: Limits,
    *,
    echo: bool = False,
    **route_options: Any,
) -> Call:
    if fields.n * len(prompts) > limits.choices:
        raise RequestError(
            f"n times the number of prompts is over the limit of {limits.choices} replies; "
            "send several requests",
            "n" if fields.n > 1 else "prompt",
        )
    given = {name: value for name, value in fields if value is not None}
    values, ignored = {}, []
    for option in ("max_tokens", *SAMPLING_OPTIONS):
        names = [name for name in _SPELLINGS.get(option, (option,)) if name in given]
        if names:
            values[option] = _checked(option, names[0], given[names[0]])
            ignored += [name for name in names if given[name] != given[names[0]]]
    options = Options(
        **values,
        stop=_stops(fields.stop, limits),
        add_special_tokens=fields.add_special_tokens,
        prediction=_prediction(fields.prediction),
        response_format=fields.response_format,
        **route_options,
    )
    return Call(
        prompts=prompts,
        options=options,
        n=fields.n,
        stream=fields.stream,
        include_usage=bool(fields.stream_options.include_usage),
        echo=echo,
        ignored=[*ignored, *islice(_unknown(fields), MAX_NAMED + 1)],
    )


def _checked(option: str, name: str, value: Any) -> Any:
    """The value of an option that the client spelled `name`, which is what an error calls it."""
    if option == "logit_bias":
        return _logit_bias(value)
    if value in _UNSET.get(name, ()):
        return None
    try:
        Options(**{option: value})
    except RequestError as error:
        raise RequestError(str(error).replace(option, name, 1), name) from None
    return value


def _unknown(fields: _Common) -> Iterator[str]:
    known = {*SAMPLING_OPTIONS, *_LACKING, *chain(*_SPELLINGS.values())}
    yield from (name for name in fields.model_extra or () if name not in known)
    yield from (f"stream_options.{name}" for name in fields.stream_options.model_extra or ())
    for name in fields.prediction or ():
        if name not in ("type", "content"):
            yield f"prediction.{name}"


def _prompts(prompt: Any) -> list[Prompt]:
    def is_one(value: object) -> bool:
        if isinstance(value, list):
            return all(type(token) is int for token in value)
        return isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")


def _logit_bias(bias: Mapping[str, float]) -> dict[int, float] | None:
    try:
        return {int(token): value for token, value in bias.items()} or None
    except ValueError:
        raise RequestError("logit_bias must have token ids as its keys", "logit_bias") from None


def _stops(stop: object, limits: Limits) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or not all(isinstance(text, str) for text in stops):
        raise RequestError("stop must be a string or a list of strings", "stop")
    if len(stops) > limits.stops or any(len(text) > limits.stop_chars for text in stops):
        raise RequestError(
            f"stop is limited to {limits.stops} strings of {limits.stop_chars} characters", "stop"
        )
    check_unicode("".join(stops), "stop")
    return stops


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
