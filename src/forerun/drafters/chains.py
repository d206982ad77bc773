"""Guesses that follow one another, for drafters that have no probabilities of their own."""

from collections.abc import Sequence

from forerun.drafters.interface import Ask, Guess, Proposer


class ChainDrafter(Proposer):
    """A drafter that answers with one run of tokens."""

    def continuation(self, ask: Ask) -> tuple[Sequence[int], int]:
        """The run, and how many tokens before it already agree with where it was found."""
        raise NotImplementedError

    def propose(self, asks: Sequence[Ask]) -> list[list[Sequence[Guess]]]:
        return [[_chain(*self.continuation(ask))] for ask in asks]


def _chain(tokens: Sequence[int], matched: int) -> Sequence[Guess]:
    """The longer a match has held, the likelier it is to go on. The policy learns how likely."""
    then: Sequence[Guess] = ()
    for offset in reversed(range(len(tokens))):
        run = matched + offset
        then = (Guess(tokens[offset], run / (run + 3), None, then),)
    return then
