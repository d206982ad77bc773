"""What the engine asks of a drafter.

A `Drafter` is shared by all requests. For each request it opens a `DraftState`, which owns all
that the drafter knows about that request, its KV cache included. The engine's thread alone calls
them, in this order:

    open; for each round: propose (as often as it pays), end_draft, scored, receive, commit; close
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

from forerun.arrays import Floats
from forerun.backends.interface import Cache, CacheBounds, ModelInfo, Output
from forerun.sampling.guess import Guess
from forerun.sampling.sampler import Sampler
from forerun.traits import Traits

Path = tuple[int, ...]  # a place in a draft, as the guessed tokens that lead there; () is the root

_Cache = TypeVar("_Cache", bound=Cache)


class Disk:
    """The caches that a request may keep on disk and get back. This base class keeps none.

    A cache is found by its fingerprint and its tokens, which start with those that it holds.
    """

    keeps = False

    def shared(self, cache: Cache, tokens: Sequence[int]) -> int:
        """How far a stored cache has the same pages, whether or not it can go on from there."""
        return 0

    def reach(self, cache: Cache, tokens: Sequence[int]) -> int:
        """The length that `restore` would give, if no file is damaged."""
        return len(cache)

    def restore(self, cache: _Cache, tokens: Sequence[int]) -> _Cache:
        """A cache with as many more of these tokens as are stored, or else the same one."""
        return cache

    def keep(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Store its pages, and its state at its end and its marks, in the background."""


@dataclass(eq=False)
class Context:
    """One request, as drafters see it. The engine keeps it current; they only read it."""

    tokens: list[int]  # the prompt and the reply so far
    num_prompt: int
    sampler: Sampler
    prediction: Sequence[int] = ()
    source: object = None  # the `Chat` that the prompt was made from, if any
    cold: bool = False  # if so, nothing that other requests left may be used
    target_cache: Cache | None = None  # while the request runs: some of `tokens`, never the last
    marks: Sequence[int] = ()  # the lengths from which later requests are likely to start
    disk: Disk = field(default_factory=Disk)


class DraftState:
    """One drafter's knowledge of one request. This base class keeps none."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def can_guess(self) -> bool:
        return True

    @property
    def unread(self) -> int:
        """How many known tokens it must prefill before it can guess."""
        return 0

    def prefill(self) -> None:
        """Take in those tokens now."""

    def end_draft(self) -> None:
        """The draft is complete, and the target is about to verify it."""

    def scored(self, paths: Sequence[Path], output: Output) -> None:
        """The target's logits at these places, refused or not, before `context.tokens` grows."""

    def receive(self, states: Floats) -> None:
        """The drafter's taps, side by side, for the newest tokens in the target's cache.

        Every token of the reply has its turn. Of the prompt, only the last is sure to.
        """

    def commit(self) -> None:
        """The round has ended, and `context.tokens` has grown."""

    def close(self) -> Self | None:
        """The request has ended. Returns itself if it is worth keeping with the prefix."""
        return None


State = TypeVar("State", bound=DraftState)


class Ask(NamedTuple, Generic[State]):
    """A call for guesses at what follows some places in one request's draft."""

    state: State
    paths: Sequence[Path]  # parents before children; a round's first ask starts with the root
    depth: int  # no guess may lie deeper than this below the root
    width: int  # how many alternatives for one position are welcome


# The guesses that follow each path of an ask, parents first. A stepwise drafter may add other
# places, and its point masses there replace those that it gave before.
Answer = dict[Path, list[Guess]]


@dataclass(frozen=True)
class Footprint:
    """The memory that a drafter takes."""

    own_bytes: int = 0  # the weights that it does not share with the target
    cache_bytes_per_token: int = 0
    cache_bounds: CacheBounds | None = None  # as in `ModelInfo`
    max_cache_bytes: int | None = None  # for one request, if it keeps only a window of the text
    free_device_bytes: int | None = None  # as in `ModelInfo`

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        """Of a draft model with its own weights and cache."""
        return cls(
            own_bytes=info.weight_bytes,
            cache_bytes_per_token=info.cache_bytes_per_token,
            cache_bounds=info.cache_bounds,
            free_device_bytes=info.free_device_bytes,
        )


class Drafter(ABC, Generic[State]):
    name: str  # in statistics, and the origin of its accepted tokens
    taps: Sequence[int] = ()  # the target's hidden states that it receives, as in `Taps`
    state_type: type[State]  # for `open`, if a state is made from the context alone
    traits = Traits()
    footprint = Footprint()

    def open(self, context: Context, earlier: State | None = None) -> State:
        """A request starts, with a prefix in `context.target_cache`.

        `earlier` is the state of the request that this prefix came from. It must not change.
        """
        return self.state_type(context)

    @abstractmethod
    def propose(self, asks: Sequence[Ask[State]]) -> list[Answer]:
        """Answer several requests at once. A guess that was drawn at random comes first."""

    def describe(self) -> str:
        """For the line that says what was loaded."""
        return self.name

    def forget(self) -> None:
        """Drop what was remembered from requests that have ended."""
