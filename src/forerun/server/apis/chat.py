"""OpenAI's chat completions."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from pydantic import Field

from forerun.engine.results import Event, TokenLogprob
from forerun.errors import RequestError
from forerun.parts import Content, Part, ToolCall, fields
from forerun.requests.request import Request
from forerun.server.alignment import Alignment
from forerun.server.apis import openai
from forerun.server.apis.choices import LEAST_LOGPROB, ChoiceWriter, Delta
from forerun.server.protocol import Api, Call, Json, Service
from forerun.server.validation import validate


class _Chat(openai.Common):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: Any = None
    # The engine checks these, which it takes in the same form.
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    reasoning_effort: Any = None
    reasoning_format: Any = None


def _read(body: Mapping[str, Any], service: Service) -> Call:
    given = validate(_Chat, body, openai.LACKING)
    if not all(isinstance(message, dict) for message in given.messages):
        raise RequestError("messages must be a list of objects with role and content", "messages")
    if given.top_logprobs and not given.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if given.add_generation_prompt not in (None, not given.continue_final_message):
        raise RequestError(
            "add_generation_prompt must be the opposite of continue_final_message; leave it out",
            "add_generation_prompt",
        )
    return openai.call(
        given,
        [given.messages],
        service.limits,
        partial(_Writer, service, openai.framing(given)),
        logprobs=given.top_logprobs if given.logprobs else None,
        template_args=given.chat_template_kwargs,
        continue_final_message=given.continue_final_message,
        tools=given.tools,
        tool_choice=given.tool_choice,
        parallel_tool_calls=given.parallel_tool_calls,
        reasoning_effort=given.reasoning_effort,
        reasoning_format=given.reasoning_format,
    )


class _Writer(ChoiceWriter):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(
        self, service: Service, framing: openai.Framing, requests: Sequence[Request]
    ) -> None:
        super().__init__(service, framing)
        first, codec = requests[0], service.runtime.codec
        self._apart = bool(first.reading and first.reading.apart)
        self._num_calls = [0] * len(requests)  # that each choice has streamed
        self._unopened = range(len(requests))
        wanted = first.logprobs is not None
        self._alignments = [Alignment(request, codec) for request in requests] if wanted else None

    def events(self, index: int, event: Event) -> list[Json]:
        # The roles wait for a first token, since clients time the first chunk.
        unopened, self._unopened = self._unopened, range(0)
        # OpenAI's Python client counts a choice's first log-probabilities twice if they come with
        # its role, and files choices in the order in which they first appear.
        roles = self._chunks(
            {"index": i, "delta": _message([]), "logprobs": None, "finish_reason": None}
            for i in unopened
        )
        return [*roles, *super().events(index, event)]

    def _content(self, index: int, delta: Delta, *, last: bool) -> Json:
        listed = None
        if self._alignments:
            settled = self._alignments[index].advance(delta.logprobs, delta.text, last=last)
            if settled or not self.stream:
                listed = {"content": starmap(self._entry, settled), "refusal": None}
        parts = delta.parts if self._apart else [Content(delta.text)]
        if not self.stream:
            return {"message": _message(parts), "logprobs": listed}
        added = {key: value for key, value in _message(parts).items() if value and key != "role"}
        for call in added.get("tool_calls", ()):
            call["index"] = self._num_calls[index]
            self._num_calls[index] += 1
        return {"delta": added, "logprobs": listed}

    def _entry(self, token: TokenLogprob, spelling: bytes) -> Json:
        top = [_spelled(other, self._token_bytes(other.token_id)) for other in token.top]
        return {**_spelled(token, spelling), "top_logprobs": top}


def _message(parts: Sequence[Part]) -> Json:
    split = fields(parts)
    message = {"role": "assistant", "content": split["content"], "refusal": None}
    if split["reasoning"]:
        message["reasoning_content"] = split["reasoning"]
    if any(isinstance(part, ToolCall) for part in parts):
        message |= {"content": split["content"] or None, "tool_calls": split["tool_calls"]}
    return message


def _spelled(token: TokenLogprob, spelling: bytes) -> Json:
    return {
        "token": spelling.decode(errors="replace"),
        "logprob": max(token.logprob, LEAST_LOGPROB),
        "bytes": list(spelling),
    }


APIS = [Api("/chat/completions", _read)]
