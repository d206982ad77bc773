"""LFM2: a Python list of calls."""

from dataclasses import replace

from forerun.chat.format import Format, Frame
from forerun.chat.notations.python import PYTHON

_LFM2 = Format(
    signs=("<|tool_call_start|>",),
    unlike=("<function=",),
    triggers=("<|tool_call_start|>",),
    frames=(Frame("<|tool_call_start|>[", "NAMEARGUMENTS", "]<|tool_call_end|>", ", "),),
    notation=PYTHON,
    between="",
)
# Most of its templates never write a call, and are known by how they list the tools.
FORMATS = [_LFM2, replace(_LFM2, signs=("List of tools: ",))]
