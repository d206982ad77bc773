"""An output layer that scores only the tokens that a request is likely to use.

The whole layer is most of a small drafter's cost. A tokenizer numbers its tokens roughly by how
common they are, so a shortlist is the lowest ids, and the others that the request has had so far.
Trimming a draft's vocabulary is the idea of FR-Spec (Zhao et al. 2025).
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from forerun import _kernels
from forerun._kernels import Dtype, Matrix, allocate, packed_bytes
from forerun.arrays import Floats, Ids
from forerun.backends.native.matrix import HALF_PANEL, multiply, padded, unpack
from forerun.drafters.interface import Context, Path
from forerun.drafters.model import guess
from forerun.drafters.trees import Ranking
from forerun.errors import ForerunError
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import Sampler

TRIMMED_FROM = 2**14  # tokens. A smaller layer costs no more than the bookkeeping
_MAX_COMMON = 2**15
_MAX_OWN = 1024  # tokens that a request adds
# A reply that misses its shortlist this often, as one in Chinese may, gets the whole layer.
_MOST_MISSES = 0.15
_MISS_WEIGHT = 1 / 48  # of the newest token in that share
_ROWS_AT_ONCE = 1024


class Scores(NamedTuple):
    ids: Ids  # some of the target's tokens
    logits: Floats  # and theirs

    def likeliest(self, count: int, temperature: float = 1.0) -> Ranking:
        try:
            places, shares = _kernels.top(_kernels.softmax(self.logits, temperature), count)
        except FloatingPointError:
            return []
        return list(zip(self.ids[places].tolist(), shares, strict=True))

    def guesses(
        self, sampler: Sampler, vocab_size: int, path: Path, count: int, *, may_draw: bool = True
    ) -> list[Guess]:
        """The tokens that this request is likeliest to take after `path`."""
        if sampler.mode == "greedy" or (sampler.mode == "unseeded" and not may_draw):
            # As a rule, the leaders spare a scan of the whole vocabulary.
            leaders = self.likeliest(count, sampler.params.temperature or 1.0)
            if sampler.keeps_ranks(token for token, _ in leaders):
                return [Guess(*each) for each in leaders]
        logits = np.full(vocab_size, -np.inf, np.float32)
        logits[self.ids] = self.logits
        return guess(sampler, logits, path, count, may_draw=may_draw)


class Table(Protocol):
    """A matrix with a row for each token. A `Model` is one."""

    def project(self, hidden: Floats) -> Floats: ...
    def output_rows(self, tokens: Sequence[int]) -> Floats: ...


@dataclass(frozen=True)
class PackedTable:
    matrix: Matrix
    threads: int

    def project(self, hidden: Floats) -> Floats:
        return multiply(self.matrix, hidden, self.threads)

    def output_rows(self, tokens: Sequence[int]) -> Floats:
        return unpack(self.matrix, tokens, self.threads)


def common_size(vocab_size: int) -> int:
    """The tokens that are on every shortlist."""
    return vocab_size if vocab_size < TRIMMED_FROM else min(_MAX_COMMON, padded(vocab_size // 4))


class _Excerpt:
    """Some rows of a table, packed."""

    def __init__(self, table: Table, dtype: str, capacity: int) -> None:
        self._table = table
        self._dtype, self._width = Dtype[dtype], table.output_rows([0]).shape[1]
        self._memory = allocate(packed_bytes(self._dtype, capacity, self._width))

    def hold(self, tokens: Sequence[int], unchanged: int = 0) -> None:
        shape = self._dtype, len(tokens), self._width
        self.matrix = Matrix(self._memory[: packed_bytes(*shape)], *shape)
        for first in range(unchanged - unchanged % HALF_PANEL, len(tokens), _ROWS_AT_ONCE):
            rows = self._table.output_rows(tokens[first : first + _ROWS_AT_ONCE])
            self.matrix.fill(rows.ravel().view(np.uint8), Dtype.f32, first // HALF_PANEL, 1)


class Shortlist:
    """One request's. Only its `OutputLayer` changes it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.seen = 0  # of the context's tokens
        self.misses = 0.0
        # The tokens that it adds, in the order of `ids`, and where in the text each last stood.
        self.own: dict[int, int] = {}
        self.excerpts: list[_Excerpt] = []  # of each table, those rows
        self.ids: Ids = np.empty(0, np.intp)


