"""Chat messages, checked and brought into the form that templates expect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from forerun.errors import RequestError, check_unicode

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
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


def count_characters(messages: Sequence[object]) -> int:
    """The length of the contents, for refusing a huge chat before any other work on it."""
    contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    contents += [part.get("text", part.get("refusal")) for part in parts if isinstance(part, dict)]
    return sum(len(content) for content in contents if isinstance(content, str))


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
