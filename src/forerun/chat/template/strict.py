"""An agent's chat, reshaped for a template that has refused it."""

import json

from forerun.chat.messages import Message

NOTICE = "The chat template refused the messages as they were, so some were joined."


def alternating(messages: list[Message]) -> list[Message]:
    """One system message at the start, and no user's turn straight after another or a result."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    result = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    for message in messages:
        if message["role"] == "user" and result and result[-1]["role"] in ("user", "tool"):
            result[-1] = _joined(result[-1], message)
        elif message["role"] != "system":
            result.append(_with_mappings(message))
    return result


def without_system(messages: list[Message]) -> list[Message]:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    return [_joined(messages[0], messages[1]) | {"role": "user"}, *messages[2:]]


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": f"{first['content']}\n\n{second['content']}"}


def _with_mappings(message: Message) -> Message:
    """Arguments that are still text are malformed, and many templates take only a mapping."""

    def mended(call: Message) -> Message:
        function = call.get("function")
        if not isinstance(function, dict) or isinstance(given := function.get("arguments"), dict):
            return call
        text = given if isinstance(given, str) else json.dumps(given)
        return call | {"function": function | {"arguments": {"arguments": text}}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(mended, calls))} if calls else message
