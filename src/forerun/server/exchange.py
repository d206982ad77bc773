"""One call's replies, on their way from the engine's thread to the client."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.engine.request import Request
from forerun.engine.results import Event, Reply
from forerun.engine.runtime import Runtime
from forerun.errors import ForerunError, RequestError
from forerun.server.errors import error_body, error_response, to_json
from forerun.server.limits import Limits
from forerun.server.metrics import Metrics
from forerun.server.writers import Json, Writer

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)


class Exchange:
    """An ASGI response that runs its requests. However it ends, none of them runs on."""

    def __init__(
        self,
        runtime: Runtime,
        metrics: Metrics,
        limits: Limits,
        requests: Sequence[Request],
        writer: Writer,
        *,
        stream: bool,
        arrived: float,
    ) -> None:
        self._runtime = runtime
        self._metrics = metrics
        self._limits = limits
        self._requests = requests
        self._writer = writer
        self._stream = stream
        self._arrived = arrived
        # Unbounded, so that a slow reader never holds up the engine; max_tokens bounds it in fact.
        # None asks for a keep-alive.
        self._inbox: asyncio.Queue[tuple[int, Event | ForerunError] | None] = asyncio.Queue()
        self._cancels: dict[int, Callable[[], None]] = {}  # of the replies that have not ended
        self._replies: dict[int, Reply] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(
            self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
        )
        departure = asyncio.create_task(_departure(receive))
        try:
            await asyncio.wait((answer, departure), return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except TimeoutError:
            logging.getLogger("forerun").warning("dropped a client that had stopped reading")
        except OSError:  # how some ASGI servers report that the client has gone
            pass
        finally:
            answer.cancel()
            departure.cancel()
            self._cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._submit()
            while self._cancels:
                if delivery := await self._inbox.get():
                    self._take(*delivery)
        except ForerunError as error:
            self._cancel()
            response = error_response(error)
        else:
            body = await asyncio.to_thread(lambda: to_json(self._writer.whole(self._in_order())))
            response = Response(body, media_type="application/json")
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool) -> None:
            async with asyncio.timeout(self._limits.stall_s):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        ticker = asyncio.create_task(self._tick())
        try:
            self._submit()
            while self._cancels:
                if (delivery := await self._inbox.get()) is None:
                    await write(b": keep-alive\n\n", more=True)
                elif chunks := self._writer.chunks(delivery[0], self._take(*delivery)):
                    await write(_frame(chunks), more=True)
            ending = _frame(self._writer.closing_chunks(self._in_order())) + b"data: [DONE]\n\n"
        except ForerunError as error:
            self._cancel()
            ending = _frame([error_body(error)])
        finally:
            ticker.cancel()
        await write(ending, more=False)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._limits.keep_alive_s)
            self._inbox.put_nowait(None)

    def _submit(self) -> None:
        for index, request in enumerate(self._requests):
            self._cancels[index] = self._runtime.submit(request, self._emitter(index)).cancel

    def _emitter(self, index: int) -> Callable[[Event | ForerunError], None]:
        loop = asyncio.get_running_loop()
        begun = False

        def emit(event: Event | ForerunError) -> None:  # on the engine's thread
            nonlocal begun
            if isinstance(event, Event):
                self._metrics.completion_tokens.inc(len(event.tokens))
                if not begun:
                    begun = True
                    self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                if not self._stream and event.reply is None:
                    return
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(self._inbox.put_nowait, (index, event))

        return emit

    def _take(self, index: int, event: Event | ForerunError) -> Event:
        """Note what a delivery ends. A failure is raised."""
        if isinstance(event, ForerunError):
            del self._cancels[index]
            self._metrics.replies.labels("error").inc()
            if not isinstance(event, RequestError):
                logging.getLogger("forerun").warning("a reply failed: %s", event)
            raise event
        if event.reply and event.tally:
            del self._cancels[index]
            self._replies[index] = event.reply
            self._metrics.replies.labels(event.reply.finish_reason).inc()
            self._metrics.record(event.reply.stats, event.tally)
        return event

    def _cancel(self) -> None:
        for cancel in self._cancels.values():
            cancel()
            self._metrics.replies.labels("cancelled").inc()
        self._cancels.clear()

    def _in_order(self) -> list[Reply]:
        return [self._replies[index] for index in range(len(self._requests))]


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _frame(chunks: Sequence[Json]) -> bytes:
    return b"".join(b"data: " + to_json(chunk) + b"\n\n" for chunk in chunks)
