"""From the fields of an OpenAI request to the engine's prompts and options.

Types and the server's limits are checked here. The engine checks values and messages.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forerun.engine.request import Options, Prompt
from forerun.errors import RequestError
from forerun.server.limits import Limits
from forerun.text.messages import check_unicode

# Fields that would change the reply and that we lack, each with the values that change nothing.
# A field that is not known at all is taken to be harmless.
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
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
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


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Fields):
    include_usage: bool | None = None


class _Common(_Fields):
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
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
    return _call(
        fields,
        [fields.messages],
        limits,
        logprobs=fields.top_logprobs if fields.logprobs else None,
        template_args=fields.chat_template_kwargs,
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
        if name in body and body[name] not in harmless:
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
    logprobs: int | None,
    template_args: Mapping[str, Any] | None = None,
    raw: bool = False,
    echo: bool = False,
) -> Call:
    if fields.n * len(prompts) > limits.choices:
        raise RequestError(
            f"n times the number of prompts is over the limit of {limits.choices} replies; "
            "send several requests",
            "n" if fields.n > 1 else "prompt",
        )
    options = Options(
        max_tokens=fields.max_completion_tokens or fields.max_tokens,
        temperature=fields.temperature,
        top_k=fields.top_k,
        top_p=fields.top_p,
        min_p=fields.min_p,
        repetition_penalty=fields.repetition_penalty,
        presence_penalty=fields.presence_penalty,
        frequency_penalty=fields.frequency_penalty,
        logit_bias=_logit_bias(fields.logit_bias),
        seed=fields.seed,
        stop=_stops(fields.stop, limits),
        logprobs=logprobs,
        raw=raw,
        template_args=template_args,
        prediction=_prediction(fields.prediction),
        response_format=fields.response_format,
    )
    return Call(
        prompts=prompts,
        options=options,
        n=fields.n,
        stream=fields.stream,
        include_usage=bool(fields.stream_options.include_usage),
        echo=echo,
    )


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
