"""A loaded engine as the commands and the server use it. Any thread may call it."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, TypeVar

from forerun.backends.interface import Model
from forerun.backends.native.machine import default_threads
from forerun.drafters.forced import GrammarDrafter
from forerun.drafters.interface import Drafter
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.budget import cache_capacity, usable_context
from forerun.engine.disk import DiskPrefixes
from forerun.engine.job import Emit, Job
from forerun.engine.loop import Loop
from forerun.engine.results import Ending, Event
from forerun.engine.scheduler import MAX_RUNNING, Scheduler
from forerun.engine.speculator import Speculator
from forerun.engine.vault import Vault
from forerun.engine.worker import Worker
from forerun.errors import ForerunError
from forerun.grammar.response_format import ReplySchema
from forerun.requests.options import Options, Prompt
from forerun.requests.prepare import Preparer
from forerun.requests.request import Request
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec

_WAKE_S = 0.2
_Result = TypeVar("_Result", Event, Ending)


class Runtime(AbstractContextManager["Runtime"]):
    def __init__(
        self,
        settings: Settings,
        target: Model,
        codec: Codec,
        drafters: Sequence[Drafter[Any]],
        *,
        generation_config: Mapping[str, Any] | None = None,
        eos_ids: frozenset[int] = frozenset(),
        vault: Vault | None = None,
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
        disk = DiskPrefixes(vault, settings.threads or default_threads())
        self._scheduler = Scheduler(target, speculator, capacity, settings.share_prefixes, disk)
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
        With `hidden_states`, the ending has the target's states.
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
        with closing(self._run([request], lambda event: event)) as events:
            for _, event in events:
                if isinstance(event, ForerunError):
                    raise event
                yield event

    def finish(self, request: Request) -> Ending:
        ((_, result),) = self.run_many([request])
        if isinstance(result, ForerunError):
            raise result
        return result

    def run_many(
        self, requests: Iterable[Request | ForerunError], *, hidden_states: bool = False
    ) -> Generator[tuple[int, Ending | ForerunError], None, None]:
        """Each request's index and ending, as they finish. It reads one batch ahead.

        If `requests` raises, those under way still finish first.
        """
        return self._run(requests, lambda event: event.ending, hidden_states)

    def _run(
        self,
        requests: Iterable[Request | ForerunError],
        pick: Callable[[Event], _Result | None],
        hidden_states: bool = False,
    ) -> Generator[tuple[int, _Result | ForerunError], None, None]:
        self._worker.check_may_wait()
        results: SimpleQueue[tuple[int, _Result | ForerunError, bool]] = SimpleQueue()
        jobs: dict[int, Job] = {}

        def emit(index: int, event: Event | ForerunError) -> None:
            if isinstance(event, ForerunError):
                results.put((index, event, True))
            elif result := pick(event):
                results.put((index, result, event.ending is not None))

        def take() -> tuple[int, _Result | ForerunError]:
            self._worker.check_may_wait()
            while True:  # a Ctrl-C that lands just before a wait begins is seen only when it ends
                with suppress(Empty):
                    index, result, is_last = results.get(timeout=_WAKE_S)
                    if is_last:
                        del jobs[index]
                    return index, result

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
        """Drop kept prefixes and remembered replies, so that the next request runs cold.

        For the same reason, the disk is not used from now on.
        """
        self._worker.forget()

    def close(self) -> None:
        """Fail what is unfinished, and stop the thread."""
        self._worker.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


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

    ending = event.ending if isinstance(event, Event) else None
    if ending and ending.reply.finish_reason == "stop":
        was_stopped = bool(ending.stop_string)
        if was_stopped or not schema.is_enforced:
            work = partial(check, ending.reply.content, was_stopped)
            try:
                return threading.Thread(target=work, daemon=True).start()
            except RuntimeError:  # there can be no more threads, so the other replies must wait
                return work()
    emit(event)
