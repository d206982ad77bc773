"""`forerun cache`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from forerun.checkpoint import store
from forerun.cli import console
from forerun.engine.vault import find_vault
from forerun.errors import ForerunError


def command(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all of it.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object, with bytes.")] = False,
) -> None:
    """Show the packed weights and the prompts that Forerun keeps on disk. Both are disposable."""
    if (vault := find_vault()) is None:
        off = f"nothing is being kept; unset {store.VARIABLE} to see or clear what was kept before"
        if clear:
            raise ForerunError(off)
        return console.print_json({}) if as_json else console.note(off)
    packed = [path for path, _ in store.copies()]
    sizes = sum(path.stat().st_size for path in packed), sum(f.size for f in vault.files())
    if clear:
        vault.clear()
        for path in packed:
            path.unlink(missing_ok=True)
        console.note(f"removed {decimal(sum(sizes))}")
        sizes = 0, 0
    kept = {
        "packed_weights": (sizes[0], store.MAX_BYTES, vault.folder.parent),
        "prompts": (sizes[1], vault.limit, vault.folder),
    }
    if as_json:
        console.print_json(
            {
                name: {"bytes": size, "limit_bytes": limit, "folder": str(folder)}
                for name, (size, limit, folder) in kept.items()
            }
        )
    elif not clear:
        rows = (
            (name.replace("_", " "), decimal(size), decimal(limit) if limit else "off", str(folder))
            for name, (size, limit, folder) in kept.items()
        )
        console.print_table(None, ["kept", "size", "limit", "folder"], rows)
