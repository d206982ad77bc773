"""A reply's text, released token by token as soon as it is certain."""

import codecs
from collections.abc import Sequence
from itertools import compress

from forerun.text.codec import Codec


class TextStream:
    """Holds back half a character, and text that may be the start of a stop string.

    What `push` and `flush` return joins to `codec.decode` of the tokens, cut before the first stop
    string. Special tokens are left out, but one that a stop string spells takes part in matching.
    """

    def __init__(self, codec: Codec, stop: Sequence[str], context_ids: Sequence[int] = ()) -> None:
        """`context_ids` is the prompt, if the reply continues its text: a first space is kept."""
        self.stopped = False
        self._codec = codec
        self._stops = tuple(text for text in stop if text)
        self._previous = next(filter(codec.is_text, reversed(context_ids)), None)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # always a proper prefix of some stop string
        self._visible: list[bool] = []  # per held character; False inside a special token

    def push(self, token_id: int) -> str:
        if self.stopped:
            return ""
        if self._codec.is_text(token_id):
            piece = self._codec.piece(token_id, self._previous)
            self._previous = token_id
            return self._extend(self._utf8.decode(piece), visible=True)
        text = self._codec.token_text(token_id)
        # Otherwise the stop string "end" would fire inside a token such as <|end_header|>.
        named = any(text in stop for stop in self._stops)
        return self._extend(text, visible=False) if named else ""

    def flush(self) -> str:
        """Release what is held back, once the reply has ended."""
        if self.stopped:
            return ""
        text = self._extend(self._utf8.decode(b"", final=True), visible=True)
        return text if self.stopped else text + self._release(len(self._held))

    def _extend(self, text: str, *, visible: bool) -> str:
        if not self._stops:
            return text
        self._held += text
        self._visible += [visible] * len(text)
        held = self._held
        if starts := [start for stop in self._stops if (start := held.find(stop)) >= 0]:
            self.stopped = True
            return self._release(min(starts))
        return self._release(min(_partial_start(held, stop) for stop in self._stops))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held = self._held[count:]
        del self._visible[:count]
        return text


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if none does."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
