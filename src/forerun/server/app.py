"""The routes. They use plain Starlette, since importing FastAPI would delay the first token."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.server import static
from forerun.server.access import Access, AccessCheck, route
from forerun.server.admission import Admission
from forerun.server.apis import anthropic, chat, completions, page, responses, tokens
from forerun.server.defaults import check_defaults
from forerun.server.encoding import to_json
from forerun.server.failures import HttpError, engine_down, error_response, openai_form
from forerun.server.metrics import Metrics
from forerun.server.notices import WARNING_HEADER
from forerun.server.protocol import Api, Service

_PUBLIC = {
    api.path: api for each in (chat, completions, responses, anthropic, tokens) for api in each.APIS
}
_APIS = {**_PUBLIC, page.API.path: page.API}


def create_app(service: Service, access: Access) -> Starlette:
    """The HTTP application over a loaded engine, which the caller closes."""
    runtime = service.runtime
    check_defaults(service.defaults, runtime)
    metrics = Metrics(runtime)
    admission = Admission(service, metrics)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "max_model_len": runtime.context,
    }

    async def answer(request: Request) -> Response:
        return _Answer(admission, _APIS[route(request.scope)])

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

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        routes = f"POST /v1{', /v1'.join(_PUBLIC)}; GET /, /v1/models, /health, /metrics"
        response = _refuse(
            request.scope, HttpError(error.status_code, f"{error.detail}; try {routes}")
        )
        response.headers.update(error.headers or {})
        return response

    async def fault(request: Request, error: Exception) -> Response:
        return _refuse(
            request.scope, ForerunError(f"{type(error).__name__} in the server; see its log")
        )

    app = Starlette(exception_handlers={HTTPException: no_route, Exception: fault})
    gets: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/models": models,
        "/models/{name:path}": model,
        "/health": health,
        "/metrics": scrape,
        **{path: partial(static.send_file, path) for path in static.FILES},
    }
    for prefix in ("/v1", ""):
        for path in _APIS:
            app.add_route(prefix + path, answer, methods=["POST"])
        for path, endpoint in gets.items():
            app.add_route(prefix + path, endpoint)
    # Older Starlettes fail on positional arguments.
    app.add_middleware(AccessCheck, access=access, refuse=_refuse)
    if access.cors_origins:  # added last, so outermost: a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[WARNING_HEADER],
        )
    return app


def _refuse(scope: Scope, error: ForerunError) -> Response:
    api = _APIS.get(route(scope))
    return error_response(error, api.error_form if api else openai_form)


class _Answer(Response):
    """Hands the connection to admission, since status and form depend on how the call goes."""

    def __init__(self, admission: Admission, api: Api) -> None:
        super().__init__()
        self._admission = admission
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._admission.answer(Request(scope, receive), send, self._api)
