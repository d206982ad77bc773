"""What the engine asks of a model.

Every pass appends a small tree of tokens to a cache. A prompt chunk is a chain, plain decoding is
a tree of one token, and a batch is a list of segments.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from forerun.arrays import Floats


class Cache(Protocol):
    """The keys and values of one sequence: committed tokens, then a tree of pending ones.

    Pending tokens are numbered from 0 in the order that passes added them, over any number of
    passes, until `commit` or `truncate`. Every method either succeeds or raises and changes
    nothing. One thread uses a cache at a time, and dropping it frees its memory.
    """

    def __len__(self) -> int:
        """The number of committed tokens."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep these pending tokens, a chain from the committed end, and drop the others."""

    def truncate(self, length: int) -> None:
        """Keep the first `length` committed tokens, and nothing pending."""

    def fork(self, length: int) -> "Cache":
        """An independent cache that starts with the first `length` committed tokens."""


@dataclass(frozen=True)
class Segment:
    """Tokens to append to one cache. Positions and attention masks follow from `parents`."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # each token's parent among the pending; -1 is the committed end
    logit_rows: Sequence[int]  # ascending indices into `tokens`; may be empty


@dataclass(frozen=True)
class Output:
    """One row for each logit row of each segment, in order."""

    logits: Floats  # (rows, vocab_size)
    hidden: Floats | None = None  # (rows, hidden_size): the output layer's input, if tapped


@dataclass(frozen=True)
class ModelInfo:
    name: str
    backend: str  # "native" or "torch"
    dtype: str  # f32, bf16, f16, q8 or q4
    device: str  # "cpu", or a torch device such as "cuda:0"
    runs_on: str  # for people: "avx2 kernels, 2 threads"
    vocab_size: int
    hidden_size: int
    num_layers: int
    context: int  # by default
    max_context: int  # on request, which RoPE scaling may make longer
    weight_bytes: int
    cache_bytes_per_token: int
    free_device_bytes: int | None = None  # room for caches after loading, if the device tells
    trees: bool = True  # if not, the pending tokens of a cache must form a chain
    rollback: bool = True  # if not, all pending tokens are committed, and nothing is cut or forked

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"


class Model(Protocol):
    """A causal language model. One thread calls it at a time."""

    @property
    def info(self) -> ModelInfo: ...

    def new_cache(self) -> Cache: ...

    def forward(self, segments: Sequence[Segment], *, taps: bool = False) -> Output:
        """Run one pass over segments with distinct caches. If it raises, no cache has changed."""

    def project(self, hidden: Floats) -> Floats:
        """The output layer, without multiplier or cap: (rows, hidden_size) -> (rows, vocab)."""

    def layer_states(self, tokens: Sequence[int]) -> Floats:
        """The hidden states before each layer and after the last, each up to a positive factor.

        Their shape is (num_layers + 1, tokens, hidden_size). Raises ForerunError if it cannot.
        """

    def without_layers(self, layers: Collection[int]) -> "Model":
        """This model minus some layers, sharing its weights. Raises ForerunError if it cannot."""


def chain(cache: Cache, tokens: Sequence[int], logit_rows: Sequence[int] = ()) -> Segment:
    """A segment in which each token follows the one before, for a cache with nothing pending."""
    return Segment(cache, tokens, range(-1, len(tokens) - 1), logit_rows)
