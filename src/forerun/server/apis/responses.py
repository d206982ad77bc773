"""OpenAI's Responses API, without stored state: each request brings its whole conversation."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar, Literal

from pydantic import Field

from forerun.engine.results import Ending
from forerun.errors import RequestError
from forerun.parts import Content, Part, Thought, ToolCall
from forerun.server.apis.blocks import BlockWriter, Item, Turns, response_format
from forerun.server.call import Call
from forerun.server.fields import LACKING, SAMPLING, TEMPLATE_ARGS, Body, Fields, Json, Many
from forerun.server.protocol import Api, Writer, new_id

_SEND_ALL = "this server stores nothing; send the earlier turns in input"
_STATEFUL = {
    "previous_response_id": _SEND_ALL,
    "conversation": _SEND_ALL,
    "prompt": "this server stores no prompts; send the text as instructions",
}
_TEXTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_THOUGHTS = {"reasoning_text": "text", "summary_text": "text"}
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
_ECHOED = {"instructions", "metadata", "tools", "tool_choice", "parallel_tool_calls"}
_IN_TOOL = ("name", "description", "parameters")
_PREFIXES = {Content: "msg_", Thought: "rs_", ToolCall: "fc_"}  # of items' ids


class _Text(Fields):
    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Request(Body):
    spellings: ClassVar = {
        **SAMPLING,
        **TEMPLATE_ARGS,
        "max_output_tokens": "max_tokens",
        "reasoning.effort": "reasoning_effort",
    }
    lacking: ClassVar = {
        **LACKING,
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "stop": ([],),
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "response_format"), ()),
    }

    input: Any
    instructions: str | None = None
    stream: bool = False
    tools: Many[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Fields | None = None
    text: _Text | None = None
    include: Many[str] = Field([])
    metadata: dict[str, str] | None = None


def _read(call: Call) -> Writer:
    for name in _STATEFUL.keys() & call.body.keys():
        raise RequestError(f"{name} is not supported, since {_STATEFUL[name]}", name)
    if call.body.get("store") is False:  # as it always is, so the client need not be told
        del call.body["store"]
    given, options = call.read(_Request)
    if "message.output_text.logprobs" in given.include:
        raise RequestError("only chat completions can include log-probabilities", "include")
    body, text = Item(vars(given)), given.text or _Text()
    options = replace(
        options,
        tools=list(map(_tool, body.items("tools"))),
        tool_choice=_tool_choice(given.tool_choice),
        parallel_tool_calls=given.parallel_tool_calls,
        reasoning_format="separate",
        response_format=response_format(text.format),
    )
    messages = _with_verbosity(_messages(body), text.verbosity, call.service.defaults.system)
    call.prepare([messages], options)
    sampling = call.requests[0].sampling
    response = {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.service.name,
        "temperature": sampling.temperature or 0,
        "top_p": 1 if sampling.top_p is None else sampling.top_p,
        "max_output_tokens": options.max_tokens,
        "reasoning": {"effort": options.reasoning_effort, "summary": None},
        "text": {"format": text.format or {"type": "text"}, "verbosity": text.verbosity},
        "store": False,
        **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
        **given.model_dump(include=_ECHOED),
    }
    return _Writer(call, given.stream, response)


def _messages(body: Item) -> list[Json]:
    turns = Turns()
    if body.get("instructions"):
        turns.say("system", body.text("instructions"))
    if isinstance(body.get("input"), str):
        turns.say("user", body.text("input"))
        return turns.messages
    for item in body.items("input"):
        kind = item.get("type") or "message"
        if kind == "message":
            turns.say(item.text("role"), item.joined("content", _TEXTS))
        elif kind == "reasoning":
            if key := next(filter(item.get, ("content", "summary")), None):
                turns.think(item.joined(key, _THOUGHTS))
        elif kind == "function_call":
            turns.call(item.text("call_id"), item.text("name"), item.text("arguments"))
        elif kind == "function_call_output":
            turns.result(item.text("call_id"), item.joined("output", _TEXTS))
        elif kind == "item_reference":
            raise item.refusal(f"refers to a stored item, but {_SEND_ALL}")
        else:
            raise item.wrong_type("send messages, reasoning, and function calls and their outputs")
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


def _tool(tool: Item) -> Json:
    if tool.get("type") != "function":  # a hosted or custom tool
        raise tool.wrong_type("send a function tool in its place, and run it yourself")
    return {"type": "function", "function": {key: tool.get(key) for key in _IN_TOOL}}


def _tool_choice(given: str | Json) -> str | Json:
    if isinstance(given, str):
        return given
    choice = Item(given, "tool_choice")
    if choice.get("type") != "allowed_tools":
        return _tool(choice)
    tools = list(map(_tool, choice.items("tools")))
    return {"allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


class _Writer(BlockWriter):
    """Each block is an item of the output. A whole answer is the last event of its stream."""

    def __init__(self, call: Call, stream: bool, response: Json) -> None:
        super().__init__(call, stream, response)
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._id = ""  # of the open item
        self._status = "completed"  # of an item as it closes

    def whole(self, replies: Sequence[Ending]) -> Json:
        *_, last = *self._add(replies[0].parts), *self.closing(replies)
        return dict(last["response"])

    def opening(self) -> list[Json]:
        return [self._response(kind, "in_progress") for kind in ("created", "in_progress")]

    def closing(self, replies: Sequence[Ending]) -> Iterator[Json]:
        (ending,) = replies
        if not ending.parts:  # even an empty reply has a message, since clients look for one
            yield from self._add([Content("")])
        stats, cut = ending.reply.stats, None
        if ending.reply.finish_reason == "length":
            self._status, cut = "incomplete", {"reason": "max_output_tokens"}
        yield from self._close()
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        }
        figures = {"usage": usage, "incomplete_details": cut, "stats": vars(stats)}
        yield self._response(self._status, self._status, **figures)

    def failure(self, error: Json) -> Json:
        is_invalid = error["error"]["type"] == "invalid_request_error"
        code = "invalid_prompt" if is_invalid else "server_error"
        details = {"code": code, "message": error["error"]["message"]}
        return self._response("failed", "failed", error=details)

    def _start(self, empty: Part) -> Iterator[Json]:
        self._id = new_id(_PREFIXES[type(empty)])
        item = self._item(empty, "in_progress")
        bare = item | {"content": []} if "content" in item else item
        yield self._event("output_item.added", output_index=self._index, item=bare)
        for text in item.get("content", ()):
            yield self._inner("content_part.added", content_index=0, part=text)

    def _delta(self, part: Part) -> Json:
        if isinstance(part, ToolCall):
            return self._inner("function_call_arguments.delta", delta=part.arguments)
        return self._text(part, "delta", delta=part.text)

    def _stop(self, whole: Part) -> Iterator[Json]:
        item = self._item(whole, self._status)
        if isinstance(whole, ToolCall):
            call = {"name": whole.name, "arguments": whole.arguments}
            yield self._inner("function_call_arguments.done", **call)
        else:
            yield self._text(whole, "done", text=whole.text)
            yield self._inner("content_part.done", content_index=0, part=item["content"][0])
        yield self._event("output_item.done", output_index=self._index, item=item)
        self._output.append(item)

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._id, "status": status}
        if isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            return item | {"type": "function_call", **call}
        if isinstance(part, Thought):
            thought = {"type": "reasoning_text", "text": part.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        text = {"type": "output_text", "text": part.text, "annotations": []}
        return item | {"type": "message", "role": "assistant", "content": [text]}

    def _text(self, part: Part, stage: str, **fields: object) -> Json:
        if isinstance(part, Thought):
            return self._inner(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._inner(f"output_text.{stage}", content_index=0, **fields, logprobs=[])

    def _inner(self, kind: str, **fields: object) -> Json:
        """An event about what is inside the open item."""
        return self._event(kind, item_id=self._id, output_index=self._index, **fields)

    def _response(self, kind: str, status: str, **fields: object) -> Json:
        response = self._answer | {"status": status, "output": list(self._output), **fields}
        return self._event(kind, response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


APIS = [Api("/responses", _read)]
