"""The answers of OpenAI's chat and text completions, which are both lists of choices.

Lists of log-probabilities can be very long, so they are iterators that `encoding` writes as lists.
"""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache
from typing import NamedTuple

from forerun.engine.results import Event, Reply, TokenLogprob
from forerun.parts import Part
from forerun.server.apis.openai import Framing
from forerun.server.protocol import Finished, Json, Service, Writer

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Delta(NamedTuple):
    """Some of a reply, or all of it."""

    text: str = ""
    parts: Sequence[Part] = ()
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()


class ChoiceWriter(Writer):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    done = b"data: [DONE]\n\n"

    def __init__(self, service: Service, framing: Framing) -> None:
        self._n, self.stream, self._include_usage = framing
        self._token_bytes = cache(service.runtime.codec.token_bytes)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }

    def whole(self, replies: Sequence[Finished]) -> Json:
        choices = []
        for index, (reply, ending) in enumerate(replies):
            delta = Delta(reply.text, ending.parts, reply.logprobs or (), ending.prompt_logprobs)
            choices.append(self._choice(index, delta, reply))
        usage = self._usage(replies)
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": usage}

    def events(self, index: int, event: Event) -> list[Json]:
        """As at OpenAI, the finish has a chunk of its own."""
        logprobs = [token.logprob for token in event.tokens if token.logprob]
        delta = Delta(event.text, event.parts, logprobs, event.prompt_logprobs)
        choices = [self._choice(index, delta, None)] if any(delta) else []
        if event.reply:
            choices.append(self._choice(index, Delta(), event.reply))
        return self._chunks(choices)

    def closing(self, replies: Sequence[Finished]) -> list[Json]:
        if not self._include_usage:
            return []
        usage = self._usage(replies)
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": usage}]

    def _chunks(self, choices: Iterable[Json]) -> list[Json]:
        tail = {"usage": None} if self._include_usage else {}
        return [{**self._head, "object": self.chunk_kind, "choices": [c], **tail} for c in choices]

    def _choice(self, index: int, delta: Delta, reply: Reply | None) -> Json:
        content = self._content(index, delta, last=reply is not None)
        choice = {"index": index, **content, "finish_reason": None}
        if reply:
            choice.update(finish_reason=reply.finish_reason, stats=asdict(reply.stats))
        return choice

    @abstractmethod
    def _content(self, index: int, delta: Delta, *, last: bool) -> Json:
        """The part of a choice in which the two routes differ."""

    def _usage(self, replies: Sequence[Finished]) -> Json:
        every = [reply.stats for reply, _ in replies]
        per_prompt = every[:: self._n]
        prompt_tokens = sum(stats.prompt_tokens for stats in per_prompt)
        completion_tokens = sum(stats.completion_tokens for stats in every)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in per_prompt)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(ending.reasoning_tokens for _, ending in replies),
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in every),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in every),
            },
        }
