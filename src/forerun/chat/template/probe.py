"""Finds what a chat template passes on to the model, by rendering markers."""

from contextlib import suppress
from typing import Any, NamedTuple

from forerun.chat.messages import Message
from forerun.chat.template.history import REASONING_KEYS
from forerun.chat.template.recast import TemplateRefusal
from forerun.chat.template.renderer import ChatTemplate


class Shows(NamedTuple):
    tools: bool
    calls: bool
    reasoning: bool
    links: bool  # what a `$ref` in a tool's schema leads to


def probe(template: ChatTemplate) -> Shows:
    tool, call, thought, linked = markers = "Qx7301", "Qx7302", "Qx7303", "Qx7304"

    def rendered(messages: list[Message], parameters: dict[str, Any]) -> str:
        function = {"name": tool, "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        with suppress(TemplateRefusal):
            return template.render(messages, {"tools": tools})
        return ""

    made = {"id": "0" * 9, "type": "function", "function": {"name": call, "arguments": {"a": "b"}}}
    question = {"role": "user", "content": "A question."}
    turn: Message = {"role": "assistant", "tool_calls": [made]}
    reasoned = turn | dict.fromkeys(REASONING_KEYS, thought)
    result = {"role": "tool", "content": "A result.", "tool_call_id": made["id"]}
    chats = [question], [question, turn, result], [question, reasoned, result]
    text = "".join(rendered(chat, _object("a", {"type": "string"})) for chat in chats)
    definitions = {"$defs": {"a": _object(linked, {"type": "string"})}}
    text += rendered([question], _object("a", {"$ref": "#/$defs/a"}) | definitions)
    return Shows(*(marker in text for marker in markers))


def _object(key: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: schema}, "required": [key]}
