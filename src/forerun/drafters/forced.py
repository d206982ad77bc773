"""Drafting from a grammar: the tokens that it leaves the model no choice about."""

from collections.abc import Sequence

from forerun.drafters.interface import Answer, Ask, Drafter, DraftState
from forerun.drafters.trees import one_chain


class _State(DraftState):
    @property
    def can_guess(self) -> bool:
        constraint = self.context.sampler.constraint
        return constraint is not None and constraint.binds

    def foresee(self) -> Sequence[tuple[int, float]]:
        constraint = self.context.sampler.constraint
        return constraint.foresee() if constraint else ()


class GrammarDrafter(Drafter[_State]):
    name = "grammar"
    state_type = _State

    def propose(self, asks: Sequence[Ask[_State]]) -> list[Answer]:
        return [one_chain(ask.state.foresee()[: ask.depth]) for ask in asks]
