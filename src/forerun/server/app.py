"""The routes, and the admission of calls."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from forerun.engine.runtime import Runtime
from forerun.errors import ForerunError
from forerun.server.access import Access, KeyCheck
from forerun.server.body import parse_body, read_body
from forerun.server.calls import Call, chat_call, completion_call
from forerun.server.errors import HttpError, error_response, error_status, to_json
from forerun.server.exchange import Exchange
from forerun.server.limits import Limits
from forerun.server.metrics import Metrics
from forerun.server.writers import ChatWriter, CompletionWriter, Writer

Parser = Callable[[Mapping[str, Any], Limits], Call]


def create_app(runtime: Runtime, access: Access, limits: Limits) -> FastAPI:
    """The HTTP application over a loaded engine, which the caller closes."""
    metrics = Metrics(runtime)
    desk = _Desk(runtime, metrics, limits)
    card = {
        "id": runtime.target.info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "max_model_len": runtime.context,
    }
    app = FastAPI(openapi_url=None)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _Answer(desk, chat_call, ChatWriter)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return _Answer(desk, completion_call, CompletionWriter)

    @app.get("/v1/models")
    async def models() -> Response:
        return Response(to_json({"object": "list", "data": [card]}), media_type="application/json")

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:  # every name is served by the one model
        return Response(to_json(card), media_type="application/json")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if runtime.failure:
            return error_response(_engine_down(runtime.failure))
        return Response(to_json({"status": "ok"}), media_type="application/json")

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions and /v1/completions; GET /v1/models, /health, /metrics"
        response = error_response(HttpError(error.status_code, f"{error.detail}; try {routes}"))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def fault(_: Request, error: Exception) -> Response:
        return error_response(ForerunError(f"{type(error).__name__} in the server; see its log"))

    if access.api_key is not None:
        app.add_middleware(KeyCheck, access.api_key)
    if access.cors_origins:  # added last, so outermost: a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    return app


class _Desk:
    """Admits calls. A call keeps its places in the queue until it has been answered."""

    def __init__(self, runtime: Runtime, metrics: Metrics, limits: Limits) -> None:
        self._runtime = runtime
        self._metrics = metrics
        self._limits = limits
        self._taken = 0
        # Two, so that one huge prompt does not hold up the rest. More would starve the kernels.
        self._clerks = ThreadPoolExecutor(2, "forerun-prepare")

    async def answer(self, request: Request, send: Send, parse: Parser, form: type[Writer]) -> None:
        arrived = time.perf_counter()
        aside = partial(asyncio.get_running_loop().run_in_executor, self._clerks)
        places = 0
        try:
            body = await read_body(request, self._limits)
            places += self._take(1)  # so that calls waiting to be parsed count too
            call = await aside(lambda: parse(parse_body(body, self._limits), self._limits))
            places += self._take(len(call.prompts) * call.n - 1)
            exchange = await aside(self._prepare, call, form, arrived)
        except ForerunError as error:
            self._metrics.refusals.labels(error_status(error)).inc()
            await error_response(error)(request.scope, request.receive, send)
        else:
            await exchange(request.scope, request.receive, send)
        finally:
            self._taken -= places

    def _take(self, places: int) -> int:
        if self._runtime.failure:
            raise _engine_down(self._runtime.failure)
        if self._taken + places > self._limits.queue:
            problem = f"the queue is at its limit of {self._limits.queue} replies; try again soon"
            raise HttpError(429, problem, "queue_full")
        self._taken += places
        return places

    def _prepare(self, call: Call, form: type[Writer], arrived: float) -> Exchange:
        """Tokenises and compiles schemas, so it runs off the event loop."""
        runtime = self._runtime
        prepared = [runtime.prepare(prompt, call.options) for prompt in call.prompts]
        return Exchange(
            runtime,
            self._metrics,
            self._limits,
            [replace(request, choice=i) for request in prepared for i in range(call.n)],
            form(call, runtime.target.info.name, runtime.codec),
            stream=call.stream,
            arrived=arrived,
        )


class _Answer(Response):
    """Hands the connection to the desk, since status and form depend on how the call goes."""

    def __init__(self, desk: _Desk, parse: Parser, form: type[Writer]) -> None:
        super().__init__()
        self._desk = desk
        self._parse = parse
        self._form = form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._desk.answer(Request(scope, receive), send, self._parse, self._form)


def _engine_down(failure: ForerunError) -> HttpError:
    return HttpError(503, str(failure), "engine_stopped")
