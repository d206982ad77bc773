"""Finds what a chat template would drop, and puts it where the template does read it.

Templates skip what they do not expect: a late system message, a tool's answer, text that is not a
list of parts. To see what gets through, the chat is rendered with a marker in place of each text.
A template that trims a text, or strips the reasoning from it, keeps the marker and is left alone.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from forerun.chat.messages import Message
from forerun.errors import RequestError

_MARKER = re.compile(r"7301(\d{8})([012])1037")  # digits survive `upper`, `tojson` and the like
_CONTENT, _CALL, _NAME = range(3)
_Lost = set[tuple[int, int]]  # the index of a message, and which of the three above


class TemplateRefusal(RequestError):
    """The template raised an error, as it might not for the same chat in another form."""


class Recast(NamedTuple):
    messages: list[Message]  # each content is still a string
    part_roles: Collection[str]  # the roles whose content the template wants as a list of parts
    warnings: list[str]


def with_parts(messages: list[Message], roles: Collection[str]) -> list[Message]:
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]} if m["role"] in roles else m
        for m in messages
    ]


def recast(messages: list[Message], render: Callable[[list[Message]], str]) -> Recast:
    """The messages as they are if the template reads them all, or if it raises for any form."""
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    placed = ([m["content"], m.get("name"), m.get("tool_calls")] for m in marked)
    # Other fields are the user's own, and may happen to spell a marker.
    wanted = {m for i, own in enumerate(placed) for m in _markers(json.dumps(own)) if m[0] == i}
    probe = _Probe(render, wanted)
    lost = probe.choose_parts(marked)
    if lost is None:
        return Recast(messages, (), [])
    lost -= probe.forgive_reasoning(marked, lost)

    warnings = []
    for step, remedy in _STEPS:
        if not (texts := _texts(lost)):
            break
        places = {i for i, message in enumerate(marked) if _markers(json.dumps(message)) & texts}
        changed = step(marked, places)
        fewer = None if changed == marked else probe.lost(changed, probe.part_roles)
        if fewer is not None and _texts(fewer) < texts:
            warnings.append(f"The chat template would drop {_first(texts - fewer)}, so {remedy}.")
            messages, marked, lost = step(messages, places), changed, fewer
    if _texts(lost):
        raise RequestError(
            f"The chat template would drop {_first(_texts(lost))}, and has no other place for it. "
            "Put it into the last message, or leave it out.",
            "messages",
        )
    if lost:
        warnings.append("The chat template does not read a message's name. Put it in the content.")
    return Recast(messages, probe.part_roles, warnings)


class _Probe:
    """Renders marked messages, to see which of the `wanted` markers get through."""

    def __init__(self, render: Callable[[list[Message]], str], wanted: _Lost) -> None:
        self.part_roles: Collection[str] = ()
        self._render = render
        self._wanted = wanted

    def lost(self, marked: list[Message], part_roles: Collection[str]) -> _Lost | None:
        """None if the template cannot take the messages in this form."""
        with suppress(TemplateRefusal):
            text = self._render(with_parts(marked, part_roles))
            if not (part_roles and "'type': 'text'" in text):  # a list, printed as if it were text
                return self._wanted - _markers(text)
        return None

    def choose_parts(self, marked: list[Message]) -> _Lost | None:
        """Sets `part_roles` so that the least is lost, and returns what still is."""
        lost = self.lost(marked, ())
        unread = {marked[index]["role"] for index, kind in lost or () if kind == _CONTENT}
        for roles in (unread, {message["role"] for message in marked}):
            if roles and (lost is None or _texts(lost)):
                fewer = self.lost(marked, roles)
                if fewer is not None and (lost is None or _texts(fewer) < _texts(lost)):
                    self.part_roles, lost = roles, fewer
        return lost

    def forgive_reasoning(self, marked: list[Message], lost: _Lost) -> _Lost:
        """Some templates take the text beside a tool call for reasoning, shown only if recent."""
        beside = {(i, kind) for i, kind in lost if kind == _CONTENT and marked[i].get("tool_calls")}
        if beside:
            first = min(beside)
            lost_when_last = self.lost(marked[: first[0] + 1], self.part_roles)
            if lost_when_last is not None and first not in lost_when_last:
                self._wanted -= beside
                return beside
        return set()


def _marked(message: Message, index: int) -> Message:
    def marker(kind: int) -> str:
        return f"7301{index:08}{kind}1037"

    marked = dict(message)
    if message["content"].strip():
        marked["content"] = marker(_CONTENT)
    if "name" in message and message["role"] != "tool":  # a tool's name only repeats the call's
        marked["name"] = marker(_NAME)
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_renamed(call, marker(_CALL)) for call in calls]
    return marked


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    for key in ("function", "custom"):
        if isinstance(call.get(key), dict):
            return call | {key: call[key] | {"name": name}}
    return call | {"name": name}


def _markers(text: str) -> _Lost:
    return {(int(index), int(kind)) for index, kind in _MARKER.findall(text)}


def _texts(lost: _Lost) -> _Lost:
    return {(index, kind) for index, kind in lost if kind != _NAME}


def _first(lost: _Lost) -> str:
    index, kind = min(lost)
    return f"{'the tool calls' if kind == _CALL else 'the content'} of messages[{index}]"


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


# Each step takes the messages, and the places of those that lose something.


def _text_before_calls(messages: list[Message], places: set[int]) -> list[Message]:
    result = []
    for i, message in enumerate(messages):
        if i in places and message.get("tool_calls") and message["content"].strip():
            result.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def _calls_as_text(messages: list[Message], places: set[int]) -> list[Message]:
    def as_text(message: Message) -> Message:
        rest = dict(message)
        calls = (call.get("function", call) for call in rest.pop("tool_calls", ()))
        lines = (json.dumps(call, ensure_ascii=False) for call in calls)
        return rest | {"content": _join(message["content"], *lines)}

    return [as_text(m) if i in places else m for i, m in enumerate(messages)]


def _one_system_message(messages: list[Message], places: set[int]) -> list[Message]:
    if not any(messages[i]["role"] == "system" for i in places):
        return messages
    content = _join(*(m["content"] for m in messages if m["role"] == "system"))
    return [{"role": "system", "content": content}, *(m for m in messages if m["role"] != "system")]


def _as_user(messages: list[Message], places: set[int]) -> list[Message]:
    return [
        m | {"role": "user"} if i in places and m["role"] != "assistant" else m
        for i, m in enumerate(messages)
    ]


def _into_user(messages: list[Message], places: set[int]) -> list[Message]:
    result = []
    for role, run in groupby(_as_user(messages, places), key=itemgetter("role")):
        turns = list(run)
        if role == "user":
            turns = [turns[-1] | {"content": _join(*(turn["content"] for turn in turns))}]
        result += turns
    return result


_STEPS = (
    (_text_before_calls, "it was sent as a message before its tool calls"),
    (_calls_as_text, "the calls were written into the content as JSON"),
    (_one_system_message, "the system messages were joined at the start"),
    (_as_user, "it was sent as the user's"),
    (_into_user, "it was joined to the user's message"),
)
