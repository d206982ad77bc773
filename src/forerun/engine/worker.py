"""The thread that runs the loop, and the only way in for other threads."""

import atexit
import os
import threading

from forerun.engine.job import Job
from forerun.engine.loop import Loop
from forerun.engine.scheduler import Scheduler
from forerun.engine.speculator import Speculator
from forerun.errors import ForerunError, log

CLOSED = "The engine is closed. Call forerun.load for a new one."


class Worker:
    def __init__(self, loop: Loop, speculator: Speculator, scheduler: Scheduler) -> None:
        self.failure: ForerunError | None = None
        self._loop = loop
        self._speculator = speculator
        self._scheduler = scheduler
        self._pid = os.getpid()
        self._closed = False
        self._forget = False
        self._wake = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="forerun", daemon=True)
        self._thread.start()
        # The interpreter must not end during a pass, or while the thread frees its models.
        atexit.register(self._thread.join)
        atexit.register(self.close)

    def check_process(self) -> None:
        """A forked child has no such thread, and its locks may be held for ever."""
        if os.getpid() != self._pid:
            raise ForerunError("An engine cannot be used after a fork. Load one in this process.")

    def check_may_wait(self) -> None:
        """The loop cannot answer a caller that it is itself waiting for."""
        self.check_process()
        if threading.current_thread() is self._thread:
            raise ForerunError("A drafter cannot call the engine that it drafts for. Load another.")

    def submit(self, job: Job) -> None:
        self.check_process()
        with self._wake:
            if self._closed:
                raise ForerunError(str(self.failure or CLOSED))
            self._scheduler.waiting.append(job)
            self._wake.notify()

    def forget(self) -> None:
        """Takes effect before any request that is submitted later starts."""
        self.check_process()
        with self._wake:
            self._forget = True
            self._wake.notify()

    def stop(self) -> None:
        """Does not wait for the thread, so the garbage collector can call it from anywhere."""
        if os.getpid() == self._pid:
            with self._wake:
                self._closed = True
                self._wake.notify()

    def close(self) -> None:
        self.stop()
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        scheduler = self._scheduler
        try:
            while self._wait():
                self._loop.step(self._schedule())
            unfinished = list(scheduler.running)
            scheduler.waiting += unfinished  # so that they are told
            for job in unfinished:  # what they have read goes to disk too
                scheduler.retire(job)
        except ForerunError as error:
            self.failure = ForerunError(f"The engine has stopped: {error}")
            log.error(str(self.failure))
        except BaseException as error:
            self.failure = ForerunError(f"The engine has stopped: {error!r:.300}")
            log.error(str(self.failure), exc_info=error)
        with self._wake:
            self._closed = True
        jobs = dict.fromkeys([*scheduler.running, *scheduler.waiting])
        scheduler.running.clear()
        scheduler.waiting.clear()
        for job in jobs:
            job.send(ForerunError(str(self.failure or CLOSED)))
        scheduler.disk.close()
        scheduler.evict_prefixes()
        atexit.unregister(self.close)

    def _wait(self) -> bool:
        scheduler = self._scheduler
        with self._wake:
            self._wake.wait_for(
                lambda: self._closed or self._forget or scheduler.waiting or scheduler.running
            )
            return not self._closed

    def _schedule(self) -> dict[Job, int]:
        with self._wake:
            if self._forget:
                self._forget = False
                self._scheduler.disk.close()
                self._scheduler.drop_cancelled()  # or they would be remembered afterwards
                self._scheduler.evict_prefixes()
                for drafter in self._speculator.drafters.values():
                    drafter.forget()
            return self._scheduler.schedule()
