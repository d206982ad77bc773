"""A reply's text, released token by token as soon as it is certain."""

import codecs
from collections.abc import Sequence
from itertools import compress

from forerun.tokenizer.codec import Codec


class Stops:
    """Cuts a text before its first stop string, and holds back what may be the start of one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.strings = tuple(text for text in stop if text)
        self.found: str | None = None
        self._held = ""  # always a proper prefix of some stop string
        self._visible: list[bool] = []  # per held character

    def extend(self, text: str, *, visible: bool = True) -> str:
        """Text that is not `visible` takes part in matching, and is never released."""
        if not self.strings:
            return text
        self._held += text
        self._visible += [visible] * len(text)
        held = self._held
        if found := [(start, stop) for stop in self.strings if (start := held.find(stop)) >= 0]:
            start, self.found = min(found)
            return self._release(start)
        return self._release(min(partial_start(held, stop) for stop in self.strings))

    def flush(self) -> str:
        return "" if self.found else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held = self._held[count:]
        del self._visible[:count]
        return text


class TextStream:
    """Holds back half a character, and text that may be the start of a stop string.

    What `push` and `flush` return joins to `codec.decode` of the tokens, cut before the first stop
    string. Special tokens are left out, but one that a stop string spells takes part in matching.
    """

    def __init__(self, codec: Codec, stop: Sequence[str], context_ids: Sequence[int] = ()) -> None:
        """`context_ids` is the prompt, if the reply continues its text: a first space is kept."""
        self._codec = codec
        self._stops = Stops(stop)
        self._previous = codec.last_text(context_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None

    def push(self, token_id: int) -> str:
        if self.stopped:
            return ""
        if self._codec.is_text(token_id):
            piece = self._codec.piece(token_id, self._previous)
            self._previous = token_id
            return self._stops.extend(self._utf8.decode(piece))
        text = self._codec.token_text(token_id)
        # Otherwise the stop string "end" would fire inside a token such as <|end_header|>.
        named = any(text in stop for stop in self._stops.strings)
        return self._stops.extend(text, visible=False) if named else ""

    def flush(self) -> str:
        """Release what is held back, once the reply has ended."""
        if self.stopped:
            return ""
        return self._stops.extend(self._utf8.decode(b"", final=True)) + self._stops.flush()


def partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if none does."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
