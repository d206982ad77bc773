"""Gemma 4, whose tags and quotes are all special tokens."""

from forerun.chat.format import Format, Frame, Reasoning
from forerun.chat.notations.delimited import DELIMITED

FORMATS = [
    Format(
        signs=("<|tool_call>", "<tool_call|>"),
        triggers=("<|tool_call>",),
        frames=(Frame("<|tool_call>", "call:NAMEARGUMENTS", "<tool_call|>"),),
        notation=DELIMITED,
        between="",
        ends=("<|tool_response>",),
        reasoning=Reasoning("<|channel>thought", "<channel|>"),
    )
]
