"""Drafting from the caller's prediction of the reply, finding its place again after an edit."""

from collections.abc import Sequence

from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState
from forerun.drafters.lookup import as_string, longest_suffix
from forerun.drafters.trees import copied_chain

_SURE = 8  # a match this long fixes the place
_LOOK_BACK = 32


class _Alignment(DraftState):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._predicted = as_string(context.prediction)
        self._cursor = 0  # the predicted token that should come next
        self._matched = _SURE  # a prediction is trusted to start where the reply does
        self._anchor = 0  # the last sure place
        self._followed = context.num_prompt

    @property
    def can_guess(self) -> bool:
        return bool(self._predicted)

    def continuation(self, depth: int) -> tuple[Sequence[int], int]:
        """A run of tokens, and how many before it already agree with the reply."""
        tokens, start = self.context.tokens, self.context.num_prompt
        for index in range(self._followed, len(tokens)):
            if self._predicted.startswith(chr(tokens[index]), self._cursor):
                self._cursor += 1
                self._matched += 1
            else:
                self._realign(tokens[max(start, index + 1 - _LOOK_BACK) : index + 1])
            if self._matched >= _SURE:
                self._anchor = self._cursor
        self._followed = len(tokens)
        return self.context.prediction[self._cursor : self._cursor + depth], max(1, self._matched)

    def _realign(self, recent: Sequence[int]) -> None:
        """Go to the longest match; of equals, to the nearest, preferring not to go back.

        The empty match is at the anchor, so after new text it waits for the reply to come back.
        """
        predicted, anchor = self._predicted, self._anchor
        match = longest_suffix(as_string(recent), predicted)
        starts = (
            predicted.find(match, max(0, anchor - len(match))),
            predicted.rfind(match, 0, anchor),
        )
        ends = [start + len(match) for start in starts if start >= 0]
        self._cursor = min(ends, key=lambda end: max(end - anchor, 4 * (anchor - end)))
        self._matched = len(match)


class PredictionDrafter(Drafter[_Alignment]):
    name = "prediction"
    state_type = _Alignment

    def propose(self, asks: Sequence[Ask[_Alignment]]) -> list[Answer]:
        return [copied_chain(*ask.state.continuation(ask.depth)) for ask in asks]
