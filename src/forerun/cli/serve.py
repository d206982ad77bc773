"""`forerun serve`."""

from typing import Annotated

from forerun.cli.flags import Without, with_flags
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.server.access import Access
from forerun.server.host import reserve, serve
from forerun.server.service import Service
from forerun.settings import Settings


@with_flags
def command(
    settings: Settings, defaults: Annotated[Options, Without("raw")], access: Access
) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs. The sampling flags set defaults."""
    with (
        reserve(access.host, access.port) as listener,
        load_runtime(access.sharing(settings)) as runtime,
    ):
        serve(Service(runtime, alias=access.alias, defaults=defaults), listener, access)
