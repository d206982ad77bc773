"""JSON in <tool_call>: Qwen2.5, Qwen3, SmolLM3, Granite 4 and Hermes."""

from forerun.chat.format import JSON_CALL, Format, Frame

TOOL_CALL = Format(
    signs=("<tool_call>",),
    unlike=("<arg_key>", "<invoke", "<tool_calls>"),  # as GLM, MiniMax and Apriel write calls
    triggers=("<tool_call>",),
    frames=(
        Frame("<tool_call>\n", JSON_CALL, "\n</tool_call>"),
        Frame("<tool_call>~[~", JSON_CALL, "~]~</tool_call>", "~, "),  # as SmolLM2 learnt it
    ),
    result_tags=("<tool_response>", "</tool_response>"),
)
FORMATS = [TOOL_CALL]
