"""`forerun generate`: one prompt in, one reply out."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli import console
from forerun.cli.display import SHOW_DRAFTS_HELP, ReplyPrinter
from forerun.cli.flags import JsonSchema, with_flags, with_json_schema
from forerun.cli.prompt import read_prompt, warn_of_unread_stdin
from forerun.engine.results import Reply, unfinished_json
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.textfile import read_text


@with_flags
def command(
    *,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-]", help="Read from stdin if not given. - adds stdin to it."
        ),
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The prompt, or the text that follows it.")
    ] = None,
    prediction_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text that much of the reply will repeat, as a draft."),
    ] = None,
    json_schema: JsonSchema = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the reply and its statistics as one object.")
    ] = False,
    show_drafts: Annotated[bool, typer.Option("--show-drafts", help=SHOW_DRAFTS_HELP)] = False,
    settings: Settings,
    options: Options,
) -> None:
    """Answer one prompt. The text goes to stdout, statistics to stderr."""
    if as_json and show_drafts:
        raise ForerunError("--show-drafts marks streamed text and --json streams none; drop one")
    text = read_prompt(prompt or (), prompt_file)
    options = with_json_schema(options, json_schema)
    if prediction_file is not None:
        options = replace(options, prediction=read_text(prediction_file))
    with load_runtime(settings) as runtime:
        warned = warn_of_unread_stdin(prompt_file, prediction_file, json_schema)
        request = runtime.prepare(text, options)
        if as_json:
            reply = runtime.finish(request).reply
            assert reply is not None
            _print_json(reply)
        else:
            reply = ReplyPrinter(show_drafts=show_drafts).stream(runtime, request)
    if not warned:  # a slow writer may have begun meanwhile
        warn_of_unread_stdin(prompt_file, prediction_file, json_schema)
    if json_schema and (error := unfinished_json(reply)):
        raise error


def _print_json(reply: Reply) -> None:
    console.print_json(
        {
            "text": reply.text,
            "content": reply.content,
            "reasoning": reply.reasoning,
            "token_ids": reply.token_ids,
            "prompt_token_ids": reply.prompt_token_ids,
            "finish_reason": reply.finish_reason,
            "stats": asdict(reply.stats),
        }
    )
