"""Matching a reply's tokens to its text, so that the bytes of chat log-probabilities join to it."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from forerun.engine.results import TokenLogprob
from forerun.requests.request import Request
from forerun.tokenizer.codec import Codec


class Alignment:
    """Holds each token back until its text has been released.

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
