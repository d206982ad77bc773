"""The routes. They use plain Starlette, since importing FastAPI would delay the first token."""

import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.engine.runtime import Runtime
from forerun.errors import ForerunError
from forerun.server.access import Access, AccessCheck
from forerun.server.admission import Admission
from forerun.server.calls import chat_call, completion_call
from forerun.server.encoding import to_json
from forerun.server.errors import HttpError, engine_down, error_response
from forerun.server.limits import Limits
from forerun.server.metrics import Metrics
from forerun.server.notices import WARNING_HEADER
from forerun.server.preparation import Api
from forerun.server.writers import ChatWriter, CompletionWriter


def create_app(runtime: Runtime, access: Access, limits: Limits) -> Starlette:
    """The HTTP application over a loaded engine, which the caller closes."""
    metrics = Metrics(runtime)
    admission = Admission(runtime, metrics, limits)
    card = {
        "id": runtime.target.info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "max_model_len": runtime.context,
    }

    async def chat(_: Request) -> Response:
        return _Answer(admission, Api(chat_call, ChatWriter))

    async def completions(_: Request) -> Response:
        return _Answer(admission, Api(completion_call, CompletionWriter))

    async def models(_: Request) -> Response:
        return Response(to_json({"object": "list", "data": [card]}), media_type="application/json")

    async def model(_: Request) -> Response:  # every name is served by the one model
        return Response(to_json(card), media_type="application/json")

    async def health(_: Request) -> Response:
        if runtime.failure:
            return error_response(engine_down(runtime.failure))
        return Response(to_json({"status": "ok"}), media_type="application/json")

    async def scrape(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        routes = "POST /v1/chat/completions and /v1/completions; GET /v1/models, /health, /metrics"
        response = error_response(HttpError(error.status_code, f"{error.detail}; try {routes}"))
        response.headers.update(error.headers or {})
        return response

    async def fault(_: Request, error: Exception) -> Response:
        return error_response(ForerunError(f"{type(error).__name__} in the server; see its log"))

    app = Starlette(exception_handlers={HTTPException: no_route, Exception: fault})
    app.add_route("/v1/chat/completions", chat, methods=["POST"])
    app.add_route("/v1/completions", completions, methods=["POST"])
    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{name:path}", model)
    app.add_route("/health", health)
    app.add_route("/metrics", scrape)
    app.add_middleware(AccessCheck, access=access)  # older Starlettes fail on positional arguments
    if access.cors_origins:  # added last, so outermost: a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[WARNING_HEADER],
        )
    return app


class _Answer(Response):
    """Hands the connection to admission, since status and form depend on how the call goes."""

    def __init__(self, admission: Admission, api: Api) -> None:
        super().__init__()
        self._admission = admission
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._admission.answer(Request(scope, receive), send, self._api)
