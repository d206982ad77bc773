"""`forerun serve`."""

from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli.flags import Without, with_flags
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.server.access import KEY_VARIABLE, Access
from forerun.server.host import reserve, serve
from forerun.server.service import Service
from forerun.settings import Settings


@with_flags
def command(
    settings: Settings,
    defaults: Annotated[Options, Without("raw")],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar=KEY_VARIABLE, help="Ask clients for this key."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Admit web pages from this origin. Repeatable."),
    ] = None,
    share_prefixes: Annotated[
        bool,
        typer.Option(help="Let a request reuse the start of another from the same client."),
    ] = True,
    share_replies: Annotated[
        bool,
        typer.Option(
            help="Let drafters learn from other requests' replies. Statistics can then reveal them."
        ),
    ] = False,
    alias: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in /v1/models and replies.")
    ] = None,
) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs. The sampling flags set defaults."""
    access = Access(api_key, tuple(cors_origin or ()), host)
    settings = replace(settings, share_prefixes=share_prefixes, share_replies=share_replies)
    with reserve(host, port) as listener, load_runtime(settings) as runtime:
        serve(Service(runtime, alias=alias, defaults=defaults), listener, access)
