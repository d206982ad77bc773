"""Which tokens start with some bytes."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.tokenizer.codec import Codec


class PrefixIndex:
    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self._codec = codec
        self._vocab_size = vocab_size

    def longer_than(self, prefix: bytes) -> NDArray[np.intp]:
        """The ordinary tokens that start with `prefix` and go on."""
        spellings, ids = self._sorted
        first = bisect_right(spellings, prefix)
        return ids[first : bisect_left(spellings, prefix + b"\xff\xff", first)]  # never in UTF-8

    @cached_property
    def _sorted(self) -> tuple[list[bytes], NDArray[np.intp]]:
        """Made at the first guess, so that it does not delay the first token."""
        codec = self._codec
        spellings = {i: codec.token_bytes(i) for i in range(self._vocab_size) if codec.is_text(i)}
        ids = sorted(spellings, key=spellings.__getitem__)
        return [spellings[i] for i in ids], np.array(ids, np.intp)
