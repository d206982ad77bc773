"""A call's way through the server: its body, a place in the queue, preparation and the answer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from forerun.errors import ForerunError
from forerun.server.access import keys_of
from forerun.server.body import read_body
from forerun.server.exchange import Exchange
from forerun.server.failures import HttpError, engine_down, error_response, error_status
from forerun.server.interruption import Budget, while_connected
from forerun.server.metrics import Metrics
from forerun.server.notices import Notices
from forerun.server.preparation import Preparation, Prepared
from forerun.server.protocol import Api, Service


class Admission:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._runtime = service.runtime
        self._metrics = metrics
        self._limits = limits = service.limits
        self._taken = 0  # places in the queue
        self._preparation = Preparation(service)
        self._notices = Notices()
        self._bodies = Budget(
            limits.held_body_bytes,
            f"the bodies of all requests are over the limit of {limits.held_body_bytes} bytes, "
            "and this is the largest; try again soon",
        )
        self._logprobs = Budget(
            limits.held_logprobs,
            f"the replies under way hold over {limits.held_logprobs} log-probabilities, and this "
            "request holds most; lower n, max_tokens or the number of alternatives",
        )

    async def answer(self, request: Request, send: Send, api: Api) -> None:
        arrived = time.perf_counter()
        with suppress(ClientDisconnect):
            try:
                prepared = await self._prepare(request, api)
                with self._places(len(prepared.requests)):
                    async with while_connected(request.receive):
                        await self._run(prepared, send, arrived)
            except ForerunError as error:
                self._metrics.refusals.labels(error_status(error)).inc()
                refusal = error_response(error, api.error_form)
            else:
                return
            # Sent once the error is gone, since its traceback holds the body.
            await refusal(request.scope, request.receive, send)

    async def _prepare(self, request: Request, api: Api) -> Prepared:
        try:
            async with self._bodies.share() as count:
                body = await read_body(request, self._limits, count)
                with self._places(1):  # so that calls waiting to be prepared count too
                    async with while_connected(request.receive):
                        return await self._preparation.prepare(body, api, keys_of(request.headers))
        except MemoryError:
            problem = "the server has no memory left to read this request; try again soon"
            raise HttpError(429, problem, "server_full") from None

    async def _run(self, prepared: Prepared, send: Send, arrived: float) -> None:
        warnings = (warning for request in prepared.requests for warning in request.warnings)
        headers = self._notices.report(prepared.ignored, warnings)
        exchange = Exchange(self._runtime, self._metrics, prepared, send, headers, arrived)
        with suppress(OSError):  # how some ASGI servers report that the client has gone
            await exchange.run(self._logprobs, self._limits.keep_alive_s)

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._runtime.failure:
            raise engine_down(self._runtime.failure)
        if self._taken + count > self._limits.queue:
            problem = f"the queue is at its limit of {self._limits.queue} replies; try again soon"
            raise HttpError(429, problem, "queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
