"""Failures as HTTP responses, and OpenAI's form for them."""

from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from forerun.errors import ContextError, ForerunError, RequestError
from forerun.server.encoding import to_json

ErrorForm = Callable[[ForerunError], dict[str, Any]]
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpError(ForerunError):
    """A failure with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def engine_down(failure: ForerunError) -> HttpError:
    return HttpError(503, str(failure), "engine_stopped")


def error_status(error: ForerunError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return 400 if isinstance(error, RequestError) else 500


def openai_form(error: ForerunError) -> dict[str, Any]:
    status = error_status(error)
    code = error.code if isinstance(error, HttpError) else None
    return {
        "error": {
            "message": str(error),
            "type": _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error"),
            "param": error.field if isinstance(error, RequestError) else None,
            "code": "context_length_exceeded" if isinstance(error, ContextError) else code,
        }
    }


def error_response(error: ForerunError, form: ErrorForm = openai_form) -> Response:
    status = error_status(error)
    return Response(to_json(form(error)), status, _HEADERS.get(status), "application/json")
