"""What the engine asks of a model.

Every pass appends a small tree of tokens to a cache. A prompt chunk is a chain, plain decoding is
a tree of one token, and a batch is a list of segments.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from forerun import _kernels
from forerun.arrays import Bytes, Floats
from forerun.models.spec import FINAL

States = Mapping[int, Floats]  # by tap: (rows, hidden_size)


class Output:
    """Rows are in the order of the segments.

    Decoding asks only for what it needs of a row, so that logits can stay on their device.
    """

    def __init__(self, logits: Floats, states: States | None = None) -> None:
        self._logits = logits
        self.states = states or {}

    @property
    def logits(self) -> Floats:
        """All of them: (logit rows, vocab_size)."""
        return self._logits

    def row(self, index: int) -> Floats:
        return self.logits[index, :]

    def best(self, index: int, count: int) -> tuple[list[int], list[float]]:
        """The tokens with a row's highest logits, and those logits."""
        return _kernels.top(self.row(index), count, -math.inf)

    def log_total(self, index: int) -> float:
        """Less this, a row's logits are log-probabilities. NaN if they cannot be."""
        return _kernels.log_total(self.row(index))

    def favourite(self, index: int) -> int | None:
        """The token whose logit is above all others, if that is known without reading the row."""
        return None

    def part(self, rows: slice, states: States) -> "Output":
        return Output(self.logits[rows], states)


class Cache(Protocol):
    """What a model remembers of one sequence: committed tokens, then a tree of pending ones.

    Pending tokens are numbered from 0 in the order that passes added them, over any number of
    passes, until `commit` or `truncate`. Every method either succeeds or raises and changes
    nothing. One thread uses a cache at a time, and dropping it frees its memory.
    """

    fingerprint: str  # that of its `ModelInfo`

    def __len__(self) -> int:
        """The number of committed tokens."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep these pending tokens, a chain from the committed end, and drop the others."""

    def reachable(self, length: int) -> int:
        """The greatest length up to this one that `truncate` and `fork` can go back to.

        Sliding and recurrent layers do not keep their whole past.
        """

    def mark(self, lengths: Collection[int]) -> None:
        """Save the state at these lengths, and at no others, so that they stay reachable.

        A length that is out of reach already stays so. A fork has the states up to its length.
        """

    def truncate(self, length: int) -> None:
        """Keep the first `length` committed tokens, and nothing pending."""

    def fork(self, length: int) -> "Cache":
        """An independent cache that starts with the first `length` committed tokens."""


class Piece(NamedTuple):
    """Some of a cache's memory, which follows from so many tokens and shows nothing of the next."""

    length: int
    kind: str


# Any thread may get the bytes, at any later time. None is for those of a mark that is out of reach.
Contents = Mapping[Piece, Callable[[], Bytes] | None]


class StorableCache(Cache, Protocol):
    def contents(self) -> Contents:
        """What it takes to go on from its end, or from one of its marks."""

    def lacks(self, length: int) -> Iterator[Piece]:
        """What would extend it to a greater length, the earliest of each kind first."""

    def extended(self, length: int) -> tuple[Self, Mapping[Piece, Bytes]]:
        """A cache of that length, and the memory of those pieces, which the caller must fill."""


