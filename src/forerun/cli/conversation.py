"""The turns of `forerun chat`, and the commands that change them."""

import re
from dataclasses import replace

from forerun.cli import console
from forerun.errors import ContextError, RequestError
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime

_HELP = """\
/clear        Forget the conversation. The system message stays
/retry        Answer the last message again
/system TEXT  Set the system message. Without TEXT, show it. With "", remove it
/exit         End the chat, as Ctrl-D does
/help         Show this
Ctrl-C ends a reply. To send a message that looks like a command, put a space before it."""
_COMMAND = re.compile(r"/([a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)  # so /etc/hosts is none


class Conversation:
    """The turns so far, as many as the context holds."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self._runtime = runtime
        self.options = options
        self._turns: list[tuple[str, str]] = []
        self._unanswered: str | None = None  # the last message, if it got no text in reply

    def ask(self, message: str) -> Request:
        """The request for the next reply. If `message` is refused, no turn is dropped."""
        context = self._runtime.context
        room = min(self.options.max_tokens or context, context // 4)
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
            console.note(notice, console.YELLOW)
        return request

    def record(self, message: str, reply: str) -> None:
        self._unanswered = None if reply else message
        if reply:
            self._turns.append((message, reply))

    def take_back(self) -> str:
        """Forget the last reply, and return the message that it answered."""
        if self._unanswered is not None:
            return self._unanswered
        if not self._turns:
            raise RequestError("there is nothing to retry yet; send a message first")
        return self._turns.pop()[0]

    def clear(self) -> None:
        self._turns, self._unanswered = [], None

    def set_system(self, text: str | None) -> None:
        options = replace(self.options, system=text)
        self._runtime.prepare("Hi", options)  # one that is refused changes nothing
        self.options = options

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
        return self._runtime.prepare(messages, self.options)


def obey(line: str, conversation: Conversation) -> str | None:
    """Do what a typed line says, and return any message to answer. `/exit` raises `EOFError`."""
    if not (command := _COMMAND.fullmatch(line.rstrip())):
        return line[1:] if line.startswith(" /") else line
    match command[1].lower(), command[2]:
        case "help" | "?", _:
            console.note(_HELP)
        case "exit" | "bye" | "quit", None:
            raise EOFError
        case "clear", None:
            conversation.clear()
            console.note("the conversation is forgotten", console.DIM)
        case "retry", None:
            return conversation.take_back()
        case "system", None:
            console.note(conversation.options.system or "there is no system message")
        case "system", text:
            conversation.set_system(None if text == '""' else text)
            console.note("the system message is changed from here on", console.DIM)
        case _:
            raise RequestError(f"{line!r:.40} is not a command, and was not sent; see /help")
    return None
