"""Checks the reply formats against real chat templates, such as llama.cpp's models/templates.

    python -m benchmarks.chat_templates FILE.jinja...

Each template renders a turn with reasoning and a tool call, which is what its model learnt to
write. The parser must read that call back, and the grammar must allow each of its tokens. The
status is 1 if that fails for any template.
"""

import re
import sys
from itertools import takewhile
from pathlib import Path

from forerun.chat.parser import Kind
from forerun.errors import ForerunError
from forerun.parts import ToolCall
from forerun.requests.options import Options
from forerun.requests.prepare import Preparer
from forerun.requests.request import Request
from forerun.tokenizer.codec import Codec
from tests.chat.samples import ARGUMENTS, TOOLS, call
from tests.tiny import byte_tokenizer

SPECIAL = re.compile(r"<\|[^<>\s]*>|<[^<>\s]*\|>|\[/?[A-Z_]{3,}\]")
CHAT = [
    {"role": "user", "content": "Book the trip."},
    {"role": "assistant", "reasoning": "I will book it.", "tool_calls": [call("book", ARGUMENTS)]},
    {"role": "tool", "tool_call_id": "call_0", "content": "Booked."},
]


def check(source: str) -> tuple[str, str]:
    """A verdict, and a note."""
    specials = ["</s>", *dict.fromkeys(SPECIAL.findall(source.replace("\\", "")))]
    named = {"bos_token": "", "eos_token": "</s>"}
    codec = Codec(byte_tokenizer(specials), "the model", source, named)
    preparer = Preparer(codec, codec.tokenizer.get_vocab_size(), 10**5, {}, frozenset())
    first, second = (
        preparer.prepare(chat, Options(tools=TOOLS), lambda: False) for chat in (CHAT[:1], CHAT)
    )
    kind = "a plain prompt" if "plain prompt" in str(first.warnings) else "its own format"
    shared = sum(takewhile(bool, map(int.__eq__, first.prompt_ids, second.prompt_ids)))
    assert first.reading
    if shared < len(first.prompt_ids) and first.reading.start.kind is Kind.REASONING:
        return "unknown", f"{kind}, but a past turn does not open its reasoning as a new one does"
    turn = second.prompt_ids[shared:]
    if fault := read_back(first, turn, codec):
        return "FAILED", f"{kind}: {fault} in {codec.decode(turn, with_special=True)!r:.300}"
    return "ok", kind


def read_back(request: Request, turn: tuple[int, ...], codec: Codec) -> str | None:
    """What goes wrong, if anything."""
    assert request.grammar
    stream, state = request.open_stream(codec), request.grammar.start()
    for token in turn:
        if (allowed := state.allowed(())) is not True and (allowed is None or not allowed[token]):
            return "the grammar refuses a token"
        state.push(token)
        for part in stream.push(token)[1]:
            if isinstance(part, ToolCall):
                same = call(part.name, part.arguments, read=True) == ("book", ARGUMENTS)
                return None if same else f"{part} is found"
    return "no call is found"


def main() -> None:
    verdicts = []
    for path in map(Path, sys.argv[1:]):
        try:
            verdict, note = check(path.read_text(encoding="utf-8"))
        except ForerunError as error:
            verdict, note = "FAILED", str(error)
        verdicts.append(verdict)
        print(f"{verdict:8}{path.stem:52}{note}")
    sys.exit(not verdicts or "FAILED" in verdicts)


if __name__ == "__main__":
    main()
