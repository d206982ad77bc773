"""From a file's records to the prompts that a batch answers."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ForerunError, RequestError, log
from forerun.records.parsing import choose_parser
from forerun.records.record import Record, plain
from forerun.requests.encoder import Filled
from forerun.requests.options import Prompt
from forerun.requests.prompt_file import prompt_of
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.textfile import read_lines
from forerun.watch import Watch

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
    """Python's format strings, with each name taken as it is written.

    With --raw, the template may spell special tokens. Its fields always stay text.
    """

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


class Items:
    """A file's records. Each iteration reads the file anew, so that it may be of any size."""

    def __init__(
        self, path: Path, template: Template | None, answered_ids: Iterable[Any] = ()
    ) -> None:
        """Reads the whole file, so that what is wrong with it shows before any work is done."""
        if path.exists() and not path.is_file():
            raise ForerunError(f"{path} is not a file, and a batch reads it twice. Save it as one.")
        self._path, self._template = path, template
        columns = template.names if template else ["prompt"]
        self._parse = choose_parser(read_lines(path), path, columns)
        self._shown = set(map(_as_option, columns))
        self._watch, self._inode = Watch([path]), path.stat().st_ino
        self._announced: set[str] = set()
        self.total, id_hashes = 0, array("q")  # which take only 8 bytes each
        for record in self._records():
            self.total += 1
            if name := _own_id(record):
                id_hashes.append(hash(name))
        if not self.total:
            raise ForerunError(f"{path} holds no records. Write one a line, as text, JSON or CSV.")
        if all(isinstance(item.prompt, RequestError) for item in self):
            _, _, place, problem, _ = next(iter(self))
            raise ForerunError(f"No record of {path} gives a prompt. At {place}: {problem}")
        hashes = np.sort(id_hashes)
        if repeated := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            self._refuse_shared_id(repeated, answered_ids)

    def __iter__(self) -> Iterator[Item]:
        """Records without ids are numbered from 1, unless a number could pass for another's id."""
        has_ids, number = False, 0
        is_replaced = self._path.stat().st_ino != self._inode  # as many editors save a file
        for number, record in enumerate(self._records(), 1):
            if is_replaced or self._watch.changed():  # so this record may be cut, or misread
                raise self._changed()
            has_ids = has_ids or record.key("id") is not None
            if _own_id(record):
                name = record.get("id")
            else:
                name = None if has_ids or (record.problem and number == 1) else number
            yield Item(number, name, record.place, *self._request(record))
        if number != self.total:
            raise self._changed()

    def _changed(self) -> ForerunError:
        return ForerunError(
            f"{self._path} changed while the batch was reading it. Run the command again once it "
            "is whole."
        )

    def _records(self) -> Iterator[Record]:
        return self._parse(read_lines(self._path))

    def _request(self, record: Record) -> tuple[Prompt | RequestError, dict[str, Any]]:
        """An empty field is no option, nor is one that the template names, such as temperature."""
        template = self._template
        try:
            prompt = template.fill(record) if template and not record.problem else prompt_of(record)
        except RequestError as error:
            return error.with_traceback(None), {}
        given = {_as_option(key): value for key, value in record.fields.items()}
        options = {
            name: _option(name, given[name])
            for name in _OWN_OPTIONS
            if name not in self._shown and _as_text(given.get(name)).strip(" ")
        }
        if new := options.keys() - self._announced:  # in case a column means something else
            self._announced |= new
            log.info("%s sets its own %s", record.place, ", ".join(sorted(new)))
        return prompt, options

    def _refuse_shared_id(self, hashes: set[int], answered_ids: Iterable[Any]) -> None:
        """Earlier releases answered such records. Their ids can no longer be changed, and pass."""
        names = (_as_text(each).strip() for each in answered_ids)
        answered = Counter(name for name in names if hash(name) in hashes)
        places: dict[str, list[str]] = defaultdict(list)
        for record in self._records():
            if not (name := _own_id(record)) or hash(name) not in hashes:
                continue
            places[name].append(record.place)
            if len(places[name]) > max(1, answered[name]):
                raise ForerunError(
                    f"{self._path} has the id {name!r:.80} at {places[name][0]} and at "
                    f"{record.place}. Give each its own, so that their replies can be told apart."
                )


def _own_id(record: Record) -> str:
    return _as_text(record.get("id")).strip()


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
