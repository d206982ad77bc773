"""`forerun batch`: a file of prompts in, a file of replies out."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from forerun.batch.answers import Results, answered_ids, claim
from forerun.batch.items import Items, Template
from forerun.batch.run import answer, identity
from forerun.checkpoint.source import open_checkpoint
from forerun.cli import console
from forerun.cli.flags import JsonSchema, with_flags, with_json_schema
from forerun.cli.progress import progress
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings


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
    items = Items(prompts, None if template is None else Template(template), answered_ids(out))
    total = items.total
    with claim(out) as file, load_runtime(settings) as runtime:
        runtime.prepare("Hi", options)  # a bad flag is refused now, not in every line
        results = Results(file, out, identity(runtime, open_checkpoint(settings.model), options))
        results.resume(iter(items))
        if 0 < results.answered < total:
            console.note(f"resuming after {results.answered} of {total} records", console.DIM)
        with (
            progress("records", total, done=results.answered, logged=True) as step,
            closing(answer(runtime, filter(results.needs, items), options)) as outcomes,
        ):
            for item, outcome in outcomes:
                results.write(item, outcome)
                step()
        results.finish()
    if results.failed:
        raise ForerunError(
            f'{results.failed} of {total} records failed; see "error" in the lines of {out}, mend '
            "those records, and run the command again"
        )
    console.note(f"{results.answered} of {total} answered in {out}")
