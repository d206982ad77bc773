"""Tokens for any bytes from the middle of a text, and the bytes of tokens."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from forerun.errors import RequestError
from forerun.tokenizer.codec import Codec

Ids = tuple[int, ...]

_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # as `surrogateescape` decodes them
_NO_WORD = "\x02"  # a character that merges with no other
_NEXT_WORD = b"x"
_REMEMBERED = 4096  # spellings, under a megabyte


class Speller:
    """Unlike `Codec.encode`, it adds and normalises nothing, and takes parts of characters.

    It uses only tokens that are `usable`. Any other has no bytes.
    """

    def __init__(self, codec: Codec, usable: Callable[[int], bool]) -> None:
        self.codec = codec
        self.token_bytes = lru_cache(None)(lambda i: codec.token_bytes(i) if usable(i) else b"")
        self._remembered = lru_cache(_REMEMBERED)(self.spell)

    def join(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes, ids))

    def spell(self, data: bytes) -> Ids:
        """The tokenizer's own tokens where it has some. Bytes that it cannot spell are left out."""
        text, *others = _STRAY_BYTES.split(data.decode(errors="surrogateescape"))
        if not others:
            return self._spell_text(text)
        if self.join(ids := self.codec.encode_bytes(data)) == data and self.codec.byte_level:
            return tuple(ids)
        ids = list(self._spell_text(text))
        for stray, text in zip(others[::2], others[1::2], strict=True):
            ids += self._spell_bytes(stray.encode(errors="surrogateescape"))
            ids += self._spell_text(text)
        return tuple(ids)

    def readings(self, data: bytes) -> list[Ids]:
        """How a longer text may begin with this short one. The first may stop short of its end.

        White space is cut by what follows it: two line breaks may be one token at the end of a
        text, and two before a word.
        """
        whole = self._remembered(data)
        if not data[-1:].isspace():
            return [whole]
        before_word = self._remembered(data + _NEXT_WORD)[:-1]
        return [whole] if before_word == whole else [before_word, whole]

    def _spell_text(self, text: str) -> Ids:
        for ids in self._encodings(text):
            if all(map(self.token_bytes, ids)) and self.join(ids) == text.encode():
                return tuple(ids)
        # The text holds a special token, say. Cut through, it is spelled with ordinary ones.
        if half := len(text) // 2:
            return self._spell_text(text[:half]) + self._spell_text(text[half:])
        return self._spell_bytes(text.encode())

    def _encodings(self, text: str) -> Iterator[list[int]]:
        """SentencePiece adds a space at the start of a text, so it is also tried after another."""
        for before in ("", _NO_WORD):
            with suppress(RequestError):  # a word that the vocabulary lacks
                skipped = len(self.codec.encode(before)) if before else 0
                yield self.codec.encode(before + text)[skipped:]
        if (token := self.codec.token_id(text)) is not None:
            yield [token]

    def _spell_bytes(self, data: bytes) -> Ids:
        ids = (i for byte in data for i in self.codec.encode_bytes(bytes([byte])))
        return tuple(filter(self.token_bytes, ids))


def split_unfinished(data: bytes) -> tuple[bytes, bytes]:
    """Cuts before a character whose last bytes are still to come, or else at the end."""
    tail = data[-3:]
    cut = len(data) - len(tail) + codecs.utf_8_decode(tail, "replace", False)[1]
    return data[:cut], data[cut:]


def starts_character(data: bytes) -> bool:
    return not b"\x80" <= data[:1] < b"\xc0"


def shared_length(a: Iterable[object], b: Iterable[object]) -> int:
    """How many tokens or characters two sequences start with in common."""
    length = 0
    for x, y in zip(a, b, strict=False):
        if x != y:
            break
        length += 1
    return length
