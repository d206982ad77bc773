"""Drafting by copying: what followed the longest earlier occurrence of the current suffix."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile

from forerun.backends.interface import Cache
from forerun.drafters.chains import ChainDrafter
from forerun.drafters.interface import Ask, Context
from forerun.drafters.suffixes import Match, SuffixAutomaton

# Earlier replies are kept in two generations of this many tokens, about 10 MB each. When the
# newer is full, the older is dropped.
HISTORY_TOKENS = 16_384
_BOUNDARY = -1  # between replies; it matches nothing


@dataclass
class _State:
    own: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    earlier: dict[SuffixAutomaton, Match] = field(default_factory=dict)


class LookupDrafter(ChainDrafter):
    name = "lookup"

    def __init__(self, history_tokens: int = HISTORY_TOKENS) -> None:
        self._history_tokens = history_tokens
        self._history: deque[SuffixAutomaton] = deque(maxlen=2)
        self._states: dict[Context, _State] = {}

    def open(self, context: Context, cache: Cache | None) -> None:
        self._states[context] = _State()

    def close(self, context: Context) -> None:
        self._states.pop(context, None)
        if not self._history_tokens:
            return
        reply = [*context.tokens[context.num_prompt :], _BOUNDARY][-self._history_tokens :]
        if not self._history or len(self._history[-1].tokens) + len(reply) > self._history_tokens:
            self._history.append(SuffixAutomaton())
        for token in reply:
            self._history[-1].append(token)

    def forget(self) -> None:
        self._history.clear()

    def unread(self, context: Context) -> int:
        return len(context.tokens) - len(self._states[context].own.tokens)

    def read(self, context: Context, length: int) -> None:
        state = self._states[context]
        new = context.tokens[len(state.own.tokens) : length]
        for token in new:
            state.own.append(token)
        state.earlier = {text: state.earlier.get(text, Match()) for text in self._history}
        for text, match in state.earlier.items():
            for token in new:
                match = text.extend(match, token)
            state.earlier[text] = match

    def continuation(self, ask: Ask) -> tuple[Sequence[int], int]:
        self.read(ask.context, len(ask.context.tokens))
        state = self._states[ask.context]
        found = [(state.own, state.own.repeat()), *reversed(state.earlier.items())]
        text, match = max(found, key=lambda pair: pair[1].length)
        if not match.length:
            return (), 0
        run = text.tokens[text.end(match) : text.end(match) + ask.depth]
        if text is state.own:  # a copy that reaches the end of the text goes on repeating itself
            return list(islice(cycle(run), ask.depth)), match.length
        return list(takewhile(lambda token: token != _BOUNDARY, run)), match.length
