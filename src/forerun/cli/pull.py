"""`forerun pull`."""

from typing import Annotated

import typer

from forerun.cli import console
from forerun.loading.download import download
from forerun.settings import DEFAULT_MODEL, Settings

_FOR_AUTO = "As you will give it later, since the draft that auto picks depends on it."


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
    dtype: Annotated[str, typer.Option("--dtype", metavar="DTYPE", help=_FOR_AUTO)] = "auto",
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help=_FOR_AUTO)
    ] = None,
) -> None:
    """Download a model and its draft, for use offline. Nothing is loaded."""
    given = [each for each in (name, model) if each is not None] or [DEFAULT_MODEL]
    if len(given) > 1:
        raise typer.BadParameter("name one model")
    for done in download(Settings(given[0], draft=draft or "auto", dtype=dtype, device=device)):
        console.write(f"{done}\n")
