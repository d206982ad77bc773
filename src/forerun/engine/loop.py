"""The one decoding loop: draft, score, accept."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from forerun.backends.interface import Model, Output, Segment
from forerun.engine.draft import Candidate, Draft
from forerun.engine.job import Job
from forerun.engine.scheduler import Scheduler
from forerun.engine.speculator import Speculator
from forerun.errors import ForerunError


class _Entry(NamedTuple):
    """One request's part in a pass."""

    job: Job
    draft: Draft | None
    rows: Sequence[Candidate]  # the last known token and its guesses; none inside a prompt
    segment: Segment


class Loop:
    def __init__(self, target: Model, speculator: Speculator, scheduler: Scheduler) -> None:
        self._target = target
        self._speculator = speculator
        self._scheduler = scheduler

    def step(self, counts: dict[Job, int]) -> None:
        """One pass, in which each request reads the number of tokens that it was scheduled."""
        decoding = [job for job in counts if job.decoding]
        drafts = self._speculator.draft(decoding, sum(counts.values()))
        entries = []
        for job, count in counts.items():
            rows = []
            if job in drafts:
                rows = drafts[job].seal()
            elif count == job.unread:
                rows = [Candidate(job.context.tokens[-1])]
            entries.append(_Entry(job, drafts.get(job), rows, job.segment(count, rows)))
        if entries:
            self._run(entries)

    def _run(self, entries: Sequence[_Entry]) -> None:
        taps = any(drafter.taps for drafter in self._speculator.drafters)
        start = perf_counter()
        try:
            output = self._target.forward([entry.segment for entry in entries], taps=taps)
        except Exception as error:  # out of memory, as a rule; no cache has changed
            if len(entries) == 1:
                self._fail(entries[0].job, error)
                return
        else:
            self._take(entries, output, perf_counter() - start)
            return
        for entry in entries:  # alone, only the request that is at fault fails
            self._run([entry])

    def _take(self, entries: Sequence[_Entry], output: Output, seconds: float) -> None:
        rows = sum(len(entry.segment.tokens) for entry in entries)
        self._speculator.policy.observe_pass(rows, seconds)
        first = 0
        for entry in entries:
            own = slice(first, first := first + len(entry.rows))
            hidden = None if output.hidden is None else output.hidden[own]
            try:
                self._advance(entry, Output(output.logits[own], hidden), seconds)
            except Exception as error:
                self._fail(entry.job, error)

    def _advance(self, entry: _Entry, output: Output, seconds: float) -> None:
        job, draft, rows, segment = entry
        if draft:
            job.tally.target_s += seconds
        else:
            job.cache.commit(range(len(segment.tokens)))
            self._speculator.read_prompt(job, len(self._scheduler.running))
        if not rows:
            return
        tokens, kept = job.advance(rows, output)
        if draft:
            job.cache.commit([0, *kept])
            self._speculator.observe(job, draft, [token.id for token in tokens])
        event = job.event(tokens)
        if job.finished:  # first, so that a caller who has the reply finds the engine at rest
            self._scheduler.retire(job)
        job.send(event)

    def _fail(self, job: Job, error: Exception) -> None:
        if job in self._scheduler.running:
            self._scheduler.retire(job, keep=False)
        if isinstance(error, MemoryError):
            error = ForerunError("Memory ran out. Use a shorter prompt or a smaller --context.")
        elif not isinstance(error, ForerunError):
            cause, error = error, ForerunError(f"The request failed: {error!r:.300}")
            error.__cause__ = cause
        job.send(error)
