"""`forerun batch`: a file of prompts in, a file of replies out."""

import logging
import os
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from forerun.batch.items import Template, count_items, read_items
from forerun.batch.results import Results, claim
from forerun.batch.run import answer, identity
from forerun.checkpoint.source import open_checkpoint
from forerun.cli import output
from forerun.cli.options import JsonSchema, with_flags, with_json_schema
from forerun.cli.progress import progress
from forerun.engine.request import Options
from forerun.engine.settings import Settings
from forerun.errors import ForerunError
from forerun.loading.runtime import load_runtime


@with_flags
def command(
    *,
    prompts: Annotated[
        Path,
        typer.Option(metavar="FILE", help="CSV, JSON Lines, or text with one prompt a line."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="JSON Lines. If it exists, the batch resumes.")
    ],
    template: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Makes a prompt of a record's fields, such as 'Translate: {text}'. Without it, "
            "the prompt is the field named prompt.",
        ),
    ] = None,
    json_schema: JsonSchema = None,
    settings: Settings,
    options: Options,
) -> None:
    """Answer every record of a file. Run the same command again to resume."""
    prompts, out = Path(os.path.expanduser(prompts)), Path(os.path.expanduser(out))
    options = with_json_schema(options, json_schema)
    filler = None if template is None else Template(template)
    total = count_items(prompts, filler)
    with claim(out) as file, load_runtime(settings) as runtime:
        runtime.prepare("Hi", options)  # a bad flag is refused now, not in every line
        results = Results(file, out, identity(runtime, open_checkpoint(settings.model), options))
        with output.muted():  # whatever the file warns of was said when it was counted
            items = read_items(prompts, filler)
            first = results.resume(items)
        if results.written and first:
            output.note(f"resuming after {results.written} of {total} records", output.DIM)
        with (
            progress("records", total, done=results.written, logged=True) as step,
            closing(answer(runtime, chain([first] if first else [], items), options)) as outcomes,
        ):
            for item, outcome in outcomes:
                results.write(item, outcome)
                step()
    if results.failed == results.written:
        raise ForerunError(f'every record failed; see "error" in the lines of {out}')
    output.note(f"{results.written - results.failed} of {results.written} answered in {out}")
    if results.failed:
        logging.getLogger("forerun").warning(f'{results.failed} failed; their lines have "error"')
