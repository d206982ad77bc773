"""A checkpoint's own description of its replies, which is transformers' `response_template`.

Its tags may be regular expressions. A call has to be held to a grammar as well as read, so only
those are taken that amount to fixed text, white space and named groups.
"""

import re
from dataclasses import replace
from typing import Any

from forerun.chat.format import NAME_AND, Format, Frame, Reasoning
from forerun.chat.history import REASONING_KEYS
from forerun.chat.notations.delimited import Delimited
from forerun.chat.notations.interface import Notation
from forerun.chat.notations.json import JSON
from forerun.chat.notations.python import PYTHON
from forerun.chat.notations.tags import Tags

_GROUPS = {"name": "NAME", "key": "KEY", "value": "VALUE"}
_ATOM = re.compile(
    r"\(\?P<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()])*\)|(?P<gap>\\s[*+]\??|\\n\?)"
    r"|\\(?P<escaped>[^a-mo-zA-Z0-9])|(?P<plain>[^\\.*+?()\[|^$])|(?P<other>.)",
    re.DOTALL,
)


def applied(template: Any, format: Format) -> tuple[Format, bool]:
    """`format` with what the template says, and whether that includes calls.

    Raises `ValueError`, whose text finishes "it has ...".
    """
    try:
        if template.get("version", 1) != 1:
            raise ValueError("a version other than 1")
        fields = {**template["fields"]}
        if thinking := next((fields[key] for key in REASONING_KEYS if key in fields), None):
            opens, closes = (_tag(thinking, key).strip("~\n") for key in ("open", "close"))
            if not opens or not closes or "~" in opens + closes:
                raise ValueError("reasoning without two fixed tags")
            if format.reasoning is None or (opens, closes) != (
                format.reasoning.opens,
                format.reasoning.closes,
            ):
                format = replace(format, reasoning=Reasoning(opens, closes))
        if "tool_calls" not in fields:
            return format, False
        frame, notation = _calls(fields["tool_calls"])
    except (AttributeError, KeyError, IndexError, TypeError) as error:
        raise ValueError("a part that is missing or malformed") from error
    trigger = re.split(r"NAME|ARGUMENTS|[~ \n]", frame.before + frame.call)[0]
    if not trigger:
        raise ValueError("calls that start with no fixed text")
    # A known format says more, such as which white space is usual, so it stays if it agrees.
    if trigger.startswith(format.triggers) and type(notation) is type(format.notation):
        same_key = set(re.findall(r'"\w+"', frame.call)) <= set(
            re.findall(r'"\w+"', format.frames[0].call)
        )
        if same_key and frame.after.strip("~") in "".join(
            f.call + f.after for f in format.frames
        ).replace("\n", "~"):
            return format, True
    return replace(
        format, triggers=(trigger,), leading_triggers=(), frames=(frame,), notation=notation
    ), True


def _calls(field: dict[str, Any]) -> tuple[Frame, Notation]:
    opens, closes = _tag(field, "open").lstrip("~ \n"), f"~{_tag(field, 'close')}".rstrip("~ \n")
    content, settings = field.get("content"), field.get("content_args", {})
    if content == "python-call-list":
        return Frame(f"{opens}~[", "NAMEARGUMENTS", f"]{closes}", "~, "), PYTHON
    if content == "json" and "NAME" not in opens:
        function = field.get("transform", {}).get("function")
        source = function.get("arguments", "") if isinstance(function, dict) else "arguments"
        call = NAME_AND % source.strip("{}").rpartition(".")[2] + "}"
        if field.get("transform_each"):
            return Frame(f"{opens}~[~", call, f"~]{closes}", "~, "), JSON
        return Frame(f"{opens}~", call, closes), JSON
    if "NAME" not in opens or content not in ("json", "xml-inline"):
        raise ValueError(f"calls whose content is {content!r:.40}, in a form that Forerun lacks")
    return Frame("", f"{opens}~ARGUMENTS", closes), _notation(content, settings)


def _notation(content: str, settings: dict[str, Any]) -> Notation:
    if content == "json":
        delimiters = settings.get("string_delims")
        return Delimited(*map(str, delimiters[0][:2])) if delimiters else JSON
    tags = re.fullmatch("([^~]+)KEY([^~]+)~?VALUE~?([^~]+)", _described(settings["tag_pattern"]))
    if not tags:
        raise ValueError("a tag_pattern that is not a key and a value between fixed tags")
    return Tags(*tags.groups())


def _tag(field: dict[str, Any], key: str) -> str:
    """In the terms of a `Frame`. Of several literals, the first."""
    if f"{key}_pattern" in field:
        return _described(field[f"{key}_pattern"])
    given = field.get(key, "")
    return str(given[0] if isinstance(given, list) else given)


def _described(pattern: str) -> str:
    text = ""
    for atom in _ATOM.finditer(pattern):
        if atom["other"] or (atom["group"] and atom["group"] not in _GROUPS):
            raise ValueError(f"the pattern {pattern!r:.80}, which is more than fixed text")
        literal = "\n" if atom["escaped"] == "n" else atom["escaped"] or atom["plain"]
        text += literal or ("~" if atom["gap"] else _GROUPS[atom["group"]])
    return text