class OutputLayer:
    """One or more tables with the same rows, which are the tokens `ids`."""

    def __init__(
        self,
        tables: Sequence[Table],
        ids: Ids,
        threads: int,
        shortlist_dtype: str | None = None,
        usual: Ids | None = None,
    ) -> None:
        """With a `shortlist_dtype`, it uses shortlists if that pays. Row i must then be token i.

        `usual` are the tokens on every shortlist, if more is known than that low ids are common.
        """
        self._tables = tables
        self._ids = ids
        self._threads = threads
        self._common: list[_Excerpt] = []
        self._usual = ids[: common_size(len(ids))] if usual is None else usual
        self._is_usual = np.isin(ids, self._usual)
        if shortlist_dtype and (size := len(self._usual)) < len(ids):
            with suppress(ForerunError):  # a transformers model may not show its weights
                common = [_Excerpt(table, shortlist_dtype, size) for table in tables]
                for excerpt in common:
                    excerpt.hold(self._usual.tolist())
                self._common, self._dtype = common, shortlist_dtype
        self.nbytes = sum(each.matrix.nbytes for each in self._common)  # besides the tables'
        read = self._common[0] if self._common else tables[0]  # by a call, as a rule
        self.step_bytes = read.matrix.nbytes if isinstance(read, _Excerpt | PackedTable) else 0

    def scores(
        self, states: Floats, shortlists: Sequence[Shortlist], table: int = 0
    ) -> list[Scores]:
        """For each row of `states`, which belongs to the shortlist at its place."""
        if not self._common:
            return [Scores(self._ids, row) for row in self._tables[table].project(states)]
        for shortlist in set(shortlists):
            self._catch_up(shortlist)
        scores: dict[int, Scores] = {}
        if lost := [row for row, each in enumerate(shortlists) if each.misses > _MOST_MISSES]:
            whole = self._tables[table].project(states[lost])
            scores = {row: Scores(self._ids, each) for row, each in zip(lost, whole, strict=True)}
        if rows := [row for row in range(len(states)) if row not in scores]:
            common = multiply(self._common[table].matrix, states[rows], self._threads)
            for shortlist, group in groupby(rows, shortlists.__getitem__):
                own = list(group)
                logits, common = common[: len(own)], common[len(own) :]
                if shortlist.own:
                    added = multiply(shortlist.excerpts[table].matrix, states[own], self._threads)
                    logits = np.concatenate([logits, added], axis=1)
                for row, each in zip(own, logits, strict=True):
                    scores[row] = Scores(shortlist.ids, each)
        return [scores[row] for row in range(len(states))]

    def _catch_up(self, shortlist: Shortlist) -> None:
        context, own, before = shortlist.context, shortlist.own, len(shortlist.own)
        for place in range(shortlist.seen, len(context.tokens)):
            token = context.tokens[place]
            missed = not self._is_usual[token] and token not in own
            if not self._is_usual[token]:
                own[token] = place
            if place >= context.num_prompt:
                shortlist.misses += _MISS_WEIGHT * (missed - shortlist.misses)
        is_new, shortlist.seen = not shortlist.seen, len(context.tokens)
        if len(own) == before and not is_new:
            return
        tokens = list(own)
        if len(tokens) > _MAX_OWN:
            tokens, before = sorted(own, key=own.__getitem__)[-_MAX_OWN // 2 :], 0
            shortlist.own = {token: own[token] for token in tokens}
        if tokens and not shortlist.excerpts:
            shortlist.excerpts = [_Excerpt(table, self._dtype, _MAX_OWN) for table in self._tables]
        for excerpt in shortlist.excerpts:
            excerpt.hold(tokens, before)
        shortlist.ids = np.concatenate([self._usual, np.array(tokens, np.intp)])
