"""Mistral's three generations, each of which starts a call with [TOOL_CALLS]."""

from dataclasses import replace

from forerun.chat.format import JSON_CALL, NAME_AND, Format, Frame

_MINISTRAL = Format(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    triggers=("[TOOL_CALLS]",),
    frames=(Frame("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS"),),
    between="",
)
_SMALL_3_2 = replace(
    _MINISTRAL,
    signs=("[TOOL_CALLS]", "[CALL_ID]"),
    frames=(Frame("[TOOL_CALLS]", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"), *_MINISTRAL.frames),
    short_ids=True,
)
_NEMO = replace(
    _SMALL_3_2,
    signs=("[TOOL_CALLS]",),
    frames=tuple(
        Frame("[TOOL_CALLS]~[", call, "]", ", ")
        for call in (JSON_CALL, NAME_AND % "arguments" + ', "id": "ID"}')
    ),
)
FORMATS = [_MINISTRAL, _SMALL_3_2, _NEMO]
