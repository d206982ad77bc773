"""One request's text in the draft model's own tokens, and that model's cache of them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _kernels
from forerun.arrays import Floats
from forerun.backends.interface import Model, Segment
from forerun.backends.prefill import prefill
from forerun.drafters.interface import Disk
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.spelling import (
    Ids,
    Speller,
    shared_length,
    split_unfinished,
    starts_character,
)

# The last tokens of a text, which more text may cut differently. Only these are cut anew, so a
# round's work does not grow with the text.
_UNSETTLED = 4
_REWRITTEN = 16  # more tokens than a template puts between the last message and the reply
_MARK_EVERY = 128  # tokens: what a cache that forgets may read again if the text is cut anew
_CHOICES = 4  # tokens taken from a row. Some will be the same guess, or none, for the target
_LEAST_PROBABILITY = 1e-30  # keeps a logarithm finite


class PrefixIndex:
    """Which tokens start with some bytes."""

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


class Continuation(NamedTuple):
    """One more token that the draft model may write."""

    ids: Ids  # those after the anchor, this one included
    data: bytes  # what it adds to the text
    share: float  # its probability


class _Row(NamedTuple):
    probs: Floats  # of the token after it
    log_chance: float  # of the tokens from the anchor to it


class Reader:
    """A text that ends in " un" may go on as " un" + "to", or as " unless" in one token.

    So the model's last tokens stay open. The anchor is the first place where a longer token could
    start, and a round's rows form a tree from the token before it.
    """

    def __init__(self, model: Model, speller: Speller, index: PrefixIndex, ids: list[int]) -> None:
        self._model = model
        self._speller = speller
        self._index = index
        self._ids = ids
        self._unspelled = b""  # the start of a character that the vocabulary has only whole
        self._cache = model.new_cache()
        self._marks: list[int] = []  # near the end of the prompt, and of the reply so far
        self._anchor = len(ids)
        self._rows: dict[Ids, _Row] = {}  # by the tokens after the anchor
        self._pending: dict[tuple[int, int], int] = {}  # the cache's, by their parent and token

    @property
    def is_empty(self) -> bool:
        return not self._ids

    @property
    def unread(self) -> int:
        return max(0, self._anchor - 1 - len(self._cache))

    def reusable(self, ids: Sequence[int]) -> int:
        """How much of its cache holds the start of these tokens."""
        return self._cache.reachable(shared_length(ids, self._ids))

    def reuse(self, earlier: "Reader") -> None:
        self._cache = earlier._cache.fork(earlier.reusable(self._ids[: self.unread]))

    def restore(self, disk: Disk) -> None:
        self._cache = disk.restore(self._cache, self._ids[: self.unread])

    def keep(self, disk: Disk) -> None:
        disk.keep(self._cache, self._ids)

    def mark(self) -> None:
        """Keep the text so far within reach, but for its end, which a next turn may rewrite."""
        self._marks = [len(self._ids) - _REWRITTEN]
        self._cache.mark(self._marks)

    def extend(self, data: bytes, window: int) -> None:
        """The text has grown. Past `window` tokens, it goes on from the more recent half."""
        settled = self._settled()
        old = self._ids[settled:]
        text = self._speller.join(old) + self._unspelled + data
        self._ids[settled:] = new = self._spell(text)
        self._unspelled = _unspelled(text, self._speller.join(new))
        # Pending tokens are found by their ids, so only committed ones can be out of date.
        valid = settled + shared_length(old, new)
        valid = valid if valid < len(self._cache) else len(self._ids)
        if len(self._ids) > window:
            del self._ids[1 : -(window // 2)]  # models lean on a first token, such as BOS
            valid = 0
        self._anchor, self._rows = self._find_anchor(), {}
        self._commit(max(0, min(valid, self._anchor - 1)))
        if self._marks and len(self._cache) > self._marks[-1] + _MARK_EVERY:
            self._marks[1:] = [len(self._cache)]
            self._cache.mark(self._marks)

    def end_round(self) -> None:
        """Drop the rows of guesses that will not be verified."""
        self._rows = {}
        self._commit(max(0, self._anchor - 1))

    def prefill(self) -> None:
        """Read the tokens before the first row."""
        prefill(self._model, self._cache, self._ids[len(self._cache) : max(0, self._anchor - 1)])

    def readings(self, guessed: bytes) -> list[Ids]:
        """The tokens after the anchor, should the text go on like this."""
        return self._speller.readings(self._open_text() + guessed)

    def has_read(self, ids: Ids) -> bool:
        return ids in self._rows

    def read(self, wanted: Iterable[Ids]) -> Generator[Segment, Floats, None]:
        """Give these tokens rows, as far as they fit. Yields passes, and is sent their logits."""
        room = self._model.info.context - self._anchor
        branches = [ids[:room] for ids in wanted]
        if self._model.info.trees:
            yield from self._read(branches)
            return
        for ids in branches:
            if ids not in self._rows:
                self._commit(self._anchor - 1)
                yield from self._read([ids])

    def after(self, ids: Ids) -> Iterator[Continuation]:
        """The likeliest tokens to follow these."""
        if row := self._rows.get(ids):
            for token, p in zip(*_kernels.top(row.probs, _CHOICES), strict=True):
                yield Continuation((*ids, token), self._speller.token_bytes(token), p)

    def after_text(self, guessed: bytes) -> tuple[list[Continuation], float]:
        """The likeliest ways to go past the end of a text, and the share of all others."""
        text, readings = self._open_text() + guessed, self.readings(guessed)
        cuts = {
            ids[: max(0, len(ids) - n)]: None for ids in readings for n in range(_UNSETTLED + 1)
        }
        rows = {ids: self._rows[ids] for ids in cuts if ids in self._rows}
        likeliest = max((row.log_chance for row in rows.values()), default=0.0)
        spelled = self._speller.join(readings[-1])  # without what the vocabulary lacks
        spelled += _unspelled(text, spelled)
        found, others = [], 0.0
        for ids, row in rows.items():
            chance = math.exp(row.log_chance - likeliest)
            if not (rest := spelled[len(self._speller.join(ids)) :]):
                ways = [way._replace(share=chance * way.share) for way in self.after(ids)]
                found += ways
                others += max(0.0, chance - sum(way.share for way in ways))
            elif len(longer := self._index.longer_than(rest)):
                for i, p in zip(*_kernels.top(row.probs[longer], _CHOICES), strict=True):
                    data = self._speller.token_bytes(token := int(longer[i]))[len(rest) :]
                    found.append(Continuation((*ids, token), data, chance * p))
        return found, others

    def _settled(self) -> int:
        """How many tokens stay as they are. The tokenizer needs the rest to start a character."""
        last = max(0, len(self._ids) - _UNSETTLED)
        starts = range(last, max(0, last - _UNSETTLED), -1)
        whole = (n for n in starts if starts_character(self._speller.token_bytes(self._ids[n])))
        return next(whole, starts.stop)

    def _spell(self, text: bytes) -> Ids:
        """An unfinished character can join the last token, but leaves the others as they are."""
        whole, unfinished = split_unfinished(text)
        ids = self._speller.spell(whole)
        if not unfinished:
            return ids
        return ids[:-1] + self._speller.spell(self._speller.join(ids[-1:]) + unfinished)

    def _open_text(self) -> bytes:
        return self._speller.join(self._ids[self._anchor :]) + self._unspelled

    def _find_anchor(self) -> int:
        count = len(self._ids)
        for start in range(max(1, count - _UNSETTLED), count):
            rest = self._speller.join(self._ids[start:]) + self._unspelled
            if len(self._index.longer_than(rest)):
                return start
        return count

    def _commit(self, length: int) -> None:
        """Keep up to `length` tokens in the cache, pending ones included, and drop the rest."""
        path = [-1]
        for token in self._ids[len(self._cache) : length]:
            if (row := self._pending.get((path[-1], token))) is None:
                break
            path.append(row)
        if length < len(self._cache):
            self._cache.truncate(self._cache.reachable(length))
        elif self._pending:
            self._cache.commit(path[1:])
        self._pending = {}

    def _read(self, branches: Sequence[Ids]) -> Generator[Segment, Floats, None]:
        known = self._ids[len(self._cache) : self._anchor]
        tokens: list[int] = []
        parents: list[int] = []
        scored: dict[Ids, int] = {}
        for ids in branches:
            node = -1
            for depth, token in enumerate((*known, *ids), 1 - len(known)):
                if (node, token) not in self._pending:
                    self._pending[node, token] = len(self._pending)
                    if depth >= 0 and ids[:depth] not in self._rows:
                        scored[ids[:depth]] = len(tokens)
                    tokens.append(token)
                    parents.append(node)
                node = self._pending[node, token]
        if not tokens:
            return
        logits = yield Segment(self._cache, tokens, parents, list(scored.values()))
        for ids, row in zip(scored, logits, strict=True):
            self._add_row(ids, row)

    def _add_row(self, ids: Ids, logits: Floats) -> None:
        try:
            probs = _kernels.softmax(logits, 1.0)
        except FloatingPointError:  # NaN from the draft, which then has no guess here
            return
        if not ids:
            self._rows[ids] = _Row(probs, 0.0)
        elif parent := self._rows.get(ids[:-1]):
            chance = max(float(parent.probs[ids[-1]]), _LEAST_PROBABILITY)
            self._rows[ids] = _Row(probs, parent.log_chance + math.log(chance))


def _unspelled(text: bytes, spelled: bytes) -> bytes:
    """The start of a character at the end of a text, if its tokens lack that."""
    _, unfinished = split_unfinished(text)
    return b"" if spelled.endswith(unfinished) else unfinished
