"""Chat messages, checked and brought into the form that templates expect."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from forerun.errors import RequestError, check_unicode

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
SPEAKERS = ("system", "user", "assistant")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ
Message = dict[str, Any]


class Chat(NamedTuple):
    """The conversation that a prompt was rendered from."""

    messages: Sequence[Message]  # each with a role, and its content as one string
    continue_final: bool


def clean_messages(messages: object, extra_roles: Collection[str] = ()) -> list[Message]:
    """Copy `messages` with each content as one string, and OpenAI's variants in one form.

    `developer` becomes `system`, a refusal becomes content, and the older function calls become
    tool calls, unless `function` is among the template's `extra_roles`.
    """
    if not _is_list(messages) or not messages:
        raise _refusal("messages must be a list of one or more objects with a role and a content.")
    cleaned = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise _refusal(f"{where} must be an object with a role and a content.")
        role = message.get("role")
        if not isinstance(role, str) or (role not in ROLES and role not in extra_roles):
            raise _refusal(f"{where} has the role {role!r:.40}. Use one of {', '.join(ROLES)}.")
        # Clients send null for what they leave out; templates test whether a key is there.
        fields = {key: value for key, value in message.items() if value is not None}
        content = fields.get("content", "" if role in ("assistant", "function") else None)
        fields["role"] = "system" if role == "developer" else role
        fields["content"] = _content_text(content, f"{where}.content")
        if refusal := fields.pop("refusal", None):
            texts = fields["content"], _content_text(refusal, f"{where}.refusal")
            fields["content"] = "\n".join(filter(None, texts))
        if "function" not in extra_roles:
            if role == "function":
                fields["role"] = "tool"
            if call := fields.get("function_call"):
                fields.setdefault("tool_calls", [{"type": "function", "function": call}])
        calls = fields.get("tool_calls", ())
        if not _is_list(calls) or not all(isinstance(call, Mapping) for call in calls):
            raise _refusal(f"{where}.tool_calls must be a list of objects.")
        cleaned.append(fields)
    return cleaned


def as_json(value: object, field: str) -> Any:
    """A copy made of JSON types. The sandbox would let a template call other objects' methods."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} may hold only JSON values ({error!s:.100}).", field) from error


def with_parts(messages: Iterable[Message], roles: Collection[str]) -> list[Message]:
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]} if m["role"] in roles else m
        for m in messages
    ]


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """What holds the call's name and arguments."""
    held = (call.get(key) for key in ("function", "custom"))
    return next((each for each in held if isinstance(each, dict)), call)


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    if function is call:
        return call | changes
    return {key: value | changes if value is function else value for key, value in call.items()}


def _content_text(content: object, where: str) -> str:
    if _is_list(content):
        content = "\n".join(_part_text(part, f"{where}[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise _refusal(f"{where} must be a string or a list of text parts.")
    check_unicode(content, "messages")
    return content


def _part_text(part: object, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal", None):
        raise _refusal(f"{where} has the type {kind!r:.40}. Send only text parts.")
    text = part.get(kind or "text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        kind = kind or "text"
        raise _refusal(f'{where} must look like {{"type": "{kind}", "{kind}": "..."}}.')
    return text


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _refusal(message: str) -> RequestError:
    return RequestError(message, "messages")
