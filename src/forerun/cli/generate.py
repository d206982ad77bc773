"""`forerun generate`: one prompt in, one reply out."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli import output
from forerun.cli.options import with_flags
from forerun.cli.replies import SHOW_DRAFTS_HELP, ReplyPrinter
from forerun.engine.loading import load_runtime
from forerun.engine.request import Options
from forerun.engine.results import Reply
from forerun.engine.settings import Settings
from forerun.errors import ForerunError
from forerun.text.files import MAX_FILE_BYTES, decode_text, read_text


@with_flags
def command(
    *,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Read from stdin if not given.")
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read the prompt from a file.")
    ] = None,
    prediction_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text that much of the reply will repeat, as a draft."),
    ] = None,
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
    text = _read_prompt(prompt, prompt_file)
    if prediction_file is not None:
        options = replace(options, prediction=read_text(prediction_file))
    with load_runtime(settings) as runtime:
        request = runtime.prepare(text, options)
        if as_json:
            reply = runtime.finish(request).reply
            assert reply is not None
            _print_json(reply)
        else:
            ReplyPrinter(show_drafts=show_drafts).stream(runtime, request)


def _read_prompt(argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise ForerunError("the prompt is given both as an argument and by --prompt-file; drop one")
    source = argument if file is None else str(file)
    # Editors and `echo` end the last line; that newline is no part of what was meant.
    if source == "-" or (source is None and not output.is_terminal(sys.stdin)):
        text = _read_stdin().removesuffix("\n")
    elif file is not None:
        text = read_text(file).removesuffix("\n")
    else:
        text = argument or ""
    if not text:
        raise ForerunError(
            "the prompt is empty; give it as an argument, by --prompt-file or on stdin"
        )
    return text


def _read_stdin() -> str:
    data = b"" if sys.stdin is None else sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    return decode_text(data, "stdin")


def _print_json(reply: Reply) -> None:
    output.print_json(
        {
            "text": reply.text,
            "token_ids": reply.token_ids,
            "prompt_token_ids": reply.prompt_token_ids,
            "finish_reason": reply.finish_reason,
            "stats": asdict(reply.stats),
        }
    )
