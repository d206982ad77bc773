"""`forerun pull`."""

from typing import Annotated

import typer

from forerun.cli import console
from forerun.loading.download import download
from forerun.settings import DEFAULT_MODEL


def command(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A hub id or OWNER/REPO:QUANT. For a folder or a file, only its draft is "
            f"downloaded. By default, {DEFAULT_MODEL}.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(hidden=True)] = None,  # as the others spell it
    draft: Annotated[
        list[str] | None,
        typer.Option(metavar="DRAFTER", help="As you will give it later. auto is the default."),
    ] = None,
) -> None:
    """Download a model and its draft, for use offline. Nothing is loaded."""
    given = [each for each in (name, model) if each is not None] or [DEFAULT_MODEL]
    if len(given) > 1:
        raise typer.BadParameter("name one model")
    for done in download(given[0], draft or ["auto"]):
        console.write(f"{done}\n")
