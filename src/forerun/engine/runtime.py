"""A loaded engine as the commands and the server use it. Any thread may call it."""

import logging
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from forerun.backends.interface import Model
from forerun.backends.native import machine
from forerun.drafters.interface import Proposer
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.job import Emit, Job
from forerun.engine.loop import Loop
from forerun.engine.prepare import Preparer
from forerun.engine.request import Options, Prompt, Request
from forerun.engine.results import Event
from forerun.engine.scheduler import MAX_RUNNING, SLACK_TOKENS, Scheduler
from forerun.engine.settings import Settings
from forerun.engine.speculator import Speculator
from forerun.engine.worker import Worker
from forerun.errors import ForerunError
from forerun.text.codec import Codec

_log = logging.getLogger("forerun")
_CACHE_SHARE = 0.8  # of the memory that is free once the weights are loaded


class Runtime:
    def __init__(
        self,
        settings: Settings,
        target: Model,
        codec: Codec,
        drafters: Sequence[Proposer],
        *,
        generation_config: Mapping[str, Any] | None = None,
        eos_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.settings = settings
        self.target = target
        self.codec = codec
        self.drafters = tuple(drafters)
        capacity = _capacity(settings, target, drafters)
        self.context = _context(settings, target, capacity)
        self._preparer = Preparer(
            codec, target.info.vocab_size, self.context, generation_config or {}, eos_ids
        )
        speculator = Speculator(target.info, [PredictionDrafter(), *drafters])
        self._scheduler = Scheduler(target, speculator, capacity, settings.share_prefixes)
        loop = Loop(target, speculator, self._scheduler)
        self._worker = Worker(loop, speculator, self._scheduler)
        weakref.finalize(self, self._worker.stop)

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def failure(self) -> ForerunError | None:
        """Why the loop died, if it did."""
        return self._worker.failure

    def prepare(self, prompt: Prompt, options: Options) -> Request:
        self._worker.check_process()
        return self._preparer.prepare(prompt, options)

    def submit(self, request: Request, emit: Emit) -> Job:
        """`emit` runs on the engine's thread, and must not block. A reply or an error is last."""
        gamma = self.settings.gamma if request.gamma is None else request.gamma
        if not self.target.info.rollback:
            gamma = 0
        job = Job(request, self.codec, None if isinstance(gamma, str) else gamma, emit)
        self._worker.submit(job)
        return job

    def stream(self, request: Request) -> Generator[Event, None, None]:
        """The work starts with the first `next`, and stops when the generator is closed."""
        events: SimpleQueue[Event | ForerunError] = SimpleQueue()
        job = self.submit(request, events.put)
        try:
            while True:
                self._worker.check_process()
                event = events.get()
                if isinstance(event, ForerunError):
                    raise event
                yield event
                if event.reply:
                    return
        finally:
            job.cancel()

    def finish(self, request: Request) -> Event:
        """The request's last event."""
        ((_, result),) = self.run_many([request])
        if isinstance(result, ForerunError):
            raise result
        return result

    def run_many(
        self, requests: Iterable[Request | ForerunError]
    ) -> Generator[tuple[int, Event | ForerunError], None, None]:
        """Each request's index and last event, as they finish. It reads one batch ahead."""
        results: SimpleQueue[tuple[int, Event | ForerunError]] = SimpleQueue()
        jobs: dict[int, Job] = {}

        def emit(index: int, event: Event | ForerunError) -> None:
            if isinstance(event, ForerunError) or event.reply:
                results.put((index, event))

        def take() -> tuple[int, Event | ForerunError]:
            self._worker.check_process()
            index, result = results.get()
            del jobs[index]
            return index, result

        try:
            for index, request in enumerate(requests):
                if isinstance(request, ForerunError):
                    yield index, request
                else:
                    jobs[index] = self.submit(request, partial(emit, index))
                while len(jobs) >= MAX_RUNNING or not results.empty():
                    yield take()
            while jobs:
                yield take()
        finally:
            for job in jobs.values():
                job.cancel()

    def forget(self) -> None:
        """Drop kept prefixes and remembered replies, so that the next request runs cold."""
        self._worker.forget()

    def close(self) -> None:
        """Fail what is unfinished, and stop the thread."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _capacity(settings: Settings, target: Model, drafters: Sequence[Proposer]) -> int:
    """How many tokens the memory budget can cache."""
    models = [target, *(d.model for d in drafters if d.model and not d.borrows_cache)]
    budget: float | None = settings.cache_budget
    if budget is None:
        on_devices = [m.info.free_device_bytes for m in models]
        free = (machine.available_memory() if size is None else size for size in on_devices)
        budget = _CACHE_SHARE * min(free)
    return int(budget / max(1, sum(model.info.cache_bytes_per_token for model in models)))


def _context(settings: Settings, target: Model, capacity: int) -> int:
    info = target.info
    context, fits = settings.context or info.context, capacity - SLACK_TOKENS
    if context > info.context:
        raise ForerunError(
            f"{info.name} has a context of {info.context} tokens, not {context}. Lower --context."
        )
    if context <= fits:
        return context
    if settings.context or fits < 2:
        raise ForerunError(
            f"The free memory holds a context of {max(0, fits)} tokens, not {context}. Lower "
            "--context, or use a smaller --dtype."
        )
    _log.info(f"The free memory limits the context to {fits} of the model's {context} tokens.")
    return fits
