"""Who may call: the API key, and the origins and host names of browser clients."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.declared import Declared, option, whole
from forerun.errors import ForerunError
from forerun.server.protocol import HttpError
from forerun.settings import Settings

KEY_VARIABLE = "FORERUN_API_KEY"


@dataclass(frozen=True, kw_only=True, repr=False)  # which would show the key
class Access(Declared):
    """The flags that only a server has: where it listens, whom it admits, and what they share."""

    host: str = option("Where to listen. 0.0.0.0 is everywhere.", None, "ADDRESS", "127.0.0.1")
    port: int = option("0 takes any free port.", whole(0, 65535), "N", 8000)
    api_key: str | None = option(
        f"Ask clients for this key. Prefer {KEY_VARIABLE}, which ps does not show.", flag="KEY"
    )
    cors_origin: list[str] | None = option("Admit web pages from this origin.", flag="ORIGIN")
    share_replies: bool = option(
        "Let drafters learn from other requests' replies. Statistics can then reveal them.",
        flag="",
        default=False,
        spelling="--share-replies/--no-share-replies",
    )
    alias: str | None = option("The model's name in /v1/models and replies.", flag="NAME")
    is_exposed: bool = False  # whether it listens beyond loopback, under names that we cannot know

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is None:
            object.__setattr__(self, "api_key", os.environ.get(KEY_VARIABLE) or None)
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ForerunError("the API key must be printable ASCII, not empty and without spaces")
        for origin in self.cors_origin or ():
            if not re.fullmatch(r"\*|file://|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ForerunError(
                    "a CORS origin is * or a scheme and host without a path, such as "
                    f"http://localhost:3000, not {origin!r}"
                )

    def sharing(self, settings: Settings) -> Settings:
        return replace(settings, share_replies=self.share_replies)


@dataclass(frozen=True)
class AccessCheck:
    """Middleware that guards the routes, before any body is read.

    CORS alone only hides the answer from a page, which can still send a POST and have it run. So a
    server without a key refuses pages by their `Origin`. A page whose name has been pointed at
    loopback sends none with a GET, and is refused by its `Host`. With a key, the key decides.
    """

    app: ASGIApp
    access: Access
    unguarded: Collection[str]  # paths
    refuse: Callable[[Scope, ForerunError], ASGIApp]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and (route(scope) or "/") not in self.unguarded
        refusal = self._refusal(scope) if is_guarded else None
        await (self.refuse(scope, refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
        if self.access.api_key is not None:
            if any(_is_same(key, self.access.api_key) for key in keys_of(headers)):
                return None
            problem = (
                "the API key is missing or wrong; send 'Authorization: Bearer KEY' or x-api-key"
            )
            return HttpError(401, problem, "invalid_api_key")
        origin, host = headers.get("origin"), headers.get("host", "")
        admitted = {*(self.access.cors_origin or ())}
        if {origin, "*"} & admitted:
            return None
        is_own = _is_own_name(host, self.access.host)
        if origin is not None and not (is_own and origin in (f"http://{host}", f"https://{host}")):
            problem = (
                f"pages from {origin[:100]!r} are not admitted; name the origin in --cors-origin"
            )
            return HttpError(403, problem, "origin_not_admitted")
        if is_own or not host or not self._is_private(scope):
            return None
        if _name(host) in (_name(each.partition("://")[2]) for each in admitted):
            return None
        problem = (
            f"the host name {host[:100]!r} is not admitted; use localhost or an IP address, set "
            "--api-key, or give http://NAME as --cors-origin"
        )
        return HttpError(403, problem, "host_not_admitted")

    def _is_private(self, scope: Scope) -> bool:
        address = _address((scope.get("server") or [""])[0])
        return not self.access.is_exposed and address is not None and address.is_loopback


def route(scope: Scope) -> str:
    """A request's path, without any /v1."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path.removeprefix("/v1")


def keys_of(headers: Headers) -> list[str]:
    """The keys that a client sent, in either API's way."""
    given = headers.get("authorization", ""), headers.get("x-api-key", "")
    return sorted({re.sub("(?i)^bearer ", "", key).strip() for key in given} - {""})


def _is_same(key: str, api_key: str) -> bool:
    """Digests have one length, so comparing them does not show even the key's length."""
    return hmac.compare_digest(*(hashlib.sha256(each.encode()).digest() for each in (key, api_key)))


def _is_own_name(host: str, listened: str) -> bool:
    """The owner of any other name can serve a page under it, and then point the name at this
    machine (DNS rebinding)."""
    name = _name(host)
    return name in ("localhost", listened.lower()) or _address(name) is not None


def _name(host: str) -> str:
    """Without the port. One that is malformed stays as it is."""
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None
