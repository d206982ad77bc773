"""Guesses that follow one another, for drafters that have no probabilities of their own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from forerun.drafters.interface import Answer, Ask, Drafter, DraftState
from forerun.sampling.guess import Guess

EVEN_MATCH = 3  # a match of this many tokens is first taken to go on half of the time


class ChainState(DraftState, ABC):
    @abstractmethod
    def continuation(self, depth: int) -> tuple[Sequence[int], int]:
        """A run of tokens, and how many before it already agree with where it was found."""


_State = TypeVar("_State", bound=ChainState)


class ChainDrafter(Drafter[_State]):
    """A drafter that answers with one run of tokens."""

    def propose(self, asks: Sequence[Ask[_State]]) -> list[Answer]:
        return [{(): _chain(*ask.state.continuation(ask.depth))} for ask in asks]


def _chain(tokens: Sequence[int], matched: int) -> list[Guess]:
    """The longer a match has held, the likelier it is to go on. The policy learns how likely."""
    guesses: list[Guess] = []
    for offset in reversed(range(len(tokens))):
        run = matched + offset
        guesses = [Guess(tokens[offset], run / (run + EVEN_MATCH), children=guesses)]
    return guesses
