"""`forerun generate`: one prompt in, from its argument, a file and stdin, and one reply out."""

import fcntl
import os
import sys
import termios
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli import console
from forerun.cli.display import ReplyPrinter, ShowDrafts
from forerun.cli.flags import AsJson, JsonSchema, with_flags, with_json_schema
from forerun.engine.results import unfinished_json
from forerun.errors import ForerunError, log
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.textfile import MAX_FILE_BYTES, decode_text, read_text

_STDIN = "-"
_KEYS = "text", "content", "reasoning", "token_ids", "prompt_token_ids", "finish_reason", "stats"


@with_flags
def command(
    *,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-]", help="The prompt, or else stdin is read. - adds stdin to it."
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
    as_json: AsJson = False,
    show_drafts: ShowDrafts = False,
    settings: Settings,
    options: Options,
) -> None:
    """Answer one prompt. The text goes to stdout, statistics to stderr."""
    if as_json and show_drafts:
        raise ForerunError("--show-drafts marks streamed text and --json streams none; drop one")
    text = _read_prompt(prompt or (), prompt_file)
    options = with_json_schema(options, json_schema)
    if prediction_file is not None:
        options = replace(options, prediction=read_text(prediction_file))
    with load_runtime(settings) as runtime:
        warned = _warn_of_unread_stdin(prompt_file, prediction_file, json_schema)
        request = runtime.prepare(text, options)
        if as_json:
            reply = runtime.finish(request).reply
            console.print_json({key: getattr(reply, key) for key in _KEYS})
        else:
            reply = ReplyPrinter(show_drafts=show_drafts).stream(runtime, request)
    if not warned:  # a slow writer may have begun meanwhile
        _warn_of_unread_stdin(prompt_file, prediction_file, json_schema)
    if json_schema and (error := unfinished_json(reply)):
        raise error


def _read_prompt(arguments: Sequence[str], file: Path | None) -> str:
    """The arguments and then the file, with a blank line between them."""
    if sum(argument != _STDIN for argument in arguments) > 1:
        raise typer.BadParameter("the prompt is several arguments; put quotes around it")
    sources: list[str | Path] = [*arguments]
    if file is not None:
        sources.append(_STDIN if str(file) == _STDIN else file)
    if not sources and not console.is_terminal(sys.stdin):
        sources.append(_STDIN)
    parts = {source: _read(source) for source in dict.fromkeys(sources)}
    if not any(parts.values()):
        raise ForerunError(
            "the prompt is empty; give it as an argument, by --prompt-file or on stdin"
        )
    for source, text in parts.items():
        if source and not text:  # most likely, whatever was to write it has failed
            name = "stdin" if source == _STDIN else source
            raise ForerunError(f"{name} is empty; give it some text, or leave it out")
    return "\n\n".join(filter(None, parts.values()))


def _warn_of_unread_stdin(*files_read: Path | None) -> bool:
    """Returns whether it warned. It reads nothing, since the input may be a calling script's."""
    if sys.stdin is None or console.is_terminal(sys.stdin):
        return False
    try:
        descriptor = sys.stdin.fileno()
        waiting = any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
        stdin = os.fstat(descriptor)
        # /dev/stdin opens a redirected file anew, which leaves stdin at its start.
        read = any(os.path.samestat(stdin, file.expanduser().stat()) for file in files_read if file)
    except (OSError, ValueError):  # closed, or a device such as /dev/null
        return False
    if waiting and not read:
        log.warning(
            'the text on stdin was not read; to send it too, write `forerun generate "PROMPT" -`, '
            "or silence this with `</dev/null`"
        )
    return waiting and not read


def _read(source: str | Path) -> str:
    # Editors and `echo` end the last line; that newline is no part of what was meant.
    if isinstance(source, Path):
        return read_text(source).removesuffix("\n")
    if source == _STDIN:
        data = b"" if sys.stdin is None else sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        return decode_text(data, "stdin").removesuffix("\n")
    return source
