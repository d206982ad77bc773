"""From a file's records to the prompts that a batch answers."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ForerunError, RequestError
from forerun.records.parsing import read_records
from forerun.records.record import Record, plain
from forerun.requests.encoder import Filled
from forerun.requests.options import Prompt
from forerun.requests.prompt_file import prompt_of
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.textfile import read_lines

_OWN_OPTIONS = (
    *SAMPLING_OPTIONS,
    *("max_tokens", "stop", "system", "template_args"),
    *("response_format", "reasoning_effort", "reasoning_budget"),
)
_BRACES = "Write a field as {name}, and a brace that is only text as {{ or }}."


class Item(NamedTuple):
    number: int  # from 1
    id: Any
    place: str
    prompt: Prompt | RequestError
    options: Mapping[str, Any]  # the record's own, in place of the flags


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
        return Filled.of(
            [(text, values[name] if name else "") for text, name, _, _ in self._pieces]
        )


def read_items(path: Path, template: Template | None) -> Iterator[Item]:
    """Records without ids are numbered from 1, unless a number could pass for another's id."""
    has_ids = False
    for number, record in _numbered(path, template):
        has_ids = has_ids or record.key("id") is not None
        if _own_id(record):
            name = record.get("id")
        else:
            name = None if has_ids or (record.problem and number == 1) else number
        yield Item(number, name, record.place, *_request(record, template))


def count_items(path: Path, template: Template | None, answered_ids: Iterable[Any] = ()) -> int:
    """Reads the whole file, so that what is wrong with it shows before any work is done.

    An id that the output has twice already is let through, since it can no longer be changed.
    """
    if path.exists() and not path.is_file():
        raise ForerunError(f"{path} is not a file, and a batch reads it twice. Save it as one.")
    count, problem, usable = 0, "", False
    ids = array("q")  # as hashes, so that they take 8 bytes each
    for _, record in _numbered(path, template):
        count += 1
        if not usable:
            prompt, _ = _request(record, template)
            usable = not isinstance(prompt, RequestError)
            problem = problem or f"At {record.place}: {prompt}"
        if name := _own_id(record):
            ids.append(hash(name))
    if not count:
        raise ForerunError(f"{path} holds no records. Write one a line, as text, JSON or CSV.")
    if not usable:
        raise ForerunError(f"No record of {path} gives a prompt. {problem}")
    hashes = np.sort(ids)
    if repeated := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
        _refuse_shared_id(path, template, repeated, answered_ids)
    return count


def _refuse_shared_id(
    path: Path, template: Template | None, hashes: Collection[int], answered_ids: Iterable[Any]
) -> None:
    names = (_as_text(each).strip() for each in answered_ids)
    answered = Counter(name for name in names if hash(name) in hashes)
    places: dict[str, list[str]] = defaultdict(list)
    for _, record in _numbered(path, template):
        if not (name := _own_id(record)) or hash(name) not in hashes:
            continue
        places[name].append(record.place)
        if len(places[name]) > max(1, answered[name]):
            raise ForerunError(
                f"{path} has the id {name!r:.80} at {places[name][0]} and at {record.place}, so "
                "their replies could not be told apart. Give each record an id of its own."
            )


def _numbered(path: Path, template: Template | None) -> Iterator[tuple[int, Record]]:
    columns = template.names if template else ["prompt"]
    return enumerate(read_records(read_lines(path), path, columns), 1)


def _own_id(record: Record) -> str:
    return _as_text(record.get("id")).strip()


def _request(
    record: Record, template: Template | None
) -> tuple[Prompt | RequestError, dict[str, Any]]:
    """A field that the template names is text for the prompt, even if it is called temperature."""
    try:
        prompt = template.fill(record) if template and not record.problem else prompt_of(record)
        shown = set(map(_as_option, template.names)) if template else ()
        given = {_as_option(key): value for key, value in record.fields.items()}
        options = {
            name: _option(name, given[name])
            for name in _OWN_OPTIONS
            if name not in shown and _as_text(given.get(name)).strip(" ")
        }
        return prompt, options
    except RequestError as error:
        return error.with_traceback(None), {}


def _as_option(name: str) -> str:
    name = re.sub("[ -]", "_", plain(name))
    return "max_tokens" if name in ("max_completion_tokens", "max_new_tokens") else name


def _option(name: str, value: Any) -> Any:
    """A table's cells are all text, and a data frame writes whole numbers as 8.0."""
    is_text = name == "system" or (name == "stop" and not str(value).startswith('["'))
    with suppress(ValueError, RecursionError):  # `Options` then names what is wrong
        if isinstance(value, str) and not is_text:
            value = json.loads(re.sub(r"\A\s*(\d+),(\d\d?)\s*\Z", r"\1.\2", value))  # or 0,7
        if name == "logit_bias" and isinstance(value, dict):
            value = {int(token): bias for token, bias in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_text(value: Any) -> str:
    """Null and NaN are what an empty cell becomes in JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
