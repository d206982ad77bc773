"""What an API gives the transport: a reader of calls, a writer of answers and its errors' form."""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

from starlette.responses import Response

from forerun.engine.results import Ending, Event, Reply
from forerun.errors import ContextError, ForerunError, RequestError
from forerun.server.call import Call
from forerun.server.fields import Json

Finished = tuple[Reply, Ending]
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


def openai_form(error: ForerunError) -> Json:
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


def json_response(answer: Json, status: int = 200) -> Response:
    return Response(to_json(answer), status, _HEADERS.get(status), "application/json")


def to_json(value: object) -> bytes:
    """ASCII only, so no character can break the encoding or pass for the end of a line.

    An iterator is written as a list, so that a long list need never exist whole.
    """
    return json.dumps(value, separators=(",", ":"), default=list).encode()


class Writer:
    """Writes the answer to one call, whole or as the events of a stream."""

    stream_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    done: ClassVar[bytes] = b""  # after the last event of a stream that has not failed

    def __init__(self, call: Call, stream: bool = False, answer: Json | None = None) -> None:
        """`answer` has the fields that are known before any reply. For some routes that is all."""
        self.requests, self.ignored = call.requests, call.ignored
        self.stream = stream
        self._answer = answer or {}

    def whole(self, replies: Sequence[Finished]) -> Json:
        return self._answer

    def opening(self) -> Iterable[Json]:
        return ()

    def events(self, index: int, event: Event) -> Iterable[Json]:
        """What one pass adds to the reply of this index."""
        return ()

    def closing(self, replies: Sequence[Finished]) -> Iterable[Json]:
        return ()

    def failure(self, error: Json) -> Json:
        """The last event of a stream that has begun. `error` is in the API's form."""
        return error

    def frame(self, event: Json) -> bytes:
        """Where an API's events have a type, its clients look for that as the event's name."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return b"%sdata: %s\n\n" % (name.encode(), to_json(event))


class Api(NamedTuple):
    """One POST route. It answers with and without /v1 before its path."""

    path: str
    read: Callable[[Call], Writer]
    error_form: Callable[[ForerunError], Json] = openai_form


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
