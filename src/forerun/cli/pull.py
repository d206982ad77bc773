"""`forerun pull`."""

from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli import console
from forerun.cli.flags import with_flags
from forerun.loading.download import download
from forerun.settings import DEFAULT_MODEL, Settings


@with_flags
def command(
    settings: Settings,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="As for --model. For a folder or a file, only its draft is downloaded.",
        ),
    ] = None,
) -> None:
    """Download a model, and the draft that these flags would load, for use offline."""
    if name is not None and settings.model != DEFAULT_MODEL:
        raise typer.BadParameter("name one model")
    for done in download(replace(settings, model=settings.model if name is None else name)):
        console.write(f"{done}\n")
