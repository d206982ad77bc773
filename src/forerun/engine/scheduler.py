"""Which requests run, within one memory budget: evict kept prefixes first, then queue."""

from collections import deque

import numpy as np

from forerun.backends.interface import Model
from forerun.engine.job import Job
from forerun.engine.prefixes import Prefix, PrefixStore
from forerun.engine.speculator import Speculator

MAX_RUNNING = 32
SLACK_TOKENS = 160  # beyond its tokens, a cache may hold a draft and the rest of a page
_HEADROOM_TOKENS = 128  # a request starts only with room to write this much
_KEPT_SHARE = 0.25  # of the budget, for prefixes other than the two last used


class Scheduler:
    """Other threads only append to `waiting`."""

    def __init__(
        self, target: Model, speculator: Speculator, capacity: int, share_prefixes: bool
    ) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.store = PrefixStore()
        self._target = target
        self._speculator = speculator
        self._capacity = capacity  # the budget, in tokens cached by all models
        self._share = share_prefixes and target.info.rollback
        # Prompt tokens in a pass: alone, and while others wait on the pass for their next token.
        self._chunks = (192, 64) if target.info.free_device_bytes is None else (1024, 256)

    def schedule(self) -> dict[Job, int]:
        """Let requests leave and join, and return how many unread tokens each gets to read."""
        self.drop_cancelled()
        # Replies outgrow their headroom. The youngest then waits, and is read again later.
        while len(self.running) > 1 and self._needed(self.running, 0) > self._capacity:
            self.waiting.appendleft(self.running[-1])
            self.retire(self.running[-1], keep=False)

        room = self._chunks[any(job.decoding for job in self.running)]
        # One by one as the pass has room, so that requests with one prompt can share its cache.
        while self.waiting and self._has_place(self.waiting[0], room):
            self._admit(self.waiting[0])
            self.waiting.popleft()
        self._evict()

        counts = {}
        for job in self.running:
            if job.decoding:
                counts[job] = 1
            elif room:
                counts[job] = min(job.unread, room)
                room -= counts[job]
        return counts

    def drop_cancelled(self) -> None:
        for job in list(self.running):
            if job.cancelled:
                self.retire(job)
        for job in self.waiting.copy():
            if job.cancelled:
                self.waiting.remove(job)

    def retire(self, job: Job, *, keep: bool = True) -> None:
        self.running.remove(job)
        self._speculator.close(job)
        if keep and self._share and len(job.cache):
            for cache in (job.cache, *job.draft_caches.values()):
                cache.truncate(min(len(cache), len(job.cache)))
            self.store.keep(_prefix(job))
            self._evict()
        del job.cache
        job.draft_caches = {}

    def _has_place(self, job: Job, room: int) -> bool:
        return not self.running or (
            len(self.running) < MAX_RUNNING
            and sum(other.unread for other in self.running if not other.decoding) < room
            and self._needed([*self.running, job], _HEADROOM_TOKENS) <= self._capacity
        )

    def _admit(self, job: Job) -> None:
        found = None
        if self._share:  # the last token is always read, for its logits
            tokens = np.array(job.context.tokens[:-1], np.int64)
            found = self.store.best(tokens, map(_prefix, self.running))
        prefix, length = found or (None, 0)
        try:
            job.cache = prefix.cache.fork(length) if prefix else self._target.new_cache()
            kept = prefix.draft_caches if prefix else {}
            job.draft_caches = {d: cache.fork(min(length, len(cache))) for d, cache in kept.items()}
        except (MemoryError, RuntimeError):  # no room on the device to copy the prefix
            job.cache, job.draft_caches = self._target.new_cache(), {}
        for drafter in self._speculator.drafters:
            if drafter.model and not drafter.borrows_cache and drafter not in job.draft_caches:
                job.draft_caches[drafter] = drafter.model.new_cache()
        if not job.written:
            job.cached_tokens = len(job.cache)
        self.running.append(job)
        self._speculator.open(job)

    def _evict(self) -> None:
        free, prefixes = self._capacity - self._needed(self.running, 0), self.store.prefixes
        while prefixes:
            kept = sum(len(prefix.tokens) + SLACK_TOKENS for prefix in prefixes)
            if kept <= free and (len(prefixes) <= 2 or kept <= _KEPT_SHARE * self._capacity):
                break
            del prefixes[0]

    @staticmethod
    def _needed(jobs: list[Job], headroom: int) -> int:
        return sum(len(j.context.tokens) + min(j.room, headroom) + SLACK_TOKENS for j in jobs)


def _prefix(job: Job) -> Prefix:
    tokens = np.array(job.context.tokens[: len(job.cache)], np.int64)
    return Prefix(tokens, job.cache, job.draft_caches)
