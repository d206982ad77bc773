"""Past calls and reasoning, in the forms in which a chat template shows them to the model."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from forerun.chat.calls import write_calls
from forerun.chat.format import Format
from forerun.chat.messages import Message
from forerun.chat.spacing import as_written
from forerun.parts import Part, fields

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ
_GENERIC_PROMPT = """You can call these tools:
{tools}

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
The result comes back in <tool_response> tags. If no tool is needed, just answer."""


def normalised(messages: list[Message], format: Format) -> list[Message]:
    """Arguments become mappings, and reasoning goes under each of its keys."""
    messages = [_normalised(message, short_ids=format.short_ids) for message in messages]
    return messages if format.parallel else _one_call_a_turn(messages)


def without_reasoning(messages: list[Message]) -> list[Message]:
    return [{k: v for k, v in message.items() if k not in REASONING_KEYS} for message in messages]


def calls_in_content(messages: list[Message], format: Format) -> list[Message]:
    """For a template that drops them. Any that are malformed are left to `recast`."""

    def written(message: Message) -> Message:
        functions = [_function(call) for call in message.get("tool_calls", ())]
        calls = [(function.get("name"), function.get("arguments")) for function in functions]
        valid = [(n, a) for n, a in calls if isinstance(n, str) and isinstance(a, dict)]
        if not calls or len(valid) < len(calls):
            return message
        texts = filter(None, (message["content"], write_calls(format, valid)))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": format.between.join(texts)}

    return list(map(written, messages))


def reasoning_in_content(
    messages: list[Message], format: Format, *, has_tools: bool
) -> list[Message]:
    """For a template that has no field for it, so that the turn reads as the model wrote it.

    With tools, only the reasoning since the user last spoke is kept, as in other templates.
    """
    if (tags := format.reasoning) is None:
        return messages
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)

    def written(message: Message) -> Message:
        if not (thought := _reasoning(message)):
            return message
        content = message["content"].join(tags.answer) if tags.answer else message["content"]
        pieces = tags.opens, thought, tags.closes, "", content
        return message | {"content": tags.around.join(pieces)}

    first = last + 1 if has_tools else 0
    return messages[:first] + list(map(written, messages[first:]))


def usual_turn(parts: Sequence[Part], format: Format) -> str:
    """What those two make of a reply."""
    turn = normalised([{"role": "assistant", **fields(parts)}], replace(format, parallel=True))
    return str(
        reasoning_in_content(calls_in_content(turn, format), format, has_tools=True)[0]["content"]
    )


def with_own_layout(rewritten: list[Message], messages: list[Message]) -> list[Message]:
    """The turns that those two have written, in the white space that the model gave them."""
    ids = (str((message.get("tool_calls") or [{}])[-1].get("id")) for message in messages)
    return [
        message | {"content": as_written(call_id, message["content"])}
        for message, call_id in zip(rewritten, ids, strict=True)
    ]


def with_tagged_results(messages: list[Message], tags: tuple[str, str]) -> list[Message]:
    """For a template that would show them as the user's words, so that the model calls again."""
    return [
        message | {"content": f"\n{message['content']}\n".join(tags)}
        if message["role"] == "tool" and not message["content"].startswith(tags[0])
        else message
        for message in messages
    ]


def with_generic_prompt(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows nothing of tools: their list, and their results as the user's."""
    result: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        texts = (turn["content"] for turn in turns)
        result += [{"role": "user", "content": "\n".join(texts)}] if is_result else turns
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt = _GENERIC_PROMPT.format(tools=listed)
    if result[0]["role"] == "system":
        return [result[0] | {"content": f"{result[0]['content']}\n\n{prompt}"}, *result[1:]]
    return [{"role": "system", "content": prompt}, *result]


def _normalised(message: Message, *, short_ids: bool) -> Message:
    def with_id(holder: dict[str, Any], key: str) -> dict[str, Any]:
        given = str(holder.get(key))
        if not short_ids or key not in holder or (len(given) == 9 and given.isalnum()):
            return holder
        return holder | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    message = with_id(message, "tool_call_id")
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [with_id(_with_mapping(call), "id") for call in calls]}
    if thought := _reasoning(message):
        message = message | dict.fromkeys(REASONING_KEYS, thought)
    return message


def _with_mapping(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call)
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(arguments := json.loads(function.get("arguments") or "{}"), dict):
            changed = function | {"arguments": arguments}
            return changed if function is call else call | {"function": changed}
    return call


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return call["function"] if isinstance(call.get("function"), dict) else call


def _reasoning(message: Message) -> str:
    given = (message.get(key) for key in REASONING_KEYS if message["role"] == "assistant")
    return next((text for text in given if isinstance(text, str) and text), "")


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call gets a turn of its own, after the result of the one before."""
    result: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1 and not waiting:
            message, waiting = message | {"tool_calls": calls[:1]}, calls[1:]
        elif waiting and result[-1]["role"] == "tool":
            result.append(_turn(waiting.pop(0)))
        while waiting and message["role"] not in ("tool", "assistant"):
            result.append(_turn(waiting.pop(0)))
        result.append(message)
    return result + list(map(_turn, waiting))


def _turn(call: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}
