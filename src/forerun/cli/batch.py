"""`forerun batch`: a file of prompts in, a file of replies out."""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from forerun.batch.answers import Results, answered_ids, claim
from forerun.batch.items import Item, Template, count_items, read_items
from forerun.batch.run import answer, identity
from forerun.checkpoint.source import open_checkpoint
from forerun.cli import console
from forerun.cli.flags import JsonSchema, with_flags, with_json_schema
from forerun.cli.progress import progress
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.watch import Watch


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
    total = count_items(prompts, filler, answered_ids(out))
    watch = Watch([prompts])
    changed = ForerunError(
        f"{prompts} changed while the batch was reading it. Run the command again once it is whole."
    )

    named: set[str] = set()

    def items() -> Iterator[Item]:
        with console.muted():  # whatever the file warns of was said when it was counted
            every = read_items(prompts, filler)
            first = list(islice(every, 1))
        number = 0
        for item in chain(first, every):
            if watch.changed():  # so this record may be cut
                raise changed
            if new := item.options.keys() - named:  # in case a column means something else
                named.update(new)
                console.note(f"{item.place} sets its own {', '.join(sorted(new))}", console.DIM)
            number = item.number
            yield item
        if number != total:
            raise changed

    with claim(out) as file, load_runtime(settings) as runtime:
        runtime.prepare("Hi", options)  # a bad flag is refused now, not in every line
        results = Results(file, out, identity(runtime, open_checkpoint(settings.model), options))
        results.resume(items())
        if 0 < results.answered < total:
            console.note(f"resuming after {results.answered} of {total} records", console.DIM)
        with (
            progress("records", total, done=results.answered, logged=True) as step,
            closing(answer(runtime, filter(results.needs, items()), options)) as outcomes,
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
