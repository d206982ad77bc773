"""Who may call: the API key, and the origins of browser clients."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.server import static
from forerun.server.errors import HttpError, error_response

KEY_VARIABLE = "FORERUN_API_KEY"
Refuse = Callable[[Scope, ForerunError], ASGIApp]  # in the error form of the route


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ForerunError("the API key must be printable ASCII, not empty and without spaces")
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|file://|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ForerunError(
                    "a CORS origin is * or a scheme and host without a path, such as "
                    f"http://localhost:3000, not {origin!r}"
                )


class AccessCheck:
    """Middleware that guards every route but /health and the page, before any body is read.

    CORS alone only hides the answer from a page, which can still send a POST and have it run. So a
    server without a key refuses pages by their `Origin`. With a key, the key decides.
    """

    def __init__(
        self, app: ASGIApp, access: Access, refuse: Refuse = lambda _, error: error_response(error)
    ) -> None:
        self._refuse = refuse
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._refuse(scope, refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HttpError | None:
        if (route(scope) or "/") in ("/health", *static.FILES):
            return None
        headers = Headers(scope=scope)
        if self._access.api_key is not None:
            if _has_key(headers, self._access.api_key):
                return None
            problem = (
                "the API key is missing or wrong; send 'Authorization: Bearer KEY' or x-api-key"
            )
            return HttpError(401, problem, "invalid_api_key")
        origin = headers.get("origin")
        if origin is None or {origin, "*"} & {*self._access.cors_origins}:
            return None
        if _is_own_page(origin, headers.get("host", "")):
            return None
        problem = f"pages from {origin[:100]!r} are not admitted; name the origin in --cors-origin"
        return HttpError(403, problem, "origin_not_admitted")


def route(scope: Scope) -> str:
    """A request's path, without any /v1."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path.removeprefix("/v1")


def _has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(hmac.compare_digest(_digest(key.strip()), _digest(api_key)) for key in keys)


def _is_own_page(origin: str, host: str) -> bool:
    """Whether the page came from this server.

    A matching `Host` proves that only for an address or `localhost`. The owner of any other name
    can serve a page under it, and then point the name at this machine (DNS rebinding).
    """
    if origin not in (f"http://{host}", f"https://{host}"):
        return False
    try:
        name = urlsplit(origin).hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not show even the key's length."""
    return hashlib.sha256(key.encode()).digest()