@dataclass(frozen=True)
class Segment:
    """Tokens to append to one cache. Positions and attention masks follow from `parents`."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # each token's parent among the pending; -1 is the committed end
    logit_rows: Sequence[int]  # ascending indices into `tokens`; may be empty


class Taps(NamedTuple):
    """The hidden states that a pass is to return.

    Tap i is the input of layer i, so tap `num_layers` is the output of the last, before its norm.
    """

    layers: frozenset[int] = frozenset()
    every_row: bool = False  # or only the logit rows, so that the others may stop early

    def joined(self, other: "Taps") -> "Taps":
        return Taps(self.layers | other.layers, self.every_row or other.every_row)


NO_TAPS = Taps()
NEWEST_FINAL = Taps(frozenset([FINAL]))


class CacheBounds(NamedTuple):
    """How the size of a cache that forgets differs from so many bytes for each token."""

    sliding_bytes_per_token: int  # the part of those that is kept only for the latest tokens
    sliding_tokens: int
    state_bytes: int  # whatever the length

    def extra_bytes(self, tokens: int, states: int) -> int:
        """`states` counts the saved ones and the present one."""
        dropped = max(0, tokens - states * self.sliding_tokens)
        return states * self.state_bytes - dropped * self.sliding_bytes_per_token


class WeightShare(NamedTuple):
    nbytes: int
    share: float  # of those weights that one row reads: below 1 for experts


@dataclass(frozen=True)
class ModelInfo:
    name: str
    backend: str  # "native" or "torch"
    dtype: str  # f32, bf16, f16, q8, q5 or q4
    device: str  # "cpu", or a torch device such as "cuda:0"
    runs_on: str  # for people: "avx2 kernels, 2 threads"
    vocab_size: int
    hidden_size: int
    num_layers: int
    context: int  # by default
    max_context: int  # on request, which RoPE scaling may make longer
    weight_bytes: int
    cache_bytes_per_token: int
    cache_bounds: CacheBounds | None = None  # None if a cache can go back to any length
    reads: tuple[WeightShare, ...] = ()  # by default, every row reads all weights
    # The multiply-adds of one row for each cached token, if the back end knows its layers.
    attention_products: int | None = None
    prompt_layers: int | None = None  # that a row without logits goes through, if not all
    chunk_tokens: int | None = None  # of a prompt in one pass, if not the device's usual number
    free_device_bytes: int | None = None  # room for caches after loading, if the device tells
    trees: bool = True  # if not, the pending tokens of a cache must form a chain
    rollback: bool = True  # if not, all pending tokens are committed, and nothing is cut or forked
    files: tuple[Path, ...] = ()  # that passes still read
    version: Callable[[], int] = int  # of the weights, if their owner may change them
    # Stands for all that decides the bits of a cache besides its tokens. It is empty if they also
    # depend on how the cache was filled, and otherwise each cache is a `StorableCache`.
    fingerprint: str = ""

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def pass_bytes(self, rows: int = 1) -> float:
        """The weights that a pass reads, if its rows choose their experts independently."""
        reads = self.reads or [WeightShare(self.weight_bytes, 1)]
        return sum(nbytes * (1 - (1 - share) ** rows) for nbytes, share in reads)


class Model(Protocol):
    """A causal language model. One thread calls it at a time."""

    @property
    def info(self) -> ModelInfo: ...

    def new_cache(self) -> Cache: ...

    def forward(self, segments: Sequence[Segment], *, taps: Taps = NO_TAPS) -> Output:
        """Run one pass over segments with distinct caches. If it raises, no cache has changed."""

    def project(self, hidden: Floats) -> Floats:
        """The output layer, without multiplier or cap: (rows, hidden_size) -> (rows, vocab)."""

    def output_rows(self, tokens: Sequence[int]) -> Floats:
        """The output layer's weights for these tokens. Raises ForerunError if it cannot."""

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        """Without any multiplier: (tokens, hidden_size). Raises ForerunError if it cannot."""

    def without_layers(self, layers: Collection[int]) -> "Model":
        """This model minus some layers, sharing its weights. Raises ForerunError if it cannot."""


def split(output: Output, segments: Sequence[Segment], taps: Taps) -> Iterator[Output]:
    """Each segment's part of a pass's output."""
    first_logits = first_state = 0
    for segment in segments:
        logits = slice(first_logits, first_logits := first_logits + len(segment.logit_rows))
        count = len(segment.tokens if taps.every_row else segment.logit_rows)
        rows = slice(first_state, first_state := first_state + count)
        yield output.part(logits, {tap: own[rows] for tap, own in output.states.items()})


def chain(cache: Cache, tokens: Sequence[int], logit_rows: Sequence[int] = ()) -> Segment:
    """A segment in which each token follows the one before, for a cache with nothing pending."""
    return Segment(cache, tokens, range(-1, len(tokens) - 1), logit_rows)
