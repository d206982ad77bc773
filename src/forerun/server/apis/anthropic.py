"""Anthropic's Messages API."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from forerun.engine.results import Event
from forerun.errors import ContextError, ForerunError
from forerun.parts import Content, Part, Thought, ToolCall
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.server.apis import openai
from forerun.server.apis.turns import Turns
from forerun.server.defaults import with_defaults
from forerun.server.failures import error_status
from forerun.server.protocol import Api, Call, Finished, Json, NamedEvents, Service, answered
from forerun.server.validation import (
    Fields,
    checked,
    objects,
    refusal,
    stops,
    text_at,
    text_of,
    unknown,
    validate,
)

_LACKING = {
    **openai.LACKING,
    "mcp_servers": ([],),
    **dict.fromkeys(
        ("container", "compaction", "thread", "prefill", "response_format", "stop"), ()
    ),
}
_TEXTS = {"text": "text"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Claude Code opens its system prompt with a line for Anthropic's servers that changes with each
# request. Left in, it would keep every turn from reusing the one before.
_HEADER = re.compile(r"\A\s*x-anthropic-[\w-]+:.*\n*")
_SIGNATURE = "unsigned"  # clients send thinking back only if it has one


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Fields):
    effort: Any = None
    format: dict[str, Any] | None = None


class _Request(Fields):
    model: Any = None
    messages: list[Any] = Field(min_length=1)
    system: Any = ""
    max_tokens: int | None = None
    stop_sequences: Any = None
    stream: bool = False
    thinking: _Thinking | None = None
    tools: list[dict[str, Any]] = []  # noqa: RUF012  (pydantic copies defaults)
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # its older place
    chat_template_kwargs: dict[str, Any] | None = None


def _read(body: Mapping[str, Any], service: Service) -> Call:
    given = validate(_Request, body, _LACKING)
    _check_edits(body.get("context_management"))
    messages, choice = _messages(given), given.tool_choice or _ToolChoice(type="auto")
    config, thinking = given.output_config or _OutputConfig(), given.thinking
    effort = checked("reasoning_effort", "output_config.effort", config.effort)
    if thinking:
        effort = "none" if thinking.type == "disabled" else effort or "medium"
    wanted, last = config.format or given.output_format, messages[-1]
    options = Options(
        **openai.sampling_options(body),
        max_tokens=given.max_tokens,
        stop=stops(given.stop_sequences, service.limits, "stop_sequences"),
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        tools=[_tool(tool, where) for where, tool in objects(given.tools, "tools")],
        tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        reasoning_budget=checked(
            "reasoning_budget", "thinking.budget_tokens", thinking and thinking.budget_tokens
        ),
        reasoning_format="separate",
        response_format=wanted
        and {"type": wanted.get("type"), "json_schema": {"schema": wanted.get("schema")}},
        template_args=given.chat_template_kwargs,
    )
    return Call(
        prompts=[messages],
        options=options,
        writer=partial(_Writer, service.name, given.stream),
        ignored=unknown(given, (*SAMPLING_OPTIONS, *_LACKING, "cache_control")),
    )


def _count(body: Mapping[str, Any], service: Service) -> Call:
    call = _read(body, service)
    (prompt,) = call.prompts
    ids = service.runtime.tokenize(prompt, with_defaults(call.options, service.defaults, prompt))
    return answered({"input_tokens": len(ids)}, call.ignored)


def _check_edits(management: Any) -> None:
    """The chat template decides whether old thinking is kept. Other edits would change the chat."""
    edits = management.get("edits") if isinstance(management, dict) else None
    for where, edit in objects(edits or [], "context_management.edits"):
        if not str(edit.get("type")).startswith("clear_thinking"):
            raise refusal(where, "is not supported; shorten the messages yourself")


def _messages(given: _Request) -> list[Json]:
    turns = Turns()
    if system := _HEADER.sub("", text_of(given.system, _TEXTS, "system")):
        turns.say("system", system)
    for where, message in objects(given.messages, "messages"):
        role, content = text_at(message, "role", where), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise refusal(where, f"has the role {role!r:.40}; use user or assistant")
        if isinstance(content, str) or content == []:
            content = [{"type": "text", "text": content or ""}]
        blocks = objects(content, f"{where}.content")
        for is_text, run in groupby(blocks, lambda pair: pair[1].get("type") == "text"):
            if is_text:
                turns.say(role, "\n".join(text_at(block, "text", place) for place, block in run))
            else:
                for place, block in run:
                    _add_block(turns, block, place)
    if not turns.messages:
        raise refusal("messages", "has nothing to answer; send some text")
    return turns.messages


def _add_block(turns: Turns, block: Json, where: str) -> None:
    kind = block.get("type")
    if kind == "thinking":
        turns.think(text_at(block, "thinking", where))
    elif kind == "tool_use":
        turns.call(
            text_at(block, "id", where), text_at(block, "name", where), block.get("input") or {}
        )
    elif kind == "tool_result":
        text = text_of(block.get("content") or "", _TEXTS, f"{where}.content")
        turns.result(
            text_at(block, "tool_use_id", where),
            f"Error: {text}" if block.get("is_error") else text,
        )
    elif kind != "redacted_thinking":  # which only Anthropic's models can read
        raise refusal(
            where, f"has the type {kind!r:.40}; send only text, thinking, tool_use and tool_result"
        )


def _tool(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        problem = "is one of Anthropic's own; send a tool with an input_schema, and run it yourself"
        raise refusal(where, f"has the type {tool['type']!r:.40}, which {problem}")
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        description = (
            f"{description or ''}\nExamples of input: {json.dumps(examples, ensure_ascii=False)}"
        )
    function = {
        "name": tool.get("name"),
        "description": description,
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function}


def error_form(error: ForerunError) -> Json:
    status = error_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Clients shorten the conversation when they see Anthropic's own words for this.
    message = f"prompt is too long: {error}" if isinstance(error, ContextError) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Writer(NamedEvents):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: str, stream: bool, requests: Sequence[Request]) -> None:
        self.stream = stream
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._prompt_tokens = len(requests[0].prompt_ids)
        self._index = 0  # of the block that is open, or else of the next
        self._open: type[Part] | None = None

    def whole(self, replies: Sequence[Finished]) -> Json:
        content = list(map(_block, replies[0][1].parts))
        return self._head | {"content": content, **_stop(*replies), **_figures(*replies)}

    def opening(self) -> list[Json]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | empty}]

    def events(self, index: int, event: Event) -> list[Json]:
        return [each for part in event.parts for each in self._add(part)]

    def closing(self, replies: Sequence[Finished]) -> list[Json]:
        delta = {"type": "message_delta", "delta": _stop(*replies), **_figures(*replies)}
        return [*self._close(), delta, {"type": "message_stop"}]

    def failure(self, error: ForerunError) -> list[Json]:
        return [error_form(error)]

    def _add(self, part: Part) -> Iterator[Json]:
        if self._open is not type(part):
            yield from self._close()
            self._open = type(part)
            empty: Json = {"text": "", "thinking": "", "signature": "", "input": {}}
            block = {key: empty.get(key, value) for key, value in _block(part).items()}
            yield self._event("start", content_block=block)
        if isinstance(part, ToolCall):
            yield self._delta("input_json_delta", partial_json=part.arguments)
            yield from self._close()
        elif isinstance(part, Thought):
            yield self._delta("thinking_delta", thinking=part.text)
        else:
            yield self._delta("text_delta", text=part.text)

    def _close(self) -> Iterator[Json]:
        if self._open is Thought:
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            yield self._event("stop")
            self._index, self._open = self._index + 1, None

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": kind, **fields})

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}


def _block(part: Part) -> Json:
    if isinstance(part, Content):
        return {"type": "text", "text": part.text}
    if isinstance(part, Thought):
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {
        "type": "tool_use",
        "id": part.id,
        "name": part.name,
        "input": json.loads(part.arguments),
    }


def _stop(finished: Finished) -> Json:
    reply, ending = finished
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(reply.finish_reason)
    if reason is None and ending.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _figures(finished: Finished) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those that were cached."""
    stats = finished[0].stats
    usage = {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
    }
    return {"usage": usage, "stats": vars(stats)}


APIS = [Api("/messages", _read, error_form), Api("/messages/count_tokens", _count, error_form)]
