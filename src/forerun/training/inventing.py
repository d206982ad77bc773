"""Prompts that the target writes itself, by continuing a user's turn (Xu et al. 2024, Magpie).

The turn starts with a few words that steer its task and subject. Unlike a system message, those
stay in the prompt, so the answer starts from the cache that writing the turn has left.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from forerun.errors import ContextError, ForerunError
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.tokenizer.spelling import shared_length
from forerun.training.answering import Question, Turn, recorded
from forerun.training.openings import Opening, opening

_TEMPERATURE, _TOP_P = 0.9, 0.95
_THINKING = 0.25  # of the prompts. Thoughts are long, and their style is soon learnt
_PATIENCE = 200  # turns in a row that give no question


class Inventor:
    def __init__(self, runtime: Runtime, options: Options, languages: Sequence[str]) -> None:
        self._runtime = runtime
        self._languages = languages
        self._fruitless = 0
        # A model that thinks by default is also served with that turned off.
        self._ways = [options := recorded(options)]
        if options.reasoning_effort is None:
            direct = replace(options, reasoning_effort="none")
            if runtime.tokenize("Hello", direct) != runtime.tokenize("Hello", options):
                self._ways.append(direct)

    def turns(self, first: int) -> Iterator[Turn]:
        """Without end. Each depends only on its number."""
        starts = [self._open_turn("", options, 1, 0) for options in self._ways]
        for each in filter(None, starts):  # so that all reuse the whole system message
            self._runtime.finish(each)
        for number in count(first):
            self._fruitless += 1
            if self._fruitless > _PATIENCE:
                raise ForerunError(
                    "the model invents no prompts that fit its context of "
                    f"{self._runtime.context} tokens; raise --context"
                )
            chance = random.Random(number)
            begun, way = opening(chance, self._languages), 0 if chance.random() < _THINKING else -1
            options, start = self._ways[way], starts[way]
            if request := self._open_turn(begun.text, options, begun.max_tokens, number):
                shared = len(start.prompt_ids) if start else 0
                yield Turn(request, partial(self._question, begun, options, shared))

    def _open_turn(self, text: str, options: Options, length: int, seed: int) -> Request | None:
        """A request to go on from `text` as the user. None if it would be empty or too long."""
        runtime, space = self._runtime, " " * bool(text[-1:].strip())
        own = Options(max_tokens=length, temperature=_TEMPERATURE, top_p=_TOP_P, seed=seed)
        try:
            # Two prompts that differ only after the text agree up to there, in any template.
            one, other = (runtime.prepare(text + space + word, options) for word in "az")
            ids = one.prompt_ids[: shared_length(one.prompt_ids, other.prompt_ids)]
            return replace(runtime.prepare(list(ids), own), eos_ids=one.eos_ids) if ids else None
        except ContextError:
            return None

    def _question(
        self, begun: Opening, options: Options, shared: int, written: str
    ) -> Question | None:
        if not (prompt := begun.text * begun.is_kept + written).strip():
            return None
        try:
            request = self._runtime.prepare(prompt, options)
        except ContextError:
            return None
        self._fruitless = 0
        return Question(request, shared)
