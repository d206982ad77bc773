"""A suffix automaton (Blumer et al. 1985): longest matches in a growing text.

Appending a token and extending a match both take constant amortised time.
"""

from typing import NamedTuple


class Match(NamedTuple):
    """The longest suffix of some other text that occurs in this one."""

    state: int = 0
    length: int = 0


class SuffixAutomaton:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._moves: list[dict[int, int]] = [{}]
        self._link = [-1]  # the state of the longest suffix that occurs in more places
        self._longest = [0]
        self._end = [0]  # where one occurrence of the state's strings ends
        self._last = 0

    def append(self, token: int) -> None:
        moves, link, longest = self._moves, self._link, self._longest
        # The repeat's newest occurrence has a continuation from now on, and is the better guide.
        self._end[max(0, link[self._last])] = len(self.tokens)
        self.tokens.append(token)
        state, new = self._last, self._add({}, 0, longest[self._last] + 1, len(self.tokens))
        self._last = new
        while state >= 0 and token not in moves[state]:
            moves[state][token] = new
            state = link[state]
        if state < 0:
            return
        old = moves[state][token]
        if longest[old] == longest[state] + 1:
            link[new] = old
            return
        clone = self._add(moves[old].copy(), link[old], longest[state] + 1, self._end[old])
        link[old] = link[new] = clone
        while state >= 0 and moves[state].get(token) == old:
            moves[state][token] = clone
            state = link[state]

    def repeat(self) -> Match:
        """The longest suffix of this text that also occurs earlier in it."""
        state = max(0, self._link[self._last])
        return Match(state, self._longest[state])

    def extend(self, match: Match, token: int) -> Match:
        """The match after the other text has grown by `token`."""
        state, length = match
        while state and length <= self._longest[self._link[state]]:  # split since it was made
            state = self._link[state]
        while state and token not in self._moves[state]:
            state = self._link[state]
            length = self._longest[state]
        if token not in self._moves[state]:
            return Match()
        return Match(self._moves[state][token], length + 1)

    def end(self, match: Match) -> int:
        """The index of the token that followed one occurrence of the match."""
        return self._end[match.state]

    def _add(self, moves: dict[int, int], link: int, longest: int, end: int) -> int:
        self._moves.append(moves)
        self._link.append(link)
        self._longest.append(longest)
        self._end.append(end)
        return len(self._end) - 1
