"""Turns thinking on where a template would pass over its own switch.

Granite 3.3 thinks because its system prompt tells it to. Its template leaves that instruction out
of any chat that has a system message or documents.
"""

from typing import TYPE_CHECKING

from forerun.errors import RequestError
from forerun.tokenizer.spelling import shared_length

if TYPE_CHECKING:
    from forerun.chat.template.renderer import ChatTemplate

SWITCH = "thinking"


def with_instruction(text: str, template: "ChatTemplate") -> str:
    """With what the switch adds to a plain chat, at the end of the system prompt."""
    question = [{"role": "user", "content": "a"}]
    on, off = (template.render(question, {SWITCH: flag}) for flag in (True, False))
    start = shared_length(on, off)
    instruction, rest = on[start : start + len(on) - len(off)], off[start:]
    if instruction and instruction in text:
        return text
    before, end, after = text.partition(rest.partition("\n")[0] or "\n")
    if not (instruction and end and on.endswith(instruction + rest)):
        raise RequestError(
            "The chat template cannot turn thinking on for this chat. Leave out its system "
            "message, or the request to think.",
            "reasoning_effort",
        )
    return before + instruction + end + after
