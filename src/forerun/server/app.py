"""The routes. They use plain Starlette, since importing FastAPI would delay the first token."""

import time
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from forerun.errors import ForerunError
from forerun.server.access import Access, AccessCheck, route
from forerun.server.admission import Admission
from forerun.server.apis import anthropic, chat, completions, page, responses, tokens
from forerun.server.metrics import Metrics
from forerun.server.protocol import (
    WARNING_HEADER,
    HttpError,
    engine_down,
    error_status,
    json_response,
    openai_form,
)
from forerun.server.service import Service

_PUBLIC = {
    api.path: api for each in (chat, completions, responses, anthropic, tokens) for api in each.APIS
}
_APIS = {**_PUBLIC, page.API.path: page.API}


def create_app(service: Service, access: Access) -> Starlette:
    """The HTTP application over a loaded engine, which the caller closes."""
    runtime = service.runtime
    metrics = Metrics(runtime)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "max_model_len": runtime.context,
    }

    async def health(request: Request) -> Response:
        if runtime.failure:
            return _refuse(request.scope, engine_down(runtime.failure))
        return json_response({"status": "ok"})

    async def scrape(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    admission, files = Admission(service, metrics, _APIS), page.files()
    gets: dict[str, Callable[..., object]] = {
        "/models": json_response({"object": "list", "data": [card]}),
        "/models/{name:path}": json_response(card),  # every name is served by the one model
        "/health": health,
        "/metrics": scrape,
        **files,
    }
    routes = []
    for prefix in ("/v1", ""):
        routes += [Route(prefix + path, admission, methods=["POST"]) for path in _APIS]
        routes += [Route(prefix + path, each, methods=["GET"]) for path, each in gets.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Exception: _fault})
    # Older Starlettes fail on positional arguments.
    app.add_middleware(AccessCheck, access=access, unguarded={"/health", *files}, refuse=_refuse)
    if access.cors_origin:  # added last, so outermost: a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[WARNING_HEADER],
        )
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = f"POST /v1{', /v1'.join(_PUBLIC)}; GET /, /v1/models, /health, /metrics"
    response = _refuse(request.scope, HttpError(error.status_code, f"{error.detail}; try {routes}"))
    response.headers.update(error.headers or {})
    return response


async def _fault(request: Request, error: Exception) -> Response:
    problem = f"{type(error).__name__} in the server; see its log"
    return _refuse(request.scope, ForerunError(problem))


def _refuse(scope: Scope, error: ForerunError) -> Response:
    """In the error form of the request's route."""
    api = _APIS.get(route(scope))
    return json_response((api.error_form if api else openai_form)(error), error_status(error))
