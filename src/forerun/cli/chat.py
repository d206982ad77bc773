"""`forerun chat`: a conversation in the terminal."""

import sys
from codecs import BOM_UTF16_LE
from collections.abc import Iterator
from io import TextIOWrapper
from typing import Annotated

import typer

from forerun.cli import console
from forerun.cli.conversation import Conversation, obey
from forerun.cli.display import SHOW_DRAFTS_HELP, ReplyPrinter
from forerun.cli.flags import Without, with_flags
from forerun.errors import ForerunError, RequestError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.textfile import MAX_FILE_BYTES, decode_text


@with_flags
def command(
    *,
    show_drafts: Annotated[bool, typer.Option("--show-drafts", help=SHOW_DRAFTS_HELP)] = False,
    settings: Settings,
    options: Annotated[Options, Without("raw")],
) -> None:
    """Talk with a model. Ctrl-C ends a reply, and Ctrl-D the chat. Type /help for its commands."""
    with load_runtime(settings) as runtime:
        if not runtime.codec.has_template:
            raise ForerunError(
                f"{runtime.target.info.name} has no chat template; "
                "pick an instruction-tuned model, or use `forerun generate`"
            )
        conversation = Conversation(runtime, options)
        conversation.ask("Hi")  # a bad flag is refused now, not at every turn
        printer = ReplyPrinter(show_drafts=show_drafts)
        if console.is_terminal(sys.stdin):
            _converse(runtime, conversation, printer)
        else:
            for message in _piped_messages():
                _answer(message, runtime, conversation, printer)


def _answer(
    message: str, runtime: Runtime, conversation: Conversation, printer: ReplyPrinter
) -> None:
    printer.text = ""
    try:
        printer.stream(runtime, conversation.ask(message))
    finally:
        conversation.record(message, printer.text)


def _converse(runtime: Runtime, conversation: Conversation, printer: ReplyPrinter) -> None:
    """On a terminal, neither a mistake nor Ctrl-C ends the chat."""
    for line in _typed_lines():
        try:
            if message := obey(line, conversation):
                _answer(message, runtime, conversation, printer)
        except EOFError:
            return
        except KeyboardInterrupt:
            console.note("interrupted", console.DIM)
        except RequestError as error:
            console.error(str(error))


def _typed_lines() -> Iterator[str]:
    _enable_line_editing()
    console.note("Ctrl-C ends a reply, Ctrl-D the chat. /help lists the commands.", console.DIM)
    on_screen = console.is_terminal(sys.stdout)
    while True:
        try:
            console.note("")
            if not on_screen:  # stdout is a file, and holds only the replies
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if on_screen else "")
        except KeyboardInterrupt:
            console.note("\nCtrl-D ends the chat.", console.DIM)
        except EOFError:
            console.note("")
            return
        else:
            if line.strip():
                yield line


def _enable_line_editing() -> None:
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a stray byte fails one message only
    try:
        import readline
    except ImportError:  # some Python builds lack it, which leaves the terminal's own editing
        return
    if "libedit" not in (readline.__doc__ or ""):
        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message


def _piped_messages() -> Iterator[str]:
    """One message a line, answered as it arrives."""
    while sys.stdin is not None and (data := sys.stdin.buffer.readline(MAX_FILE_BYTES + 1)):
        if b"\0" in data or data.startswith(BOM_UTF16_LE):  # bytes of UTF-16 do not split at "\n"
            data += sys.stdin.buffer.read(MAX_FILE_BYTES)
        yield from filter(str.strip, decode_text(data, "stdin").split("\n"))
