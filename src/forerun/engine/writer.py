"""The one path that every token of a reply takes: stops, log-probabilities and text."""

from functools import cache

import numpy as np

from forerun.arrays import Floats
from forerun.engine.request import Request
from forerun.engine.results import FinishReason, Reply, Stats, Token, TokenLogprob
from forerun.text.codec import Codec
from forerun.text.stream import TextStream


class ReplyWriter:
    def __init__(self, request: Request, codec: Codec) -> None:
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._token_text = cache(codec.token_text)  # so that equal alternatives share a string
        context = request.prompt_ids if request.continues_text else ()
        self._stream = TextStream(codec, request.stop, context)
        self._tokens: list[Token] = []

    def write(self, token_id: int, origin: str, logits: Floats) -> Token:
        request = self._request
        is_eos = token_id in request.eos_ids
        text = "" if is_eos else self._stream.push(token_id)
        if not self._stream.stopped and (is_eos or len(self._tokens) + 1 == request.max_tokens):
            text += self._stream.flush()
            self.finish_reason = "length"
        if is_eos or self._stream.stopped:
            self.finish_reason = "stop"
        wanted = request.logprobs
        logprob = None if wanted is None else self._logprob(token_id, logits, wanted)
        self._tokens.append(Token(id=token_id, text=text, origin=origin, logprob=logprob))
        return self._tokens[-1]

    def reply(self, stats: Stats) -> Reply:
        assert self.finish_reason
        logprobs = [token.logprob for token in self._tokens if token.logprob]
        return Reply(
            text="".join(token.text for token in self._tokens),
            token_ids=[token.id for token in self._tokens],
            prompt_token_ids=list(self._request.prompt_ids),
            finish_reason=self.finish_reason,
            logprobs=None if self._request.logprobs is None else logprobs,
            stats=stats,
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
