"""Replies in OpenAI's forms, whole or in chunks, as plain dictionaries.

Lists of log-probabilities can be very long, so they are iterators that `encoding` writes as lists.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from itertools import starmap
from typing import Any

from forerun.engine.request import Request
from forerun.engine.results import Event, Reply, TokenLogprob
from forerun.server.alignment import Alignment
from forerun.server.calls import Call
from forerun.text.codec import Codec

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Writer(ABC):
    """Writes the answer to one call. Choice `p * n + i` is reply i to prompt p."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, call: Call, requests: Sequence[Request], model: str, codec: Codec) -> None:
        self.stream = call.stream
        self._n = call.n
        self._include_usage = call.include_usage
        self._token_bytes = cache(codec.token_bytes)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, reply.text, reply.logprobs or (), reply)
            for index, reply in enumerate(replies)
        ]
        usage = self._usage(replies)
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": usage}

    def chunks(self, index: int, event: Event) -> list[Json]:
        """What one event adds to a stream. As at OpenAI, the finish has a chunk of its own."""
        choices = self._opening_choices()
        text = event.text
        logprobs = [token.logprob for token in event.tokens if token.logprob]
        if text or logprobs:
            choices.append(self._choice(index, text, logprobs, None))
        if event.reply:
            choices.append(self._choice(index, "", (), event.reply))
        tail = {"usage": None} if self._include_usage else {}
        return [{**self._head, "object": self.chunk_kind, "choices": [c], **tail} for c in choices]

    def closing_chunks(self, replies: Sequence[Reply]) -> list[Json]:
        if not self._include_usage:
            return []
        usage = self._usage(replies)
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": usage}]

    def _choice(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob], reply: Reply | None
    ) -> Json:
        content = self._content(index, text, logprobs, last=reply is not None)
        choice = {"index": index, **content, "finish_reason": None}
        if reply:
            choice.update(finish_reason=reply.finish_reason, stats=asdict(reply.stats))
        return choice

    def _opening_choices(self) -> list[Json]:
        """What a stream still has to send before any text."""
        return []

    @abstractmethod
    def _content(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob], *, last: bool
    ) -> Json:
        """The part of a choice in which the two endpoints differ."""

    def _usage(self, replies: Sequence[Reply]) -> Json:
        every = [reply.stats for reply in replies]
        per_prompt = every[:: self._n]
        prompt_tokens = sum(stats.prompt_tokens for stats in per_prompt)
        completion_tokens = sum(stats.completion_tokens for stats in every)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in per_prompt)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in every),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in every),
            },
        }


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, call: Call, requests: Sequence[Request], model: str, codec: Codec) -> None:
        super().__init__(call, requests, model, codec)
        self._unopened = range(len(requests))
        wanted = call.options.logprobs is not None
        self._alignments = [Alignment(request, codec) for request in requests] if wanted else None

    def _opening_choices(self) -> list[Json]:
        # OpenAI's Python client counts a choice's first log-probabilities twice if they come with
        # its role, and files choices in the order in which they first appear.
        indices, self._unopened = self._unopened, range(0)
        return [
            {"index": index, "delta": _message(""), "logprobs": None, "finish_reason": None}
            for index in indices
        ]

    def _content(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob], *, last: bool
    ) -> Json:
        listed = None
        if self._alignments:
            settled = self._alignments[index].advance(logprobs, text, last=last)
            if settled or not self.stream:
                listed = {"content": starmap(self._entry, settled), "refusal": None}
        if self.stream:
            return {"delta": {"content": text} if text else {}, "logprobs": listed}
        return {"message": _message(text), "logprobs": listed}

    def _entry(self, token: TokenLogprob, spelling: bytes) -> Json:
        top = [_spelled(other, self._token_bytes(other.token_id)) for other in token.top]
        return {**_spelled(token, spelling), "top_logprobs": top}


def _message(text: str) -> Json:
    return {"role": "assistant", "content": text, "refusal": None}


def _spelled(token: TokenLogprob, spelling: bytes) -> Json:
    return {
        "token": spelling.decode(errors="replace"),
        "logprob": max(token.logprob, _LEAST_LOGPROB),
        "bytes": list(spelling),
    }


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, call: Call, requests: Sequence[Request], model: str, codec: Codec) -> None:
        super().__init__(call, requests, model, codec)
        texts = [
            prompt if isinstance(prompt, str) else codec.decode(prompt)  # type: ignore[arg-type]
            for prompt in call.prompts
        ]
        by_choice = [text for text in texts for _ in range(call.n)]
        self._echoes = dict(enumerate(by_choice)) if call.echo else {}  # those not yet sent
        # Where each choice's next token starts, in characters from the start of its prompt.
        self._offsets = [len(text) for text in by_choice]

    def _content(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob], *, last: bool
    ) -> Json:
        text = self._echoes.pop(index, "") + text
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for token in logprobs:
            offsets.append(self._offsets[index])
            spelling = self._token_bytes(token.token_id)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelling)  # UTF-8 leads
        return {
            "text": text,
            "logprobs": {
                "tokens": map(self._name, logprobs),
                "token_logprobs": (max(token.logprob, _LEAST_LOGPROB) for token in logprobs),
                "top_logprobs": (
                    {self._name(t): max(t.logprob, _LEAST_LOGPROB) for t in (*token.top, token)}
                    for token in logprobs
                ),
                "text_offset": iter(offsets),
            },
        }

    def _name(self, token: TokenLogprob) -> str:
        """Parts of a character are spelled in bytes, so that they stay distinct as keys."""
        spelling = self._token_bytes(token.token_id)
        try:
            spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return token.text
