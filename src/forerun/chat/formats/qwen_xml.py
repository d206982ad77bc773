"""Nested tags in <tool_call>: Qwen3.5, Qwen3-Coder and Nemotron 3."""

from forerun.chat.format import Format, Frame
from forerun.chat.notations.tags import TAGS

FORMATS = [
    Format(
        signs=("<tool_call>", "<function=", "<parameter="),
        triggers=("<tool_call>",),
        frames=(
            Frame("<tool_call>\n", "<function=NAME>\nARGUMENTS\n</function>", "\n</tool_call>"),
        ),
        notation=TAGS,
    )
]
