"""Who may call: the API key, and the origins of browser clients."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.server.errors import HttpError, error_response

KEY_VARIABLE = "FORERUN_API_KEY"


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ForerunError("the API key must be printable ASCII, not empty and without spaces")
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ForerunError(
                    "a CORS origin is * or a scheme and host without a path, such as "
                    f"http://localhost:3000, not {origin!r}"
                )


class KeyCheck:
    """Middleware that asks for the key everywhere but at /health, before any body is read."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._digest = _digest(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        problem = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        await error_response(HttpError(401, problem, "invalid_api_key"))(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip()), self._digest)
        return matches and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not show even the key's length."""
    return hashlib.sha256(key.encode()).digest()
