"""Which requests run, and how much of its prompt each reads in a pass.

Requests join and leave between passes. When memory is short, kept prefixes go first, and then
requests wait. One that is paused is read again later, and goes on to the same reply.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from forerun.backends.interface import Cache, Model
from forerun.backends.prefill import chunk_tokens
from forerun.engine.budget import Capacity
from forerun.engine.disk import DiskPrefixes
from forerun.engine.job import DraftStates, Job
from forerun.engine.marks import Marks, place_marks
from forerun.engine.prefixes import Match, Prefix, PrefixStore
from forerun.engine.speculator import Speculator

MAX_RUNNING = 32
_HEADROOM_TOKENS = 128  # a request starts only with room to write this much
_CHUNK_DIVISOR = 3  # chunks are this much smaller while replies wait on the pass for a token
# A prompt overtakes those that have over this many times as much left to read. It waits for the
# others, which costs it little, and may find its own start in their caches.
_MUCH_LONGER = 2
_PATIENCE = 32  # requests that may overtake one that waits for memory, before all wait with it
_RECOVERY = 1.02  # of a lowered capacity with each reply, since the shortage may have passed


class Scheduler:
    """Other threads only append to `waiting`."""

    def __init__(
        self,
        target: Model,
        speculator: Speculator,
        capacity: Capacity,
        share_prefixes: bool,
        disk: DiskPrefixes,
    ) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.store = PrefixStore()
        self.disk = disk
        self._target = target
        self._speculator = speculator
        self._budget = capacity
        self._capacity = capacity.shared  # less, for a while, after memory has run out within that
        self._share = share_prefixes and target.info.rollback
        self._uncached: WeakKeyDictionary[Job, int] = WeakKeyDictionary()  # of waiting prompts
        self._overtaken: WeakKeyDictionary[Job, int] = WeakKeyDictionary()

    def schedule(self) -> dict[Job, int]:
        """Let requests leave and join, and return how many unread tokens each gets to read."""
        self.drop_cancelled()
        # Replies outgrow their headroom. The youngest then waits, and is read again later.
        while len(self.running) > 1 and self._needed(self.running, 0) > self._capacity:
            self._pause(self.running[-1], keep=False)
        chunk = chunk_tokens(self._target.info)
        if any(job.sequence.decoding for job in self.running):
            chunk //= _CHUNK_DIVISOR
        while self._admit_one(chunk):
            pass
        self._evict()
        return _share_chunk(self.running, chunk)

    def drop_cancelled(self) -> None:
        for job in list(self.running):
            if job.cancelled:
                self.retire(job)
        for job in self.waiting.copy():
            if job.cancelled:
                self.waiting.remove(job)

    def retire(self, job: Job, *, keep: bool = True) -> None:
        """A request has ended. With `keep`, its caches stay as a prefix."""
        self._stop(job, keep)
        recovered = (
            int(self._capacity * _RECOVERY) if self.running or self.waiting else self._budget.shared
        )
        self._capacity = min(self._budget.shared, recovered)

    def evict_prefixes(self) -> bool:
        """Frees every kept prefix. Returns whether there were any."""
        had_some = bool(self.store.prefixes)
        self.store.prefixes.clear()
        return self.disk.flush() or had_some

    def lower_capacity(self) -> bool:
        """Memory ran out with no prefix kept. Returns False if only one request is to blame.

        Otherwise what is cached now counts as the capacity, so the youngest will have to wait.
        """
        if len(self.running) == 1:
            return False
        cached = sum(self._budget.size(len(job.sequence.cache)) for job in self.running)
        self._capacity = min(self._capacity, cached)
        return True

    def _admit_one(self, chunk: int) -> bool:
        """In order of arrival, except that calls with fewer running replies go first."""
        held = Counter(job.group for job in self.running)
        free = self._capacity - self._needed(self.running, _HEADROOM_TOKENS)
        unread = [job.sequence.unread for job in self.running if not job.sequence.decoding]
        yielding = _yielding(self.running)
        short_of_memory: list[Job] = []
        for job in sorted(self.waiting.copy(), key=lambda job: held[job.group]):
            # Another call gives way only for as long as it would still have as many as this one.
            spare = [other for rank, other in yielding if rank >= held[job.group] + 2]
            if len(self.running) - len(spare) >= MAX_RUNNING:
                return False
            victims = self._victims(spare, self._needed([job], _HEADROOM_TOKENS) - free)
            if victims is None:
                if self._overtaken.get(job, 0) >= _PATIENCE:
                    return False
                short_of_memory.append(job)
            elif self._would_be_read(job, unread, chunk):
                for victim in victims:
                    self._pause(victim, keep=True)
                for overtaken in short_of_memory:
                    self._overtaken[overtaken] = self._overtaken.get(overtaken, 0) + 1
                self._start(job)
                return True
        return False

    def _victims(self, spare: Sequence[Job], lacking: int) -> Sequence[Job] | None:
        """As few of `spare` as free a place and the tokens that are `lacking`; None if none do."""
        if not self.running:
            return []
        freed = accumulate((self._needed([job], _HEADROOM_TOKENS) for job in spare), initial=0)
        for count, tokens in enumerate(freed):
            if tokens >= lacking and len(self.running) - count < MAX_RUNNING:
                return spare[:count]
        return None

    def _would_be_read(self, job: Job, others_unread: Sequence[int], chunk: int) -> bool:
        """Whether this pass has tokens for it. If not, it need not take up a place yet."""
        if sum(others_unread) < chunk:
            return True
        if job not in self._uncached:
            self._uncached[job] = len(job.sequence.tokens)
            with suppress(MemoryError):
                on_disk = self.disk.of(job.request).reach(self._target.new_cache(), _reusable(job))
                self._uncached[job] -= max(on_disk, self._best_prefix(job).length)
        return sum(n for n in others_unread if n <= _MUCH_LONGER * self._uncached[job]) < chunk

    def _best_prefix(self, job: Job) -> Match:
        if not self._share or job.request.cold:
            return Match()
        tokens = np.array(job.sequence.tokens, np.int64)
        live = (self._prefix(each, each.sequence.cache, each.draft_states) for each in self.running)
        return self.store.best(tokens, len(_reusable(job)), job.request.scope, live)

    def _start(self, job: Job) -> None:
        context, cache, match = job.sequence.context, self._target.new_cache(), Match()
        with suppress(MemoryError, RuntimeError):  # no room to copy a prefix, so it starts cold
            if (best := self._best_prefix(job)).prefix:
                cache = best.prefix.cache.fork(best.length)
                self.store.reuse(best.prefix, best.length)
            match = best
        self.running.append(job)
        self.waiting.remove(job)
        self._uncached.pop(job, None)
        self._evict()  # which makes room for what the disk has
        context.disk, tokens = self.disk.of(job.request), _reusable(job)
        context.target_cache = cache = context.disk.restore(cache, tokens)
        if self._budget.max_saved:
            inherited = match.prefix.marks if match.prefix else Marks()
            shared = max(match.shared, context.disk.shared(cache, tokens))
            job.marks = place_marks(job.request, inherited, len(cache), shared)
            context.marks = job.marks.lengths(self._budget.max_saved)
        with suppress(MemoryError):
            cache.mark(context.marks)
        if job.cached_tokens is None:
            job.cached_tokens = len(cache)
        # Drafters take it that an earlier state has the same tokens as far as the target's cache.
        prefix = match.prefix if match.length == len(cache) else None
        self._speculator.open(job, prefix.draft_states if prefix else {})

    def _pause(self, job: Job, *, keep: bool) -> None:
        self.waiting.appendleft(job)
        self._stop(job, keep)

    def _stop(self, job: Job, keep: bool) -> None:
        self.running.remove(job)
        states = self._speculator.close(job)
        cache = job.sequence.detach()
        if keep and self._share and len(cache):
            job.sequence.context.disk.keep(cache, job.sequence.tokens)
            with suppress(MemoryError):
                self.store.keep(self._prefix(job, cache, states, len(cache)))
            self._evict()

    def _evict(self) -> None:
        self.store.evict(self._capacity - self._needed(self.running, 0), self._capacity)

    def _needed(self, jobs: Iterable[Job], headroom: int) -> int:
        sequences = (job.sequence for job in jobs)
        return sum(self._budget.size(len(s.tokens) + min(s.room, headroom)) for s in sequences)

    def _prefix(self, job: Job, cache: Cache, states: DraftStates, *ends: int) -> Prefix:
        tokens = np.array(job.sequence.tokens[: len(cache)], np.int64)
        size = self._budget.size(len(tokens), len(job.sequence.context.marks))
        request = job.request
        whole = frozenset([*request.message_ends, len(request.prompt_ids), *ends])
        return Prefix(tokens, cache, states, job.marks, size, request.scope, whole)


def _reusable(job: Job) -> list[int]:
    """The tokens that a prefix may spare it. The others have to give logits."""
    return job.sequence.tokens[: job.unscored.start if job.unscored else -1]


def _yielding(running: Sequence[Job]) -> list[tuple[int, Job]]:
    """Each reply with its number in its call, the youngest of the largest calls first."""
    held: Counter[object] = Counter()
    ranked = []
    for job in running:
        held[job.group] += 1
        ranked.append((held[job.group], job))
    return sorted(ranked, key=lambda pair: pair[0])[::-1]


def _share_chunk(running: Sequence[Job], chunk: int) -> dict[Job, int]:
    """The oldest prompt is sure of half of the chunk. The rest goes to the shortest first."""
    counts = {job: int(job.sequence.decoding) for job in running}
    prompts = [job for job in running if not job.sequence.decoding]
    shortest = sorted(prompts, key=lambda job: job.sequence.unread)
    left = chunk
    for job, most in [*((job, chunk // 2) for job in prompts[:1]), *((j, chunk) for j in shortest)]:
        taken = min(job.sequence.unread - counts[job], most, left)
        counts[job] += taken
        left -= taken
    return {job: count for job, count in counts.items() if count}
