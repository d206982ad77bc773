"""The chat page's files. They hold no secret, and a browser cannot send a key for them."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{
        f"/page/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "client", "reply")
    },
}
_HEADERS = {
    # Even if a reply did become markup, it could run no script and reach no other host.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could leave one old file among new ones
}


async def send_file(path: str, _: Request) -> Response:
    name, kind = FILES[path]
    content = files("forerun.server").joinpath("page", name).read_bytes()
    return Response(content, media_type=kind, headers=_HEADERS)
