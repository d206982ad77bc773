"""A model's tokens as llguidance needs them: each with the very bytes that it adds to a reply.

Left to read a tokenizer itself, llguidance takes every added token like `<think>` for a control
token. A string that must hold such text could then not be written.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CONTROL = b"\xff"  # starts the bytes of a token that llguidance must never allow as text


class Lexicon:
    """What one model's grammars share, each made on first use. Safe to use from several threads."""

    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self.codec = codec
        self.vocab_size = vocab_size
        self.overruns = cache(partial(_overruns, codec))
        self._lock = threading.Lock()
        self._indexed: dict[tuple[int, ...], LLTokenizer] = {}  # by their EOS ids

    def indexed(self, eos_ids: tuple[int, ...]) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:  # indexing a vocabulary takes far longer than compiling a schema
            if eos_ids not in self._indexed:
                wrapper = TokenizerWrapper(_Tokenizer(self.codec, self.vocab_size, eos_ids))
                self._indexed[eos_ids] = LLTokenizer(wrapper, eos_token=list(eos_ids))
            return self._indexed[eos_ids]


def _overruns(codec: Codec, tag: str) -> dict[str, list[int]]:
    """For each start of a tag, the tokens that would finish it and go on: "><" after "</think"."""
    spellings = [each for each in codec.tokenizer.get_vocab().items() if tag[-1] in each[0][:-1]]
    starts = (tag[:cut] for cut in range(len(tag)))
    return {start: [i for text, i in spellings if tag in start + text[:-1]] for start in starts}


class _Tokenizer:
    """What `TokenizerWrapper` wraps. llguidance calls it to tokenise text that a schema forces."""

    bos_token_id = None

    def __init__(self, codec: Codec, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._speller = Speller(
            codec, lambda i: i < vocab_size and codec.is_text(i) and i not in eos_ids
        )
        self.eos_token_id = eos_ids[0]
        self.tokens = [
            self._speller.token_bytes(i) or _CONTROL + b"%d" % i for i in range(vocab_size)
        ]

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("expected text")  # the wrapper tries bytes once, to learn which we take
        return list(self._speller.spell(text.encode()))
