"""Chat messages, checked and brought into the form that templates expect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeGuard

from forerun.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")


def clean_messages(messages: object, extra_roles: Collection[str] = ()) -> list[dict[str, Any]]:
    """Copy `messages` with each content as one string, and `developer` as `system`."""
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
        content = fields.get("content", "" if role == "assistant" else None)
        fields["role"] = "system" if role == "developer" else role
        fields["content"] = _content_text(content, f"{where}.content")
        cleaned.append(fields)
    return cleaned


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):04X}: half of a "
            "character, or a byte that is not UTF-8. Send valid Unicode.",
            field,
        ) from error


def _content_text(content: object, where: str) -> str:
    if _is_list(content):
        content = "\n".join(_part_text(part, f"{where}[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise _refusal(f"{where} must be a string or a list of text parts.")
    check_unicode(content, "messages")
    return content


def _part_text(part: object, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", None):
        raise _refusal(f"{where} has the type {kind!r:.40}. Send only text parts.")
    text = part.get("text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise _refusal(f'{where} must look like {{"type": "text", "text": "..."}}.')
    return text


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _refusal(message: str) -> RequestError:
    return RequestError(message, "messages")
