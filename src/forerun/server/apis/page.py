"""The chat page's files, and its own route: a streamed reply with each token's origin."""

from pathlib import Path

from pydantic import Field
from starlette.responses import Response

from forerun.engine.results import Event, Token
from forerun.parts import fields
from forerun.requests.options import Options
from forerun.server.call import Call
from forerun.server.fields import Body, Json, Many
from forerun.server.protocol import Api, Writer

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # Even if a reply did become markup, it could run no script and reach no other host.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could leave one old file among new ones
}


def files() -> dict[str, Response]:
    """By path. They hold no secret, and a browser cannot send a key for them."""
    found = {}
    for file in (Path(__file__).parents[1] / "page").iterdir():
        if kind := _TYPES.get(file.suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            found[path] = Response(file.read_bytes(), media_type=kind, headers=_HEADERS)
    return found


class _Ask(Body):
    messages: Many[Json] = Field(min_length=1)
    seed: int | None = None
    plain: bool = False
    cold: bool = False


def _read(call: Call) -> Writer:
    given, _ = call.read(_Ask)
    seed = given.seed if call.service.defaults.seed is None else None
    options = Options(seed=seed, reasoning_format="separate")
    call.prepare([given.messages], options, cold=given.cold, gamma=0 if given.plain else None)
    return _Writer(call, stream=True)


class _Writer(Writer):
    """One event for each pass."""

    def events(self, index: int, event: Event) -> list[Json]:
        sent: Json = {"tokens": list(map(_token, event.tokens))}
        if event.reply:
            sent |= {"finish_reason": event.reply.finish_reason, "stats": vars(event.reply.stats)}
        return [sent]


def _token(token: Token) -> Json:
    parts = fields(token.parts)
    return {"origin": token.origin, "content": parts["content"], "reasoning": parts["reasoning"]}


API = Api("/page/reply", _read)
