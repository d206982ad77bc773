"""Drafting from the target's own earlier logits (Token Recycling, Luo et al. 2024).

Every scored row tells which tokens are likely after its own, even if that was a refused guess. It
also tells which are likely at the next position, whatever token comes to stand in its own, which
is why Jacobi decoding converges (Santilli et al. 2023).
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from forerun.backends.interface import Output
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState, Path
from forerun.drafters.trees import Ranking, best_tree
from forerun.sampling.guess import Guess

_SUCCESSORS = 8  # kept for each token, as in the paper
_COMMON = 48  # and for no token in particular
_MAX_ENTRIES = 16_384  # about 15 MB. The least recently written go first
_MAX_GUESSES = 16  # in a tree. Few of these are worth a row
_LEAST_REACH = 0.02
_TEMPERATURE = 2.5  # in a new place, a row's favourite leads by less than it did there
_MEMORY = 0.5  # what is left of a token's earlier successors after a new row
_COMMON_MEMORY = 0.99  # and of the common ones

# How much each source counts, from replays of SmolLM3-3B on the built-in prompts.
_AFTER_PAIR = 0.5
_AFTER_TOKEN = 1.0
_AT_POSITION = 1.0
_IN_PROMPT = 0.2
_ANYWHERE = 0.15  # poor guesses, but their rows tell of the next position where nothing else does
_UNKNOWN = 0.3  # for tokens that no source names

_Successors = dict[int, float]  # with their probabilities


class _Table:
    """Running means of what followed the last token, or the last two."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Path, _Successors] = OrderedDict()

    def __getitem__(self, key: Path) -> _Successors:
        return self._entries.get(key, {})

    def record(
        self, key: Path, new: _Successors, memory: float = _MEMORY, size: int = _SUCCESSORS
    ) -> None:
        if earlier := self._entries.pop(key, None):
            new = _likeliest(_mix((memory, earlier), (1 - memory, new)), size)
        self._entries[key] = new
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)


class RecycleState(DraftState):
    def __init__(self, context: Context, rows: _Table) -> None:
        super().__init__(context)
        self._rows = rows
        self._prompt = _Table()  # its tokens get no logits, and no other request may see them
        self._read = 0
        self._ahead: dict[int, list[_Successors]] = {}  # the last pass's rows, by position

    @property
    def unread(self) -> int:
        return self.context.num_prompt - self._read

    def prefill(self) -> None:
        for token, successor in pairwise(self.context.tokens[self._read : self.context.num_prompt]):
            self._prompt.record((token,), {successor: 1.0})
        self._read = self.context.num_prompt

    def scored(self, paths: Sequence[Path], output: Output) -> None:
        tokens, self._ahead = self.context.tokens, {}
        rows = {path: _favourites(*output.best(i, _SUCCESSORS)) for i, path in enumerate(paths)}
        for path, successors in reversed(rows.items()):  # so that likely rows count most
            pair = (*tokens[-2:], *path)[-2:]
            self._rows.record(pair, successors, memory=0.0)
            self._rows.record(pair[-1:], successors)
            self._ahead.setdefault(len(tokens) + len(path), []).append(successors)
        self._rows.record((), rows[()], _COMMON_MEMORY, _COMMON)

    def guesses(self, depth: int, width: int) -> list[Guess]:
        """The likeliest paths through the tables, as a tree."""
        self.prefill()
        tokens, common = self.context.tokens, _likeliest(self._rows[()], _SUCCESSORS)

        def following(path: Path) -> Ranking:
            pair = (*tokens[-2:], *path)[-2:]
            here = self._ahead.get(len(tokens) + len(path), [])
            share = _AT_POSITION / (len(here) + 1)  # one row alone is weak evidence
            unspecific = _mix((_ANYWHERE, common), *((share, row) for row in here))
            unspecific.pop(pair[-1], None)
            mixed = _mix(
                (_AFTER_PAIR, self._rows[pair]),
                (_AFTER_TOKEN, self._rows[pair[-1:]]),
                (_IN_PROMPT, self._prompt[pair[-1:]]),
                (1.0, unspecific),
            )
            total = _UNKNOWN + sum(mixed.values())
            choices = _likeliest(mixed, _SUCCESSORS if width > 1 else 1)
            return [(token, weight / total) for token, weight in choices.items()]

        return best_tree(following, depth, _MAX_GUESSES, _LEAST_REACH)


class RecycleDrafter(Drafter[RecycleState]):
    name = "recycle"

    def __init__(self, *, across_requests: bool) -> None:
        self._shared = _Table() if across_requests else None

    def open(self, context: Context, earlier: RecycleState | None = None) -> RecycleState:
        shared = None if context.cold else self._shared
        return RecycleState(context, shared or _Table())

    def propose(self, asks: Sequence[Ask[RecycleState]]) -> list[Answer]:
        return [{(): ask.state.guesses(ask.depth, ask.width)} for ask in asks]

    def forget(self) -> None:
        self._shared = self._shared and _Table()


def _favourites(tokens: Sequence[int], scores: Sequence[float]) -> _Successors:
    weights = [math.exp((score - scores[0]) / _TEMPERATURE) for score in scores]
    total = sum(weights)
    return {token: weight / total for token, weight in zip(tokens, weights, strict=True)}


def _mix(*parts: tuple[float, _Successors]) -> _Successors:
    mixed: _Successors = {}
    for weight, successors in parts:
        for token, p in successors.items():
            mixed[token] = mixed.get(token, 0.0) + weight * p
    return mixed


def _likeliest(successors: _Successors, size: int) -> _Successors:
    return dict(sorted(successors.items(), key=lambda pair: -pair[1])[:size])
