"""OpenAI's Responses API, without stored state: each request brings its whole conversation."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Literal

from forerun.engine.results import Event
from forerun.errors import ForerunError, RequestError
from forerun.parts import Content, Part, Thought, ToolCall
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.server.apis import openai
from forerun.server.apis.turns import Turns
from forerun.server.failures import error_status
from forerun.server.protocol import Api, Call, Finished, Json, NamedEvents, Service
from forerun.server.validation import (
    Fields,
    checked,
    objects,
    refusal,
    text_at,
    text_of,
    unknown,
    validate,
)

_SEND_ALL = "this server stores nothing; send the earlier turns in input"
_STATEFUL = {
    "previous_response_id": _SEND_ALL,
    "conversation": _SEND_ALL,
    "prompt": "this server stores no prompts; send the text as instructions",
}
_LACKING = {
    **openai.LACKING,
    "background": (False,),
    "context_management": ([],),
    "top_logprobs": (0,),
    "stop": ([],),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "response_format"), ()),
}
_TEXTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_THOUGHTS = {"reasoning_text": "text", "summary_text": "text"}
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}
_IN_TOOL = ("name", "description", "parameters")


class _Reasoning(Fields):
    effort: Any = None


class _Text(Fields):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Request(Fields):
    model: Any = None
    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = []  # noqa: RUF012  (pydantic copies defaults)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _read(body: Mapping[str, Any], service: Service) -> Call:
    for name in _STATEFUL.keys() & body.keys():
        raise refusal(name, f"is not supported, since {_STATEFUL[name]}")
    given = validate(_Request, body, _LACKING)
    text, effort = given.text or _Text(), given.reasoning and given.reasoning.effort
    if "message.output_text.logprobs" in given.include:
        raise refusal("include", "asks for log-probabilities, which only chat completions give")
    options = Options(
        **openai.sampling_options(body),
        max_tokens=checked("max_tokens", "max_output_tokens", given.max_output_tokens),
        tools=[_tool(tool, where) for where, tool in objects(given.tools, "tools")],
        tool_choice=_tool_choice(given.tool_choice),
        parallel_tool_calls=given.parallel_tool_calls,
        reasoning_effort=checked("reasoning_effort", "reasoning.effort", effort),
        reasoning_format="separate",
        response_format=_response_format(text.format),
        template_args=given.chat_template_kwargs,
    )
    settings = given.model_dump(include=_ECHOED) | {
        "reasoning": {"effort": effort, "summary": None}
    }
    settings["text"] = {"format": text.format or {"type": "text"}, "verbosity": text.verbosity}
    known = (*SAMPLING_OPTIONS, *_LACKING, *(["store"] if body.get("store") is False else ()))
    return Call(
        prompts=[_with_verbosity(_messages(given), text.verbosity, service.defaults.system)],
        options=options,
        writer=partial(_Writer, service.name, settings, given.stream),
        ignored=unknown(given, known),
    )


def _messages(given: _Request) -> list[Json]:
    turns = Turns()
    if given.instructions:
        turns.say("system", given.instructions)
    if isinstance(given.input, str):
        turns.say("user", given.input)
    for where, item in () if isinstance(given.input, str) else objects(given.input, "input"):
        kind = item.get("type") or "message"
        if kind == "message":
            turns.say(
                text_at(item, "role", where),
                text_of(item.get("content"), _TEXTS, f"{where}.content"),
            )
        elif kind == "reasoning":
            turns.think(text_of(item.get("content") or item.get("summary") or [], _THOUGHTS, where))
        elif kind == "function_call":
            turns.call(*(text_at(item, key, where) for key in ("call_id", "name", "arguments")))
        elif kind == "function_call_output":
            turns.result(
                text_at(item, "call_id", where),
                text_of(item.get("output"), _TEXTS, f"{where}.output"),
            )
        elif kind == "item_reference":
            raise refusal(where, f"refers to a stored item, but {_SEND_ALL}")
        else:
            raise refusal(
                where,
                f"has the type {kind!r:.40}; send messages, reasoning, and function calls "
                "and their outputs",
            )
    if not turns.messages:
        raise RequestError("input is empty; send a message", "input")
    return turns.messages


def _with_verbosity(
    messages: list[Json], verbosity: str | None, default_system: str | None
) -> list[Json]:
    """Open models have no such setting, so they are asked. The Agents SDK sends it by default."""
    if verbosity not in _VERBOSITY:
        return messages
    has_system = messages[0]["role"] == "system"
    texts = messages[0]["content"] if has_system else default_system, _VERBOSITY[verbosity]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *messages[has_system:]]


def _tool(tool: Json, where: str) -> Json:
    if tool.get("type") != "function":
        problem = (
            "is a hosted or custom tool; send a function tool in its place, and run it yourself"
        )
        raise refusal(where, f"has the type {tool.get('type')!r:.40}, which {problem}")
    return {"type": "function", "function": {key: tool.get(key) for key in _IN_TOOL}}


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") == "allowed_tools":
        tools = [
            _tool(tool, where) for where, tool in objects(choice.get("tools"), "tool_choice.tools")
        ]
        return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
    return _tool(choice, "tool_choice")


def _response_format(format: Json | None) -> Json | None:
    if format is None or format.get("type") != "json_schema":
        return format
    return {"type": "json_schema", "json_schema": {k: v for k, v in format.items() if k != "type"}}


class _Writer(NamedEvents):
    """Each run of one kind of part is an item. A whole answer has the items of the stream."""

    def __init__(
        self, model: str, settings: Json, stream: bool, requests: Sequence[Request]
    ) -> None:
        self.stream = stream
        sampling = requests[0].sampling
        self._response = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": sampling.temperature or 0,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **settings,
        }
        self._numbers = count()
        self._items: list[Json] = []  # that are done
        self._open: tuple[type[Part], str, list[str]] | None = None  # its kind, id and texts

    def whole(self, replies: Sequence[Finished]) -> Json:
        for part in replies[0][1].parts:
            list(self._add(part))
        response: Json = self.closing(replies)[-1]["response"]
        return response

    def opening(self) -> list[Json]:
        response = self._response | {"status": "in_progress", "output": []}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def events(self, index: int, event: Event) -> list[Json]:
        return [each for part in event.parts for each in self._add(part)]

    def closing(self, replies: Sequence[Finished]) -> list[Json]:
        ((reply, ending),) = replies
        stats, is_cut = reply.stats, reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        # Even an empty reply has a message, since clients look for one.
        events = [] if self._items or self._open else list(self._add(Content("")))
        events += self._close(status)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        }
        response = self._response | {"status": status, "output": self._items, "usage": usage}
        response |= {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "stats": vars(stats),
        }
        return [*events, self._event(status, response=response)]

    def failure(self, error: ForerunError) -> list[Json]:
        code = "invalid_prompt" if error_status(error) == 400 else "server_error"
        details = {"code": code, "message": str(error)}
        response = self._response | {"status": "failed", "output": self._items, "error": details}
        return [self._event("failed", response=response)]

    def _add(self, part: Part) -> Iterator[Json]:
        if self._open and self._open[0] is not type(part):
            yield from self._close("completed")
        if isinstance(part, ToolCall):
            yield from self._call(part)
            return
        if not self._open:
            self._open = type(part), _new_id("rs" if isinstance(part, Thought) else "msg"), []
            item, inner = self._text_item("in_progress")
            yield self._item_event("added", item | {"content": []})
            yield self._part_event("content_part.added", part=inner)
        self._open[2].append(part.text)
        yield self._text_event("delta", delta=part.text)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            item, inner = self._text_item(status)
            yield self._text_event("done", text=inner["text"])
            yield self._part_event("content_part.done", part=inner)
            yield self._item_event("done", item)
            self._items.append(item)
            self._open = None

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "status": "completed"}
        item |= {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
        yield self._event("function_call_arguments.delta", **place, delta=call.arguments)
        yield self._event(
            "function_call_arguments.done", **place, name=call.name, arguments=call.arguments
        )
        yield self._item_event("done", item)
        self._items.append(item)

    def _text_item(self, status: str) -> tuple[Json, Json]:
        """The open item, and its one part."""
        assert self._open
        kind, item_id, texts = self._open
        item: Json = {"type": "message", "role": "assistant"}
        part: Json = {"type": "output_text", "text": "".join(texts), "annotations": []}
        if kind is Thought:
            item, part = (
                {"type": "reasoning", "summary": []},
                {"type": "reasoning_text", "text": part["text"]},
            )
        return item | {"id": item_id, "status": status, "content": [part]}, part

    def _text_event(self, stage: str, **fields: object) -> Json:
        if self._open and self._open[0] is Thought:
            return self._part_event(f"reasoning_text.{stage}", **fields)
        return self._part_event(f"output_text.{stage}", **fields, logprobs=[])

    def _part_event(self, kind: str, **fields: object) -> Json:
        assert self._open
        place = {"item_id": self._open[1], "output_index": len(self._items), "content_index": 0}
        return self._event(kind, **place, **fields)

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self._items), item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


APIS = [Api("/responses", _read)]
