"""A request in progress: its parts, its statistics, and the line back to its caller."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from forerun.arrays import Floats
from forerun.backends.interface import NEWEST_FINAL, NO_TAPS, Output
from forerun.drafters.interface import Drafter, DraftState
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.marks import Marks
from forerun.engine.results import CORRECTED, Event, Stats, Tally
from forerun.engine.sequence import Choice, TokenSequence
from forerun.engine.task import Task
from forerun.engine.writer import ReplyWriter
from forerun.errors import ForerunError
from forerun.models.spec import FINAL
from forerun.policy.draft import Node
from forerun.tokenizer.codec import Codec

Emit = Callable[[Event | ForerunError], None]
DraftStates = dict[Drafter[Any], DraftState]


class Job:
    """Any thread may `cancel` it. All else belongs to the engine's thread once it is submitted."""

    def __init__(
        self,
        request: Task,
        codec: Codec,
        emit: Emit,
        clock: Callable[[], float],
        *,
        gamma: int | None,
        group: object = None,
        hidden_states: bool = False,
    ) -> None:
        self.request = request
        self.gamma = gamma  # None leaves the draft's size to the policy
        self.group = object() if group is None else group  # those of one call share their places
        self.taps = NEWEST_FINAL if hidden_states else NO_TAPS  # that its caller wants
        self.cancelled = False
        self.sequence = TokenSequence(request)
        self.draft_states: DraftStates = {}  # while it runs
        self.marks = Marks()
        self.tally = Tally()
        self.cached_tokens: int | None = None  # at its first start, and not after a pause
        self._clock = clock
        self._submitted = self._first_token = clock()
        self._passes = 0  # after the one that gave the first token
        self._predicted: Counter[bool] = Counter()  # the prediction's rows, by whether accepted
        self._writer = ReplyWriter(request, codec)
        self._hidden_states: list[Floats] = []
        self._emit = emit

    def cancel(self) -> None:
        self.cancelled = True

    def send(self, event: Event | ForerunError) -> None:
        try:
            if not self.cancelled:
                self._emit(event)
        except Exception:  # the receiver has gone
            self.cancel()

    @property
    def unscored(self) -> range:
        """The places in the prompt whose logits are still wanted, so that no prefix spares them."""
        last = len(self.request.prompt_ids) - 1 if self.request.scores_prompt else 0
        return range(len(self._writer.prompt_logprobs), last)

    def score_prompt(self, known: int, output: Output) -> Output:
        """Take the prompt's logits from a pass that read `known` tokens. Returns the draft's."""
        if not (count := len(self.sequence.among_next(known, self.unscored))):
            return output
        for row in range(count):
            self._writer.score(output.row(row))
        return output.part(slice(count, None), output.states)

    def advance(self, rows: Sequence[Node], output: Output) -> tuple[list[Choice], Event]:
        """Write what a scored draft adds to the reply, up to where the reply ends."""
        choices, tokens, writer = [], [], self._writer
        is_first = not self.sequence.written
        scores = writer.prompt_logprobs if is_first else ()
        for choice in self.sequence.verify(rows, output) if self.sequence.room else ():
            choices.append(choice)
            tokens.append(
                writer.write(choice.token, choice.origin, partial(output.row, choice.row))
            )
            if self.taps.layers:  # the rows are the last of the states
                self._hidden_states.append(output.states[FINAL][choice.row - len(rows)].copy())
            if writer.finish_reason:
                break
        if is_first:
            self._first_token = self._clock()
        else:
            self._passes += 1
        self._count(rows, choices)
        ending = None
        if writer.finish_reason:
            ending = writer.ending(self._stats(), self.tally, np.array(self._hidden_states, "f4"))
        return choices, Event(tokens=tokens, prompt_logprobs=scores, ending=ending)

    def _count(self, rows: Sequence[Node], choices: Sequence[Choice]) -> None:
        """A pass scored these rows, and added these tokens to the reply."""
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

    def _stats(self) -> Stats:
        return Stats(
            prompt_tokens=len(self.request.prompt_ids),
            completion_tokens=self.sequence.written,
            target_passes=self._passes,
            drafted=self.tally.drafted_at.total(),
            accepted=self.tally.accepted_at.total(),
            first_token_s=self._first_token - self._submitted,
            decode_s=self._clock() - self._first_token if self._passes else 0.0,
            cached_tokens=self.cached_tokens or 0,
            accepted_prediction_tokens=self._predicted[True],
            rejected_prediction_tokens=self._predicted[False],
        )
