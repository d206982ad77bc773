"""Checks the reply formats against real chat templates, such as llama.cpp's models/templates.

    python -m benchmarks.chat_templates FILE.jinja...

Each template renders a turn with reasoning and a tool call, which is what its model learnt to
write. The parser must read that call back, and the grammar must allow each of its tokens. The
status is 1 if that fails for any template whose format is known.
"""

import re
import sys
from pathlib import Path

from forerun.chat.formats import recognise
from forerun.chat.parts import ToolCall
from forerun.engine.prepare import Preparer
from forerun.engine.request import Options
from forerun.engine.writer import open_stream
from forerun.errors import ForerunError
from forerun.text.codec import Codec
from tests.chat.samples import ARGUMENTS, TOOLS, call
from tests.tiny import byte_tokenizer

SPECIAL = re.compile(r"<\|[^<>\s]*>|<[^<>\s]*\|>|\[/?[A-Z_]{3,}\]")
QUESTION = {"role": "user", "content": "Book the trip."}
TURN = {
    "role": "assistant",
    "reasoning_content": "I will book it.",
    "tool_calls": [call("book", ARGUMENTS)],
}
RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "Booked."}


def check(source: str) -> tuple[bool, str]:
    specials = ["</s>", *dict.fromkeys(SPECIAL.findall(source.replace("\\", "")))]
    codec = Codec(
        byte_tokenizer(specials), "the model", source, {"bos_token": "", "eos_token": "</s>"}
    )
    preparer, options = Preparer(codec, codec.size, 10**5, {}, frozenset()), Options(tools=TOOLS)
    first = preparer.prepare([QUESTION], options, lambda: False)
    second = preparer.prepare([QUESTION, TURN, RESULT], options, lambda: False)
    kind = "a generic prompt" if "plain prompt" in str(first.warnings) else "its own format"
    opening = recognise(codec)[0].triggers[0] if kind == "its own format" else "<tool_call>"
    shared = next(
        (
            i
            for i, (a, b) in enumerate(zip(first.prompt_ids, second.prompt_ids, strict=False))
            if a != b
        ),
        len(first.prompt_ids),
    )
    if shared < len(
        first.prompt_ids
    ):  # the past turn lacks the opening or closing of the reasoning
        kind += ", and a past turn starts otherwise"
        if first.reading and first.reading.start.kind.name == "REASONING":
            return True, f"{kind} (not checked)"
    assert first.grammar
    stream, state = open_stream(first, codec), first.grammar.start()
    for token in second.prompt_ids[shared:]:
        if (allowed := state.allowed(())) is not True and (allowed is None or not allowed[token]):
            return (
                False,
                f"{kind}: the grammar refuses {codec.decode(second.prompt_ids[shared:])!r:.300}",
            )
        state.push(token)
        for part in stream.push(token)[1]:
            if isinstance(part, ToolCall):
                same = call(part.name, part.arguments, read=True) == call(
                    "book", ARGUMENTS, read=True
                )
                return same, f"{kind}, {opening}" + ("" if same else f": read as {part}")
    return False, f"{kind}: no call is found in {codec.decode(second.prompt_ids[shared:])!r:.300}"


def main() -> None:
    results = []
    for path in map(Path, sys.argv[1:]):
        try:
            passed, note = check(path.read_text(encoding="utf-8"))
        except ForerunError as error:
            passed, note = False, str(error)
        results.append(passed)
        print(f"{'ok' if passed else 'FAILED':7}{path.stem:52}{note}")
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
