"""Drafting from a grammar: the tokens that it leaves the model no choice about."""

from collections.abc import Sequence

from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState
from forerun.sampling.guess import Guess


class _State(DraftState):
    @property
    def can_guess(self) -> bool:
        constraint = self.context.sampler.constraint
        return constraint is not None and constraint.binds


class GrammarDrafter(Drafter[_State]):
    name = "grammar"

    def open(self, context: Context, earlier: _State | None = None) -> _State:
        return _State(context)

    def propose(self, asks: Sequence[Ask[_State]]) -> list[Answer]:
        return [{(): _chain(ask)} for ask in asks]


def _chain(ask: Ask[_State]) -> list[Guess]:
    constraint = ask.state.context.sampler.constraint
    guesses: list[Guess] = []
    for token, chance in reversed(constraint.foresee()[: ask.depth] if constraint else []):
        guesses = [Guess(token, chance, children=guesses)]
    return guesses
