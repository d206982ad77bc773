"""One call's replies, on their way from the engine's thread to the client."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from starlette.types import Send

from forerun.engine.results import Event
from forerun.errors import ForerunError, RequestError
from forerun.runtime import Runtime
from forerun.server.encoding import json_blocks
from forerun.server.failures import error_response
from forerun.server.interruption import Budget
from forerun.server.metrics import Metrics
from forerun.server.preparation import Prepared
from forerun.server.protocol import Finished, Json

_Headers = Sequence[tuple[bytes, bytes]]
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)


class Exchange:
    """Runs a call's requests and sends the answer. However it ends, none of them runs on."""

    def __init__(
        self,
        runtime: Runtime,
        metrics: Metrics,
        prepared: Prepared,
        send: Send,
        headers: _Headers,
        arrived: float,
    ) -> None:
        self._runtime = runtime
        self._metrics = metrics
        self._requests = prepared.requests
        self._writer = prepared.writer
        self._error_form = prepared.error_form
        self._send = send
        self._headers = headers
        self._arrived = arrived
        self._started = False  # whether the status has been sent
        # Unbounded, so that a slow reader never holds up the engine; max_tokens bounds it in fact.
        # None asks for a keep-alive.
        self._inbox: asyncio.Queue[tuple[int, Event | ForerunError] | None] = asyncio.Queue()
        self._cancels: dict[int, Callable[[], None]] = {}  # of the replies that have not ended
        self._replies: dict[int, Finished] = {}

    async def run(self, logprobs: Budget, keep_alive_s: float) -> None:
        try:
            async with logprobs.share() as count:
                self._submit(count)
                await (
                    self._send_stream(keep_alive_s) if self._writer.stream else self._send_whole()
                )
            return
        except ForerunError as error:
            failure, events = error_response(error, self._error_form), self._writer.failure(error)
        finally:
            self._release()  # before the error is sent, which a client can delay by not reading
        if self._started:
            await self._write(self._frames(events), more=False)
        else:
            await self._start(failure.status_code, failure.raw_headers)
            await self._write(bytes(failure.body), more=False)

    async def _send_whole(self) -> None:
        while self._cancels:
            if delivery := await self._inbox.get():
                self._take(*delivery)
        for block, more in json_blocks(self._writer.whole(self._in_order())):
            if not self._started:
                length = [] if more else [(b"content-length", b"%d" % len(block))]
                await self._start(200, [(b"content-type", b"application/json"), *length])
            await self._write(block, more=more)

    async def _send_stream(self, keep_alive_s: float) -> None:
        await self._start(200, _STREAM_HEADERS)
        ticker = asyncio.create_task(self._tick(keep_alive_s))
        try:
            if opening := self._writer.opening():
                await self._write(self._frames(opening), more=True)
            while self._cancels:
                if (delivery := await self._inbox.get()) is None:
                    await self._write(self._writer.keep_alive, more=True)
                elif events := self._writer.events(delivery[0], self._take(*delivery)):
                    await self._write(self._frames(events), more=True)
        finally:
            ticker.cancel()
        ending = self._frames(self._writer.closing(self._in_order()))
        await self._write(ending + self._writer.done, more=False)

    async def _start(self, status: int, headers: _Headers) -> None:
        headers = [*headers, *self._headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._started = True

    async def _write(self, body: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        if more:
            await asyncio.sleep(0)  # `send` gives others a turn only when the socket is full

    async def _tick(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            self._inbox.put_nowait(None)

    def _submit(self, count_logprobs: Callable[[int], None]) -> None:
        for index, request in enumerate(self._requests):
            if request.scores_prompt:
                count_logprobs(len(request.prompt_ids) * (1 + (request.logprobs or 0)))
            emit = self._emitter(index, count_logprobs)
            self._cancels[index] = self._runtime.submit(request, emit, group=self).cancel

    def _emitter(
        self, index: int, count_logprobs: Callable[[int], None]
    ) -> Callable[[Event | ForerunError], None]:
        loop = asyncio.get_running_loop()
        wants_each = self._writer.stream or self._requests[index].logprobs is not None
        begun = False

        def deliver(event: Event | ForerunError) -> None:
            if isinstance(event, Event):
                count_logprobs(sum(1 + len(t.logprob.top) for t in event.tokens if t.logprob))
            self._inbox.put_nowait((index, event))

        def emit(event: Event | ForerunError) -> None:  # on the engine's thread
            nonlocal begun
            if isinstance(event, Event):
                self._metrics.completion_tokens.inc(len(event.tokens))
                if not begun:
                    begun = True
                    self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                if not wants_each and event.reply is None:
                    return
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(deliver, event)

        return emit

    def _take(self, index: int, event: Event | ForerunError) -> Event:
        """Note what a delivery ends. A failure is raised."""
        if isinstance(event, ForerunError):
            del self._cancels[index]
            self._metrics.replies.labels("error").inc()
            if not isinstance(event, RequestError):
                logging.getLogger("forerun").warning("a reply failed: %s", event)
            raise event
        if event.reply and event.ending and event.tally:
            del self._cancels[index]
            self._replies[index] = event.reply, event.ending
            self._metrics.replies.labels(event.reply.finish_reason).inc()
            self._metrics.record(event.reply.stats, event.tally)
        return event

    def _release(self) -> None:
        for cancel in self._cancels.values():
            cancel()
            self._metrics.replies.labels("cancelled").inc()
        self._cancels.clear()
        self._replies.clear()
        self._inbox = asyncio.Queue()

    def _in_order(self) -> list[Finished]:
        return [self._replies[index] for index in range(len(self._requests))]

    def _frames(self, events: Sequence[Json]) -> bytes:
        return b"".join(map(self._writer.frame, events))
