"""The statistics of one reply, gathered as it is written."""

from collections import Counter
from collections.abc import Callable, Sequence

from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.results import CORRECTED, Stats, Tally
from forerun.engine.sequence import Choice
from forerun.policy.draft import Node


class Meter:
    def __init__(self, prompt_tokens: int, clock: Callable[[], float]) -> None:
        self.tally = Tally()
        self._cached_tokens: int | None = None
        self._prompt_tokens = prompt_tokens
        self._clock = clock
        self._submitted = self._first_token = clock()
        self._written = 0
        self._passes = 0  # after the one that gave the first token
        self._predicted: Counter[bool] = Counter()  # the prediction's rows, by whether accepted

    def start(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:  # after a pause, it may find its own earlier work
            self._cached_tokens = cached_tokens

    def count(self, rows: Sequence[Node], choices: Sequence[Choice]) -> None:
        """A pass scored these rows, and added these tokens to the reply."""
        if self._written:
            self._passes += 1
        else:
            self._first_token = self._clock()
        self._written += len(choices)
        tally = self.tally
        tally.origins.update(choice.origin for choice in choices)
        if len(rows) == 1:
            return
        accepted = [choice.accepted for choice in choices if choice.accepted]
        tally.drafts += 1
        tally.drafted_at.update(len(row.path) - 1 for row in rows[1:])
        tally.accepted_at.update(range(len(accepted)))
        tally.tested_at.update(range(len(accepted) + (choices[-1].origin == CORRECTED)))
        self._predicted.update(r in accepted for r in rows if PredictionDrafter.name in r.drafters)

    def stats(self) -> Stats:
        return Stats(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._written,
            target_passes=self._passes,
            drafted=self.tally.drafted_at.total(),
            accepted=self.tally.accepted_at.total(),
            first_token_s=self._first_token - self._submitted,
            decode_s=self._clock() - self._first_token if self._passes else 0.0,
            cached_tokens=self._cached_tokens or 0,
            accepted_prediction_tokens=self._predicted[True],
            rejected_prediction_tokens=self._predicted[False],
        )
