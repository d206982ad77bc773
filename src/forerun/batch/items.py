"""From a file's records to the prompts that a batch answers."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

from forerun.engine.request import Prompt
from forerun.errors import ForerunError, RequestError
from forerun.text.files import read_lines
from forerun.text.prompts import prompt_of
from forerun.text.record import Record
from forerun.text.records import read_records

_BRACES = "Write a field as {name}, and a brace that is only text as {{ or }}."


class Item(NamedTuple):
    id: Any
    place: str
    prompt: Prompt | RequestError


class Template:
    """Python's format strings, with each name taken as it is written."""

    def __init__(self, text: str) -> None:
        try:
            self._pieces = list(Formatter().parse(text))
        except ValueError as error:
            raise ForerunError(f"--template cannot be read ({error}). {_BRACES}") from None
        for _, name, spec, conversion in self._pieces:
            if name == "" or spec or conversion:
                raise ForerunError(
                    f"--template has braces around more or less than a name. {_BRACES}"
                )
        self.names = list(dict.fromkeys(name for _, name, _, _ in self._pieces if name))
        if not self.names:
            raise ForerunError(
                "--template names no field, so every prompt would be the same. Write one as "
                '{name}. For a template in a file, write --template "$(cat FILE)".'
            )

    def fill(self, record: Record) -> str:
        for name in self.names:
            if record.key(name) is None:
                raise RequestError(
                    f"It has no {name!r}, only {list(record.fields)!r:.100}. Add that field, or "
                    "change --template."
                )
        values = {name: _as_text(record.get(name)) for name in self.names}
        if not any(map(str.strip, values.values())):
            raise RequestError("Every field that --template names is empty. Fill one in.")
        return "".join(text + (values[name] if name else "") for text, name, _, _ in self._pieces)


def read_items(path: Path, template: Template | None) -> Iterator[Item]:
    """Records without ids are numbered from 1, unless a number could pass for another's id."""
    records = read_records(read_lines(path), path, template.names if template else ["prompt"])
    has_ids = False
    for number, record in enumerate(records, 1):
        has_ids = has_ids or record.key("id") is not None
        if _as_text(record.get("id")).strip():
            name = record.get("id")
        else:
            name = None if has_ids or (record.problem and number == 1) else number
        yield Item(name, record.place, _prompt(record, template))


def count_items(path: Path, template: Template | None) -> int:
    """Reads the whole file, so that what is wrong with it shows before any work is done."""
    if path.exists() and not path.is_file():
        raise ForerunError(f"{path} is not a file, and a batch reads it twice. Save it as one.")
    count, first, usable = 0, None, False
    for item in read_items(path, template):
        count, first = count + 1, first or item
        usable = usable or not isinstance(item.prompt, RequestError)
    if first is None:
        raise ForerunError(f"{path} holds no records. Write one a line, as text, JSON or CSV.")
    if not usable:
        raise ForerunError(f"No record of {path} gives a prompt. At {first.place}: {first.prompt}")
    return count


def _prompt(record: Record, template: Template | None) -> Prompt | RequestError:
    try:
        return template.fill(record) if template and not record.problem else prompt_of(record)
    except RequestError as error:
        return error.with_traceback(None)


def _as_text(value: Any) -> str:
    """Null and NaN are what an empty cell becomes in JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
