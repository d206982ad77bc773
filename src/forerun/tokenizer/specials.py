"""Text in which a special token is one character, which no other token can spell.

The characters are lone surrogates, which decoded text never holds. So a reply that spells out
`[TOOL_CALLS]` with ordinary tokens stays text, while a tag that is an ordinary token, as `<think>`
usually is, counts however it is spelled.
"""

import codecs
import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from forerun.tokenizer.codec import Codec

_SURROGATES = range(0xD800, 0xE000)
MARK = re.compile("([\ud800-\udfff])")


class Decoding(NamedTuple):
    """What the next token's text depends on."""

    previous: int | None = None  # the last token that was text
    unfinished: bytes = b""  # the start of a character


class Marks:
    def __init__(self, codec: Codec, texts: Iterable[str]) -> None:
        """The special tokens that `texts` spell get marks. Others have no text at all."""
        joined = "\0".join(texts)
        spelled = (text for text in codec.specials if text in joined)
        chosen = sorted(islice(spelled, len(_SURROGATES)), key=len, reverse=True)
        self._codec = codec
        self._by_text = {text: chr(code) for text, code in zip(chosen, _SURROGATES, strict=False)}
        self._by_id = {codec.specials[text]: mark for text, mark in self._by_text.items()}
        self._texts = {mark: text for text, mark in self._by_text.items()}
        self._spellings = re.compile("|".join(map(re.escape, chosen)) or "(?!)")

    def mark(self, text: str) -> str:
        return self._spellings.sub(lambda match: self._by_text[match[0]], text)

    def spell(self, marked: str) -> str:
        return MARK.sub(lambda match: self._texts[match[0]], marked)

    def token_id(self, mark: str) -> int:
        return self._codec.specials[self._texts[mark]]

    def decode(self, state: Decoding, token: int) -> tuple[Decoding, str]:
        if self._codec.is_text(token):
            data = state.unfinished + self._codec.piece(token, state.previous)
            text, used = codecs.utf_8_decode(data, "replace", False)
            return Decoding(token, data[used:]), text
        if token not in self._by_id:
            return state, ""
        return Decoding(state.previous), rest(state) + self._by_id[token]


def rest(state: Decoding) -> str:
    """The text of a character that will not be finished."""
    return state.unfinished.decode(errors="replace")


def unmarked(marked: str) -> str:
    return MARK.sub("", marked)
