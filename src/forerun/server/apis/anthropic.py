"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field

from forerun.engine.results import Ending
from forerun.errors import ContextError, ForerunError, RequestError
from forerun.parts import Content, Part, Thought, ToolCall
from forerun.requests.options import Options
from forerun.server.apis.blocks import BlockWriter, Item, Turns, response_format
from forerun.server.call import Call
from forerun.server.fields import LACKING, SAMPLING, TEMPLATE_ARGS, Body, Fields, Json, Many
from forerun.server.protocol import Api, Writer, error_status, new_id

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


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Request(Body):
    spellings: ClassVar = {
        **SAMPLING,
        **TEMPLATE_ARGS,
        "max_tokens": "max_tokens",
        "stop_sequences": "stop",
        "output_config.effort": "reasoning_effort",
        "output_config.format": "response_format",
        "output_format": "response_format",  # its older place
        "thinking.budget_tokens": "reasoning_budget",
    }
    lacking: ClassVar = {
        **LACKING,
        "mcp_servers": ([],),
        **dict.fromkeys(("container", "compaction", "thread", "prefill"), ()),
        **dict.fromkeys(("response_format", "stop"), ()),
    }

    messages: Many[Json] = Field(min_length=1)
    system: Any = ""
    stream: bool = False
    thinking: _Thinking | None = None
    tools: Many[Json] = Field([])
    tool_choice: _ToolChoice | None = None
    output_config: Fields | None = None
    cache_control: Any = None  # prefixes are kept anyway


def _read(call: Call) -> Writer:
    given, messages, options = _translate(call)
    call.prepare([messages], options)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
    return _Writer(call, given.stream, head | {"model": call.service.name})


def _count(call: Call) -> Writer:
    _, messages, options = _translate(call)
    return Writer(call, answer={"input_tokens": len(call.tokenize(messages, options))})


def _translate(call: Call) -> tuple[_Request, list[Json], Options]:
    given, options = call.read(_Request)
    _check_edits(call.body.get("context_management"))
    body, choice = Item(vars(given)), given.tool_choice or _ToolChoice(type="auto")
    messages, effort = _messages(body), options.reasoning_effort
    if given.thinking:
        effort = "none" if given.thinking.type == "disabled" else effort or "medium"
    last = messages[-1]
    options = replace(
        options,
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        tools=list(map(_tool, body.items("tools"))),
        tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        reasoning_format="separate",
        response_format=response_format(options.response_format),
    )
    return given, messages, options


def _check_edits(management: Any) -> None:
    """The chat template decides whether old thinking is kept. Other edits would change the chat."""
    if isinstance(management, dict) and management.get("edits"):
        for edit in Item(management, "context_management").items("edits"):
            if not str(edit.get("type")).startswith("clear_thinking"):
                raise edit.refusal("is not supported; shorten the messages yourself")


def _messages(body: Item) -> list[Json]:
    turns = Turns()
    if system := _HEADER.sub("", body.joined("system")):
        turns.say("system", system)
    for message in body.items("messages"):
        role, content = message.text("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise message.refusal(f"has the role {role!r:.40}; use user or assistant")
        if isinstance(content, str) or content == []:
            turns.say(role, content or "")
            continue
        for is_text, run in groupby(message.items("content"), lambda b: b.get("type") == "text"):
            if is_text:
                turns.say(role, "\n".join(block.text("text") for block in run))
            else:
                for block in run:
                    _add_block(turns, block)
    if not turns.messages:
        raise RequestError("messages has nothing to answer; send some text", "messages")
    return turns.messages


def _add_block(turns: Turns, block: Item) -> None:
    kind = block.get("type")
    if kind == "thinking":
        turns.think(block.text("thinking"))
    elif kind == "tool_use":
        turns.call(block.text("id"), block.text("name"), block.get("input") or {})
    elif kind == "tool_result":
        text = block.joined("content") if block.get("content") else ""
        turns.result(block.text("tool_use_id"), f"Error: {text}" if block.get("is_error") else text)
    elif kind != "redacted_thinking":  # which only Anthropic's models can read
        raise block.wrong_type("send only text, thinking, tool_use and tool_result")


def _tool(tool: Item) -> Json:
    if tool.get("type") not in (None, "custom"):  # one of Anthropic's own
        raise tool.wrong_type("send a tool with an input_schema in its place, and run it yourself")
    about = tool.get("description")
    if examples := tool.get("input_examples"):
        about = f"{about or ''}\nExamples of input: {json.dumps(examples, ensure_ascii=False)}"
    function = {"name": tool.get("name"), "description": about}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def error_form(error: ForerunError) -> Json:
    status = error_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Clients shorten the conversation when they see Anthropic's own words for this.
    message = f"prompt is too long: {error}" if isinstance(error, ContextError) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Writer(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def whole(self, replies: Sequence[Ending]) -> Json:
        content = list(map(_block, replies[0].parts))
        return self._answer | {"content": content, **_stop_reason(*replies), **_figures(*replies)}

    def opening(self) -> list[Json]:
        usage = {"input_tokens": len(self.requests[0].prompt_ids), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._answer | empty}]

    def closing(self, replies: Sequence[Ending]) -> list[Json]:
        delta = {"type": "message_delta", "delta": _stop_reason(*replies), **_figures(*replies)}
        return [*self._close(), delta, {"type": "message_stop"}]

    def _start(self, empty: Part) -> Iterator[Json]:
        yield self._event("start", content_block=_block(empty, signature=""))

    def _delta(self, part: Part) -> Json:
        if isinstance(part, ToolCall):
            delta = {"type": "input_json_delta", "partial_json": part.arguments}
        else:
            kind = _block(part)["type"]
            delta = {"type": f"{kind}_delta", kind: part.text}
        return self._event("delta", delta=delta)

    def _stop(self, whole: Part) -> Iterator[Json]:
        if isinstance(whole, Thought):
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}


def _block(part: Part, signature: str = _SIGNATURE) -> Json:
    if isinstance(part, Content):
        return {"type": "text", "text": part.text}
    if isinstance(part, Thought):
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    arguments = json.loads(part.arguments or "{}")
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}


def _stop_reason(ending: Ending) -> Json:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(ending.reply.finish_reason)
    if reason is None and ending.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _figures(ending: Ending) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those that were cached."""
    stats = ending.reply.stats
    usage = {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
    }
    return {"usage": usage, "stats": vars(stats)}


APIS = [Api("/messages", _read, error_form), Api("/messages/count_tokens", _count, error_form)]
