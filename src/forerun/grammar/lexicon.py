"""A model's tokens as llguidance needs them: each with the very bytes that it adds to a reply.

Left to read a tokenizer itself, llguidance takes every added token like `<think>` for a control
token. A string that must hold such text could then not be written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from forerun.grammar.constraint import refusal
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import Speller

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CONTROL = b"\xff"  # starts the bytes of a token that llguidance must never allow as text


def index_vocabulary(
    codec: Codec, vocab_size: int, eos_ids: Sequence[int], field: str
) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    if not codec.spells_bytes:
        raise refusal(
            "needs a byte-level or byte-fallback tokenizer, and this model has another", field
        )
    wrapper = TokenizerWrapper(_Tokenizer(codec, vocab_size, eos_ids))
    return LLTokenizer(wrapper, eos_token=list(eos_ids))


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
