"""What the engine asks of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from forerun.arrays import Floats
from forerun.backends.interface import Cache, Model
from forerun.sampling.sampler import Sampler
from forerun.sampling.tree import Node


@runtime_checkable
class Drafter(Protocol):
    """A plug-in. Its guesses are checked as point masses, so it cannot change the output."""

    def propose(self, token_ids: Sequence[int], max_tokens: int) -> Sequence[int]:
        """Guess at most `max_tokens` tokens to follow `token_ids`, the prompt and reply so far."""


@dataclass(eq=False)
class Context:
    """One request, as drafters see it. The engine keeps it current; they only read it."""

    tokens: list[int]  # the prompt and the reply so far
    num_prompt: int
    sampler: Sampler
    prediction: Sequence[int] = ()
    hidden: Floats | None = None  # the target's state from which tokens[-1] was picked, if tapped


class Guess(NamedTuple):
    token: int
    confidence: float  # the drafter's own estimate that this is right if its parent is
    draft_probs: Floats | None = None  # what `token` was drawn from; None for a point mass
    then: Sequence["Guess"] = ()  # guesses at the token after this one, likeliest first


class Ask(NamedTuple):
    """A call for guesses at what follows some nodes of one request's draft."""

    context: Context
    nodes: Sequence[Node]  # parents before children; a round's first ask starts with the root
    depth: int  # no guess may lie deeper than this below the root
    width: int  # how many alternatives for one position are welcome


class Proposer:
    """A source of guesses, shared by all requests and called from the engine's thread only.

    One with a `model` guesses a token deeper at each call, and is called again for as long as that
    pays. Any other is asked once a round, about the root, and answers with a whole chain or tree.
    The hooks do nothing unless a drafter keeps state.
    """

    name: str
    model: Model | None = None
    borrows_cache = False  # whether `model` works on the target's cache, and leaves nothing there
    taps = False  # whether it needs `Context.hidden`

    def propose(self, asks: Sequence[Ask]) -> list[list[Sequence[Guess]]]:
        """For each node of each ask, the guesses that follow it. A drawn guess comes first."""
        raise NotImplementedError

    def serves(self, context: Context) -> bool:
        """Whether it can guess for this request now."""
        return True

    def open(self, context: Context, cache: Cache | None) -> None:
        """A request starts. With a `model`, `cache` is the drafter's to keep up for it."""

    def unread(self, context: Context) -> int:
        """How many known tokens its `model` must read before it can guess."""
        return 0

    def read(self, context: Context, length: int) -> None:
        """Have its `model` read the request's first `length` tokens now."""

    def observe(self, context: Context) -> None:
        """A round has ended, and `context.tokens` has grown."""

    def close(self, context: Context) -> None:
        """A request has ended."""

    def forget(self) -> None:
        """Drop what was remembered from requests that have ended."""
