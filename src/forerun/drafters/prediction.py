"""Drafting from the caller's prediction of the reply, finding its place again after an edit."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from forerun.drafters.chains import ChainDrafter, ChainState
from forerun.drafters.interface import Context

_NEAREST = 32  # occurrences of a token that are tried on each side of the last sure place
_SURE = 8  # a match this long fixes the place
_LOOK_BACK = 32


class _Alignment(ChainState):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.prediction = prediction = context.prediction
        self.cursor = 0  # the predicted token that should come next
        self.matched = _SURE  # a prediction is trusted to start where the reply does
        self._anchor = 0
        self._followed = 0
        self._ends: defaultdict[int, list[int]] = defaultdict(list)
        for end, token in enumerate(prediction, 1):
            self._ends[token].append(end)

    @property
    def can_guess(self) -> bool:
        return bool(self.prediction)

    def continuation(self, depth: int) -> tuple[Sequence[int], int]:
        self._follow(self.context.tokens, self.context.num_prompt)
        return self.prediction[self.cursor : self.cursor + depth], max(1, self.matched)

    def _follow(self, tokens: Sequence[int], start: int) -> None:
        """Move along with the reply, which is tokens[start:]."""
        prediction = self.prediction
        for index in range(start + self._followed, len(tokens)):
            if self.cursor < len(prediction) and prediction[self.cursor] == tokens[index]:
                self.cursor += 1
                self.matched += 1
            else:
                self._realign(tokens[max(start, index + 1 - _LOOK_BACK) : index + 1])
            if self.matched >= _SURE:
                self._anchor = self.cursor
        self._followed = len(tokens) - start

    def _realign(self, recent: Sequence[int]) -> None:
        """Go to the longest match; of equals, to the nearest, preferring not to go back."""

        def rank(end: int) -> tuple[int, int]:
            length, limit = 0, min(end, len(recent))
            while length < limit and self.prediction[end - 1 - length] == recent[-1 - length]:
                length += 1
            return length, -max(end - self._anchor, 4 * (self._anchor - end))

        ends = self._ends.get(recent[-1], [])
        middle = bisect_left(ends, self._anchor)
        if nearby := ends[max(0, middle - _NEAREST) : middle + _NEAREST]:
            self.cursor = max(nearby, key=rank)
            self.matched = rank(self.cursor)[0]
        else:  # new text: wait for the reply to come back
            self.cursor, self.matched = self._anchor, 0


class PredictionDrafter(ChainDrafter[_Alignment]):
    name = "prediction"

    def open(self, context: Context, earlier: _Alignment | None = None) -> _Alignment:
        return _Alignment(context)
