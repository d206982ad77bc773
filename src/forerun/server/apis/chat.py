"""OpenAI's chat completions."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, ClassVar

from pydantic import Field

from forerun.engine.results import Delta, Event, TokenLogprob
from forerun.errors import RequestError
from forerun.parts import Content, Part, fields
from forerun.requests.request import Request
from forerun.server.apis.choices import LEAST_LOGPROB, ChoicesBody, ChoiceWriter
from forerun.server.call import Call
from forerun.server.fields import TEMPLATE_ARGS, Json, Many, named_alike
from forerun.server.protocol import Api, Writer
from forerun.tokenizer.codec import Codec


class _Chat(ChoicesBody):
    spellings: ClassVar = {
        **ChoicesBody.spellings,
        **TEMPLATE_ARGS,
        **named_alike("tools", "tool_choice", "parallel_tool_calls", "continue_final_message"),
        **named_alike("reasoning_effort", "reasoning_format"),
    }

    messages: Many[Json] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: Any = None


def _read(call: Call) -> Writer:
    given, options = call.read(_Chat)
    if given.top_logprobs and not given.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if given.add_generation_prompt not in (None, not options.continue_final_message):
        raise RequestError(
            "add_generation_prompt must be the opposite of continue_final_message; leave it out",
            "add_generation_prompt",
        )
    logprobs = given.top_logprobs if given.logprobs else None
    options = replace(options, logprobs=logprobs, prediction=given.predicted_text())
    call.prepare([given.messages], options, given.n)
    return _Writer(call, given)


class _Writer(ChoiceWriter):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, call: Call, given: _Chat) -> None:
        super().__init__(call, given)
        requests, first, codec = call.requests, call.requests[0], call.service.runtime.codec
        self._apart = bool(first.reading and first.reading.apart)
        self._num_calls = [0] * len(requests)  # that each choice has streamed
        self._unopened = range(len(requests))
        self._alignments = [Alignment(request, codec) for request in requests if given.logprobs]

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
    if split["tool_calls"]:
        message |= {"content": split["content"] or None, "tool_calls": split["tool_calls"]}
    return message


def _spelled(token: TokenLogprob, spelling: bytes) -> Json:
    return {
        "token": spelling.decode(errors="replace"),
        "logprob": max(token.logprob, LEAST_LOGPROB),
        "bytes": list(spelling),
    }


class Alignment:
    """Holds each token back until its text is released, so that the tokens' bytes join to the text.

    With the stop string "lo", the tokens "He", "llo" and EOS give the text "Hel". The first token
    keeps its bytes, the second is cut to "l", and the last is left out.
    """

    def __init__(self, request: Request, codec: Codec) -> None:
        self._codec = codec
        context = request.prompt_ids if request.continues_text else ()
        self._previous = codec.last_text(context)
        self._held: deque[tuple[TokenLogprob, bytes]] = deque()
        self._unreleased = bytearray()  # the end of the held tokens' bytes
        self._released = 0  # how many of their bytes come before that

    def advance(
        self, tokens: Sequence[TokenLogprob], text: str, *, last: bool
    ) -> list[tuple[TokenLogprob, bytes]]:
        """Take new tokens and newly released text. Returns the tokens that are now settled."""
        for token in tokens:
            if self._codec.is_text(token.token_id):
                piece = self._codec.piece(token.token_id, self._previous)
                self._previous = token.token_id
                self._held.append((token, piece))
                self._unreleased += piece
        count = _bytes_behind(text, self._unreleased)
        del self._unreleased[:count]
        self._released += count

        settled = []
        while self._held and len(self._held[0][1]) <= self._released:
            settled.append(self._held.popleft())
            self._released -= len(settled[-1][1])
        if last and self._released:
            token, piece = self._held.popleft()
            settled.append((token, piece[: self._released]))
        return settled


def _bytes_behind(text: str, data: bytearray) -> int:
    """How much of `data` decodes to `text`, in which a U+FFFD may stand for 1 to 3 bytes."""
    lengths = range(1, len(data) + 1)
    return bisect_right(lengths, len(text), key=lambda n: len(data[:n].decode(errors="replace")))


APIS = [Api("/chat/completions", _read)]
