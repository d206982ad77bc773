"""Granite 3: a JSON list after <|tool_call|>."""

from forerun.chat.format import JSON_CALL, Format, Frame

FORMATS = [
    Format(
        signs=("<|tool_call|>", "<|start_of_role|>"),
        triggers=("<|tool_call|>",),
        frames=(Frame("<|tool_call|>~[~", JSON_CALL, "~]", "~, "),),
    )
]
