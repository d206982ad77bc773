"""A loaded engine as the commands and the server use it. Any thread may call it."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, Self

from forerun.backends.interface import Model
from forerun.drafters.forced import GrammarDrafter
from forerun.drafters.interface import Drafter
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.budget import cache_capacity, usable_context
from forerun.engine.job import Emit, Job
from forerun.engine.loop import Loop
from forerun.engine.results import Event
from forerun.engine.scheduler import MAX_RUNNING, Scheduler
from forerun.engine.speculator import Speculator
from forerun.engine.worker import Worker
from forerun.errors import ForerunError
from forerun.grammar.response_format import ReplySchema
from forerun.requests.options import Options, Prompt
from forerun.requests.prepare import Preparer
from forerun.requests.request import Request
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

_WAKE_S = 0.2


class Runtime:
    def __init__(
        self,
        settings: Settings,
        target: Model,
        codec: Codec,
        drafters: Sequence[Drafter[Any]],
        *,
        generation_config: Mapping[str, Any] | None = None,
        eos_ids: frozenset[int] = frozenset(),
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.settings = settings
        self.target = target
        self.codec = codec
        self.drafters = tuple(drafters)
        self._clock = clock
        capacity = cache_capacity(settings, target.info, [d.footprint for d in drafters])
        self.context = usable_context(settings, target.info, capacity)
        self._preparer = Preparer(
            codec, target.info.vocab_size, self.context, generation_config or {}, eos_ids
        )
        # `--draft none` drafts nothing but a prediction, which the request itself asks for.
        helpers = [GrammarDrafter(), *drafters] if drafters else []
        speculator = Speculator(target.info, [PredictionDrafter(), *helpers], clock)
        self._scheduler = Scheduler(target, speculator, capacity, settings.share_prefixes)
        self._loop = Loop(target, speculator, self._scheduler, clock)
        self._worker = Worker(self._loop, speculator, self._scheduler)
        weakref.finalize(self, self._worker.stop)

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def failure(self) -> ForerunError | None:
        """Why the loop has died, or will at its next step."""
        return self._worker.failure or self._loop.fault()

    def prepare(
        self, prompt: Prompt, options: Options, cancelled: Callable[[], bool] = lambda: False
    ) -> Request:
        """Check and tokenise a request. Long work stops with an error once `cancelled()`."""
        self._worker.check_process()
        return self._preparer.prepare(prompt, options, cancelled)

    def tokenize(self, prompt: Prompt, options: Options) -> list[int]:
        return self._preparer.tokenize(prompt, options)

    def submit(
        self, request: Request, emit: Emit, *, group: object = None, hidden_states: bool = False
    ) -> Job:
        """`emit` runs on another thread, and must not block. A reply or an error is last.

        Requests with one `group` come from one call, which together get a fair share of places.
        With `hidden_states`, the last event has the target's states.
        """
        gamma = self.settings.gamma if request.gamma is None else request.gamma
        if not self.target.info.rollback:
            gamma = 0
        if request.schema:
            emit = partial(_emit_if_fitting, request.schema, emit, lambda: job.cancelled)
        job: Job = Job(
            replace(request, scope=(request.scope, self.target.info.version())),
            self.codec,
            emit,
            self._clock,
            gamma=None if isinstance(gamma, str) else gamma,
            group=group,
            hidden_states=hidden_states,
        )
        self._worker.submit(job)
        return job

    def stream(self, request: Request) -> Generator[Event, None, None]:
        """The work starts with the first `next`, and stops when the generator is closed."""
        with closing(self.run_many([request], every_event=True)) as events:
            for _, event in events:
                if isinstance(event, ForerunError):
                    raise event
                yield event

    def finish(self, request: Request) -> Event:
        """The request's last event."""
        ((_, result),) = self.run_many([request])
        if isinstance(result, ForerunError):
            raise result
        return result

    def run_many(
        self,
        requests: Iterable[Request | ForerunError],
        *,
        every_event: bool = False,
        hidden_states: bool = False,
    ) -> Generator[tuple[int, Event | ForerunError], None, None]:
        """Each request's index and last event, as they finish. It reads one batch ahead.

        If `requests` raises, those under way still finish first.
        """
        self._worker.check_may_wait()
        results: SimpleQueue[tuple[int, Event | ForerunError]] = SimpleQueue()
        jobs: dict[int, Job] = {}

        def emit(index: int, event: Event | ForerunError) -> None:
            if every_event or _is_last(event):
                results.put((index, event))

        def take() -> tuple[int, Event | ForerunError]:
            self._worker.check_may_wait()
            while True:  # a Ctrl-C that lands just before a wait begins is seen only when it ends
                with suppress(Empty):
                    index, event = results.get(timeout=_WAKE_S)
                    if _is_last(event):
                        del jobs[index]
                    return index, event

        submit = partial(self.submit, group=object(), hidden_states=hidden_states)
        failure = None
        try:
            try:
                for index, request in enumerate(requests):
                    if isinstance(request, ForerunError):
                        yield index, request
                    else:
                        jobs[index] = submit(request, partial(emit, index))
                    while len(jobs) >= MAX_RUNNING or not results.empty():
                        yield take()
            except Exception as error:
                failure = error
            while jobs:
                yield take()
            if failure is not None:
                raise failure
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


def _is_last(event: Event | ForerunError) -> bool:
    return isinstance(event, ForerunError) or event.reply is not None


def _emit_if_fitting(
    schema: ReplySchema, emit: Emit, cancelled: Callable[[], bool], event: Event | ForerunError
) -> None:
    """A reply that its grammar could not vouch for is checked, while the other replies go on.

    Its thread waits for one of a few child processes, and ends early if the caller leaves.
    """

    def check_cancelled() -> None:
        if cancelled():
            raise ForerunError("The request was cancelled.")

    def check(content: str, was_stopped: bool) -> None:
        outcome = event
        try:
            schema.check(content, was_stopped, check_cancelled)
        except ForerunError as error:
            outcome = error
        except Exception as error:  # the caller would otherwise wait for ever
            outcome = ForerunError(f"The reply could not be checked: {error!r:.300}")
        if not cancelled():
            with suppress(Exception):  # the receiver has gone
                emit(outcome)

    if isinstance(event, Event) and event.reply and event.reply.finish_reason == "stop":
        was_stopped = bool(event.ending and event.ending.stop_string)
        if was_stopped or not schema.is_enforced:
            work = partial(check, event.reply.content, was_stopped)
            try:
                return threading.Thread(target=work, daemon=True).start()
            except RuntimeError:  # there can be no more threads, so the other replies must wait
                return work()
    emit(event)
