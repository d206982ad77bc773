"""The one path that every token of a reply takes: stops, log-probabilities, text and parts."""

from collections.abc import Callable
from functools import cache

import numpy as np

from forerun import parts
from forerun.arrays import Floats
from forerun.engine.results import (
    Delta,
    Ending,
    FinishReason,
    Reply,
    Stats,
    Tally,
    Token,
    TokenLogprob,
)
from forerun.engine.task import Task
from forerun.tokenizer.codec import Codec


class ReplyWriter:
    def __init__(self, request: Task, codec: Codec) -> None:
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.prompt_logprobs: list[TokenLogprob] = []  # from the prompt's second token on
        self._request = request
        self._token_text = cache(codec.token_text)  # so that equal alternatives share a string
        self._stream = request.open_stream(codec)
        self._tokens: list[Token] = []
        self._has_calls = False
        self._reasoning_tokens = 0

    def score(self, logits: Floats) -> None:
        """Note the log-probability of the prompt's next token."""
        token_id = self._request.prompt_ids[len(self.prompt_logprobs) + 1]
        self.prompt_logprobs.append(self._logprob(token_id, logits, self._request.logprobs or 0))

    def write(self, token_id: int, origin: str, logits: Callable[[], Floats]) -> Token:
        request, stream = self._request, self._stream
        is_eos, was_reasoning = token_id in request.eos_ids, stream.is_reasoning
        text, released = ("", []) if is_eos else stream.push(token_id)
        if not stream.stop_string and (is_eos or len(self._tokens) + 1 == request.max_tokens):
            more_text, more = stream.flush(cut=not is_eos)
            text, released = text + more_text, released + more
            self.finish_reason = "length"
        self._has_calls |= any(isinstance(part, parts.ToolCall) for part in released)
        self._reasoning_tokens += not is_eos and (was_reasoning or stream.is_reasoning)
        if is_eos or stream.stop_string:
            self.finish_reason = "tool_calls" if self._has_calls else "stop"
        wanted = request.logprobs
        logprob = None if wanted is None else self._logprob(token_id, logits(), wanted)
        token = Token(id=token_id, text=text, origin=origin, logprob=logprob, parts=tuple(released))
        self._tokens.append(token)
        return token

    def ending(self, stats: Stats, tally: Tally, hidden_states: Floats) -> Ending:
        assert self.finish_reason
        whole = Delta(tokens=self._tokens, prompt_logprobs=self.prompt_logprobs)
        reply = Reply(
            text=whole.text,
            token_ids=[token.id for token in self._tokens],
            prompt_token_ids=list(self._request.prompt_ids),
            finish_reason=self.finish_reason,
            logprobs=None if self._request.logprobs is None else whole.logprobs,
            stats=stats,
            **parts.fields(whole.parts),
        )
        return Ending(
            **vars(whole),
            reply=reply,
            tally=tally,
            stop_string=self._stream.stop_string,
            reasoning_tokens=self._reasoning_tokens,
            hidden_states=hidden_states,
        )

    def _logprob(self, token_id: int, logits: Floats, alternatives: int) -> TokenLogprob:
        peak = float(logits.max())
        total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

        def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            text, logprob = self._token_text(token), float(logits[token]) - total
            return TokenLogprob(token_id=token, text=text, logprob=logprob, top=top)

        if not (count := min(alternatives, len(logits))):
            return entry(token_id)
        ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = ids[np.argsort(-logits[ids], kind="stable")[:count]]
        return entry(token_id, tuple(map(entry, best.tolist())))
