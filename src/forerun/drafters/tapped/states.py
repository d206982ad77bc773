"""What a drafter that reads hidden states keeps for one request."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.cache import NativeCache
from forerun.backends.prefill import CPU_CHUNK
from forerun.drafters.interface import Context, DraftState, Path
from forerun.drafters.tapped.shortlist import Shortlist

# Taps are large, so an idle drafter reads them once this many wait. That costs far less than the
# passes that they came from.
_MOST_WAITING = 64

# Appends pending rows to a cache, from some tokens' taps and the tokens that follow those.
Read = Callable[[NativeCache, Floats, Sequence[int]], object]


class TappedState(DraftState):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.shortlist = Shortlist(context)
        # In a stepwise drafter, the state that each place has given in this round, in their order.
        self.guessed: dict[Path, Floats] = {}


class NewestState(TappedState):
    """For a drafter that reads only the target's state from which the last token came."""

    newest: Floats | None = None

    @property
    def can_guess(self) -> bool:
        return self.newest is not None

    def receive(self, states: Floats) -> None:
        self.newest, self.guessed = states[-1].copy(), {}


class ReadingState(TappedState):
    """For a drafter whose cache has a row for each token that the target has read.

    Taps wait until the drafter is asked to guess, and the newest always does.

    If the taps of some tokens never arrive, the cache starts anew after them. Only the distance
    between positions matters to it, so that is like a text that begins there.
    """

    cache: NativeCache
    _start: int  # the position in the text of the cache's first row

    def __init__(
        self,
        context: Context,
        new_cache: Callable[[], NativeCache],
        read: Read,
        earlier: "ReadingState | None",
    ) -> None:
        super().__init__(context)
        self._new_cache = new_cache
        self._read = read
        self._waiting: list[Floats] = []  # those that follow the cache
        length = self._target_length
        if earlier is None or length < earlier._start:
            self._start, self.cache = length, new_cache()
            if context.disk.reach(self.cache, tokens := self._following[:length]) == length:
                self._start, self.cache = 0, context.disk.restore(self.cache, tokens)
        else:
            # Where a row pairs a state with the next token, the last row may so keep a token that
            # this request does not have. Its state is gone, and one row hardly moves a guess.
            self._start = earlier._start
            self.cache = earlier.cache.fork(min(length - self._start, len(earlier.cache)))
            self._waiting = earlier._waiting[: length - self._end]

    @property
    def can_guess(self) -> bool:
        return bool(self._waiting) or self._target_length < len(self.context.tokens) - 1

    @property
    def unread(self) -> int:
        in_prompt = len(self.context.tokens) - 1 - self._target_length
        return max(0, in_prompt + len(self._waiting) - 1)

    def end_draft(self) -> None:
        if self.guessed:
            self.cache.commit([])
            self.guessed = {}

    def receive(self, states: Floats) -> None:
        if (first := self._target_length - len(states)) != self._end + len(self._waiting):
            self._start, self.cache, self._waiting = first, self._new_cache(), []
        self._waiting += list(states)
        if len(self._waiting) > _MOST_WAITING:
            self.prefill()

    def prefill(self) -> None:
        if len(self._waiting) > 1:
            while count := min(CPU_CHUNK, len(self._waiting) - 1):
                self._read(self.cache, *self.take(count))
                self.cache.commit(range(count))
            self._waiting = [self._waiting[0].copy()]  # which frees the array that it lay in

    def take(self, count: int | None = None) -> tuple[Floats, Sequence[int]]:
        """So many waiting taps, or all, and the token after each. The caller commits their rows."""
        taps = np.stack(self._waiting[:count])
        del self._waiting[:count]
        return taps, self.context.tokens[self._end + 1 : self._end + 1 + len(taps)]

    def close(self) -> Self | None:
        self.prefill()
        if self.context.disk.keeps and self._start == 0:  # no other is found by its tokens
            self._keep()
        del self.context, self.shortlist
        return self

    def _keep(self) -> None:
        """With the row of the newest taps too, since those are not stored."""
        cache, tokens = self.cache.fork(len(self.cache)), self._following
        if self._waiting and (last := tokens[self._end : self._end + 1]):
            self._read(cache, np.stack(self._waiting), last)
            cache.commit([0])
        cache.mark(self.context.marks)
        self.context.disk.keep(cache, tokens)

    @property
    def _following(self) -> list[int]:
        """For each row from the text's start, the last token that it may depend on."""
        return self.context.tokens[1:]

    @property
    def _end(self) -> int:
        return self._start + len(self.cache)

    @property
    def _target_length(self) -> int:
        assert self.context.target_cache is not None
        return len(self.context.target_cache)
