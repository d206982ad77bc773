"""Carries a reply's white space to the next turn, in the id of its last call.

Where the template drops past calls, we write them, and a model such as SmolLM3 spaces its tags
freely. When it thinks, one other space after <think> would make most of its next turns read the
whole reply again. Clients send ids back, so the prompt stays a function of the request alone, as it
would not if the server remembered.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.chat.calls import write_calls
from forerun.chat.format import Format

MAX_ID = 64  # characters, as at OpenAI
_SIGNS = re.compile(r"(\s*)(\S)")
_TO_LETTERS, _TO_SPACE = str.maketrans(" \n\t", "snt"), str.maketrans("snt", " \n\t")
# An edit is how many signs lie since the last one, and the white space before that sign.
_EDIT = re.compile(r"([0-9]{1,6})([snt]*)x")
_SUFFIX = re.compile(r"_((?:[0-9]{1,6}[snt]*x)+)[0-9a-f]{4}\Z")


def usual_turn(
    format: Format, reasoning: str, content: str, functions: Iterable[Mapping[str, Any]]
) -> str:
    """A reply with these parts, in the white space that the model usually gives it."""
    if calls := [(str(each.get("name")), each["arguments"]) for each in functions]:
        content = format.between.join(filter(None, (content, write_calls(format, calls))))
    if not reasoning or (tags := format.reasoning) is None:
        return content
    answer = content.join(tags.answer) if tags.answer else content
    return tags.around.join((tags.opens, reasoning, tags.closes, "", answer))


def with_layout(call_id: str, usual: str, written: str) -> str:
    """The id is unchanged unless the two texts differ only in white space, and not too much."""
    edits, last = "", 0
    pairs = zip(_SIGNS.findall(usual), _SIGNS.findall(written), strict=False)
    for index, ((expected, _), (found, _)) in enumerate(pairs):
        if found != expected:
            edits, last = f"{edits}{index - last}{found.translate(_TO_LETTERS)}x", index
    longer = f"{call_id}_{edits}{_check(written)}"
    return longer if usual != written == as_written(longer, usual) else call_id


def as_written(call_id: str, usual: str) -> str:
    """The text is unchanged if the id has no layout, or the client has edited the turn."""
    if len(call_id) > MAX_ID or not (match := _SUFFIX.search(call_id)):
        return usual
    spaces, index = {}, 0
    for step, letters in _EDIT.findall(match[1]):
        spaces[index := index + int(step)] = letters.translate(_TO_SPACE)
    signs = enumerate(_SIGNS.findall(usual.rstrip()))
    text = "".join(spaces.get(i, space) + sign for i, (space, sign) in signs)
    return text if call_id.endswith(_check(text)) else usual


def _check(text: str) -> str:
    return f"{zlib.crc32(ascii(text).encode()) & 0xFFFF:04x}"
