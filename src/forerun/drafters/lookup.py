"""Drafting by copying: what followed the longest earlier occurrence of the current suffix."""

from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice, takewhile

from forerun.drafters.chains import ChainDrafter, ChainState
from forerun.drafters.interface import Context
from forerun.drafters.suffixes import Match, SuffixAutomaton

# Earlier replies are kept in two generations of this many tokens, about 10 MB each. When the
# newer is full, the older is dropped.
HISTORY_TOKENS = 16_384
_BOUNDARY = -1  # between replies; it matches nothing


class LookupState(ChainState):
    def __init__(self, context: Context, history: "_History") -> None:
        super().__init__(context)
        self._history = history
        self._own = SuffixAutomaton()
        self._earlier: dict[SuffixAutomaton, Match] = {}  # the match in each generation of replies

    @property
    def unread(self) -> int:
        return len(self.context.tokens) - len(self._own.tokens)

    def prefill(self, length: int) -> None:
        new = self.context.tokens[len(self._own.tokens) : length]
        for token in new:
            self._own.append(token)
        self._earlier = {text: self._earlier.get(text, Match()) for text in self._history.texts}
        for text, match in self._earlier.items():
            for token in new:
                match = text.extend(match, token)
            self._earlier[text] = match

    def continuation(self, depth: int) -> tuple[Sequence[int], int]:
        self.prefill(len(self.context.tokens))
        found = [(self._own, self._own.repeat()), *reversed(self._earlier.items())]
        text, match = max(found, key=lambda pair: pair[1].length)
        if not match.length:
            return (), 0
        run = text.tokens[text.end(match) : text.end(match) + depth]
        if text is self._own:  # a copy that reaches the end of the text goes on repeating itself
            return list(islice(cycle(run), depth)), match.length
        return list(takewhile(lambda token: token != _BOUNDARY, run)), match.length

    def close(self) -> None:
        self._history.add(self.context.tokens[self.context.num_prompt :])


class _History:
    def __init__(self, limit: int) -> None:
        self.texts: deque[SuffixAutomaton] = deque(maxlen=2)
        self._limit = limit

    def add(self, reply: Sequence[int]) -> None:
        if not self._limit:
            return
        tokens = [*reply, _BOUNDARY][-self._limit :]
        if not self.texts or len(self.texts[-1].tokens) + len(tokens) > self._limit:
            self.texts.append(SuffixAutomaton())
        for token in tokens:
            self.texts[-1].append(token)


class LookupDrafter(ChainDrafter[LookupState]):
    name = "lookup"

    def __init__(self, history_tokens: int = HISTORY_TOKENS) -> None:
        self._history = _History(history_tokens)

    def open(self, context: Context, earlier: LookupState | None = None) -> LookupState:
        return LookupState(context, _History(0) if context.cold else self._history)

    def forget(self) -> None:
        self._history.texts.clear()
