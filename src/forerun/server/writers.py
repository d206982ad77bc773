"""Replies in OpenAI's forms, whole or in chunks, as plain dictionaries."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from forerun.engine.results import Event, Reply, TokenLogprob
from forerun.server.calls import Call
from forerun.text.codec import Codec

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Writer(ABC):
    """Writes the answer to one call. Choice `p * n + i` is reply i to prompt p."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, call: Call, model: str, codec: Codec) -> None:
        self._call = call
        self._codec = codec
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, reply.text, reply.logprobs or (), reply)
            for index, reply in enumerate(replies)
        ]
        usage = self._usage(replies)
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": usage}

    def chunks(self, index: int, event: Event) -> list[Json]:
        """What one event adds to a stream. As at OpenAI, the finish has a chunk of its own."""
        choices = []
        text = event.text
        logprobs = [token.logprob for token in event.tokens if token.logprob]
        if text or logprobs:
            choices.append(self._choice(index, text, logprobs, None))
        if event.reply:
            choices.append(self._choice(index, "", (), event.reply))
        tail = {"usage": None} if self._call.include_usage else {}
        return [{**self._head, "object": self.chunk_kind, "choices": [c], **tail} for c in choices]

    def closing_chunks(self, replies: Sequence[Reply]) -> list[Json]:
        if not self._call.include_usage:
            return []
        usage = self._usage(replies)
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": usage}]

    def _choice(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob], reply: Reply | None
    ) -> Json:
        choice = {"index": index, **self._content(index, text, logprobs), "finish_reason": None}
        self._begun.add(index)
        if reply:
            choice.update(finish_reason=reply.finish_reason, stats=asdict(reply.stats))
        return choice

    @abstractmethod
    def _content(self, index: int, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        """The part of a choice in which the two endpoints differ."""

    def _usage(self, replies: Sequence[Reply]) -> Json:
        every = [reply.stats for reply in replies]
        per_prompt = every[:: self._call.n]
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

    def _content(self, index: int, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        message = {} if index in self._begun else {"role": "assistant", "content": ""}
        if text:
            message["content"] = text
        entries = [
            {**self._entry(token), "top_logprobs": [self._entry(other) for other in token.top]}
            for token in logprobs
        ]
        return {
            "delta" if self._call.stream else "message": message,
            "logprobs": {"content": entries} if entries else None,
        }

    def _entry(self, token: TokenLogprob) -> Json:
        return {
            "token": token.text,
            "logprob": max(token.logprob, _LEAST_LOGPROB),
            "bytes": list(self._codec.token_bytes(token.token_id)),
        }


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, call: Call, model: str, codec: Codec) -> None:
        super().__init__(call, model, codec)
        self._prompts = [
            prompt if isinstance(prompt, str) else codec.decode(prompt)  # type: ignore[arg-type]
            for prompt in call.prompts
        ]
        # Where each choice's next token starts, in characters from the start of its prompt.
        self._offsets = [len(prompt) for prompt in self._prompts for _ in range(call.n)]

    def _content(self, index: int, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        if self._call.echo and index not in self._begun:
            text = self._prompts[index // self._call.n] + text
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for token in logprobs:
            offsets.append(self._offsets[index])
            spelling = self._codec.token_bytes(token.token_id)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelling)  # UTF-8 leads
        return {
            "text": text,
            "logprobs": {
                "tokens": [self._name(token) for token in logprobs],
                "token_logprobs": [max(token.logprob, _LEAST_LOGPROB) for token in logprobs],
                "top_logprobs": [
                    {self._name(t): max(t.logprob, _LEAST_LOGPROB) for t in (*token.top, token)}
                    for token in logprobs
                ],
                "text_offset": offsets,
            },
        }

    def _name(self, token: TokenLogprob) -> str:
        """Parts of a character are spelled in bytes, so that they stay distinct as keys."""
        spelling = self._codec.token_bytes(token.token_id)
        try:
            spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return token.text
