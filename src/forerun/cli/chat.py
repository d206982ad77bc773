"""`forerun chat`: a conversation in the terminal."""

import sys
from codecs import BOM_UTF16_LE
from collections.abc import Iterator
from io import TextIOWrapper
from typing import Annotated

import typer

from forerun.cli import output
from forerun.cli.options import Without, with_flags
from forerun.cli.replies import SHOW_DRAFTS_HELP, ReplyPrinter
from forerun.engine.request import Options, Request
from forerun.engine.runtime import Runtime
from forerun.engine.settings import Settings
from forerun.errors import ContextError, ForerunError, RequestError
from forerun.loading.runtime import load_runtime
from forerun.text.files import MAX_FILE_BYTES, decode_text


class Conversation:
    """The turns so far, as many as the context holds."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self._runtime = runtime
        self._options = options
        self._turns: list[tuple[str, str]] = []

    def ask(self, message: str) -> Request:
        """The request for the next reply. If `message` is refused, no turn is dropped."""
        context = self._runtime.context
        room = min(self._options.max_tokens or context, context // 4)
        request = self._fitting(self._turns, message, context - room)
        dropped = 0
        # A cut loses the cached prefix, so cut deep enough that the next turns need none.
        while request is None and dropped < len(self._turns):
            dropped += 1
            request = self._fitting(self._turns[dropped:], message, context // 2)
        request = request or self._prepare([], message)
        if dropped:
            del self._turns[:dropped]
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            notice = f"dropped the oldest {turns} to fit the context of {context} tokens"
            output.note(notice, output.YELLOW)
        return request

    def record(self, message: str, reply: str) -> None:
        self._turns.append((message, reply))

    def _fitting(self, turns: list[tuple[str, str]], message: str, limit: int) -> Request | None:
        try:
            request = self._prepare(turns, message)
        except ContextError:
            return None
        return request if len(request.prompt_ids) <= limit else None

    def _prepare(self, turns: list[tuple[str, str]], message: str) -> Request:
        messages = [
            {"role": role, "content": content}
            for turn in [*turns, (message,)]
            for role, content in zip(("user", "assistant"), turn, strict=False)
        ]
        return self._runtime.prepare(messages, self._options)


@with_flags
def command(
    *,
    show_drafts: Annotated[bool, typer.Option("--show-drafts", help=SHOW_DRAFTS_HELP)] = False,
    settings: Settings,
    options: Annotated[Options, Without("raw")],
) -> None:
    """Talk with a model. Ctrl-C ends a reply, and Ctrl-D the chat."""
    with load_runtime(settings) as runtime:
        if not runtime.codec.has_template:
            raise ForerunError(
                f"{runtime.target.info.name} has no chat template; "
                "pick an instruction-tuned model, or use `forerun generate`"
            )
        conversation = Conversation(runtime, options)
        conversation.ask("Hi")  # a bad flag is refused now, not at every turn
        printer = ReplyPrinter(show_drafts=show_drafts, dim_reasoning=True)
        interactive = output.is_terminal(sys.stdin)
        for message in _typed_messages() if interactive else _piped_messages():
            printer.text = ""
            try:
                printer.stream(runtime, conversation.ask(message))
            except KeyboardInterrupt:
                if not interactive:
                    raise
                output.note("interrupted", output.DIM)
            except RequestError as error:
                if not interactive:
                    raise
                output.error(str(error))
            if printer.text:
                conversation.record(message, printer.text)


def _typed_messages() -> Iterator[str]:
    _enable_line_editing()
    output.note("Ctrl-C ends a reply, Ctrl-D the chat.", output.DIM)
    on_screen = output.is_terminal(sys.stdout)
    while True:
        try:
            output.note("")
            if not on_screen:  # stdout is a file, and holds only the replies
                print("> ", end="", file=sys.stderr, flush=True)
            message = input("> " if on_screen else "")
        except KeyboardInterrupt:
            output.note("\nCtrl-D ends the chat.", output.DIM)
        except EOFError:
            output.note("")
            return
        else:
            if message.strip():
                yield message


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
