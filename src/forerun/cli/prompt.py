"""The prompt of `forerun generate`, from its argument, a file and stdin."""

import fcntl
import logging
import os
import sys
import termios
from collections.abc import Sequence
from pathlib import Path

import typer

from forerun.cli import console
from forerun.errors import ForerunError
from forerun.textfile import MAX_FILE_BYTES, decode_text, read_text

_STDIN = "-"

_log = logging.getLogger("forerun")


def read_prompt(arguments: Sequence[str], file: Path | None) -> str:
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


def warn_of_unread_stdin(*files_read: Path | None) -> bool:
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
        _log.warning(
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
