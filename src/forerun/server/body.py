"""Reading a request's body as JSON, within the limits."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from forerun.errors import RequestError
from forerun.server.failures import HttpError
from forerun.server.limits import Limits


async def read_body(request: Request, limits: Limits, count: Callable[[int], None]) -> bytearray:
    """`count` is told the size of each piece as it arrives."""
    too_large = f"the request body is over the limit of {limits.body_bytes} bytes; send less"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.body_bytes:
        raise HttpError(413, too_large, "request_too_large")
    body = bytearray()
    try:
        async with asyncio.timeout(limits.stall_s):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.body_bytes:
                    raise HttpError(413, too_large, "request_too_large")
                count(len(piece))
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, f"the body did not arrive within {limits.stall_s:g} s") from None
    return body


def parse_body(body: bytearray, limits: Limits) -> dict[str, Any]:
    """The body's fields. One that is null counts as absent."""
    too_deep = f"the request body nests deeper than the limit of {limits.nesting} levels"
    try:
        fields = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise RequestError(too_deep) from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the request body must be a JSON object")
    level: list[Any] = [fields]
    for _ in range(limits.nesting):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise RequestError(too_deep)
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
