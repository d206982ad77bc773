"""`forerun rm`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.filesize import decimal

from forerun.checkpoint.hub import cache_folder
from forerun.checkpoint.inventory import Holding, find, list_holdings, remove_downloads
from forerun.cli import console
from forerun.errors import ForerunError


def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL...", help="As `forerun list` names them.")
    ] = None,
    packed: Annotated[
        bool,
        typer.Option("--packed", help="Remove only packed copies: with no MODEL, all of them."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove downloads unasked.")] = False,
) -> None:
    """Remove a model's download and its packed copies. Your own files are never removed."""
    if not models and not packed:
        raise typer.BadParameter("name a model, or give --packed for all packed copies")
    every = list_holdings()
    named = {each.name: each for model in models or () for each in find(every, model)}
    holdings = list(named.values()) or every
    downloads = [] if packed else [each for each in holdings if each.files]
    if downloads and not yes and not _agrees(downloads):
        console.note("nothing was removed; --packed removes only Forerun's own copies")
        return
    freed, left = remove_downloads(downloads)
    freed += sum(each.packed_bytes for each in holdings)
    for path in (path for each in holdings for path in each.packed):
        path.unlink(missing_ok=True)
    console.note(f"removed {decimal(freed)}")
    for path in left:
        console.note(f"kept {path}, which is not a finished download of the hub's")


def _agrees(downloads: Sequence[Holding]) -> bool:
    console.note(f"Other programs share the Hugging Face cache, {cache_folder()}, and may use:")
    for each in downloads:
        console.note(f"  {each.name} ({decimal(each.downloaded_bytes)})")
    if not console.is_terminal(sys.stdin):  # whose lines may be meant for something else
        raise ForerunError("there is no terminal to ask on; to remove that, add --yes")
    print("Remove from there? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
