"""`forerun list`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from forerun.checkpoint.inventory import list_holdings
from forerun.cli import console


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print a list, with bytes.")] = False,
) -> None:
    """List the models in the Hugging Face cache, and those that Forerun keeps packed copies of."""
    rows = [(each.name, each.downloaded_bytes, each.packed_bytes) for each in list_holdings()]
    if as_json:
        keys = "name", "downloaded_bytes", "packed_bytes"
        console.print_json([dict(zip(keys, row, strict=True)) for row in rows])
    elif rows:
        cells = (
            (name, *(decimal(size) if size else "-" for size in sizes)) for name, *sizes in rows
        )
        console.print_table(None, ["model", "downloaded", "packed"], cells)
    else:
        console.note("there are no models yet; `forerun pull` downloads the default one")
