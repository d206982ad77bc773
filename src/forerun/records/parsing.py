"""Files of records: a table, JSON Lines, a JSON array, or plain text with one prompt a line.

Only JSON that spans lines is read whole. The rest is read a record at a time.
"""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

from forerun.errors import ForerunError
from forerun.records.record import Record
from forerun.records.tables import HEADER_LINES, find_header, is_header, rows
from forerun.textfile import MAX_FILE_BYTES

_TABLES = (".csv", ".tsv")
_JSON = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_RECORD_START = re.compile(r'[\s\ufeff]*\{\s*"')
_LOOKAHEAD = 64  # lines, within which a cut record fails to join up with those after it
# Files joined with `cat` carry a byte-order mark at each seam.
_GAP = re.compile(r"[\s\ufeff]*")


def choose_parser(
    lines: Iterable[str], path: str | os.PathLike[str], columns: Collection[str] = ("prompt",)
) -> Callable[[Iterable[str]], Iterator[Record]]:
    """What turns this file's lines into records, judged by its name and its first lines.

    Lines keep their ends. `columns` are those that a table must have.
    """
    suffix, head = Path(path).suffix.lower(), list(islice(lines, HEADER_LINES))
    filled = [line for line in head if not _GAP.fullmatch(line)]
    if suffix in _JSON or _looks_like_json(filled):
        return partial(_json, path=path)
    if filled and (suffix in _TABLES or is_header(filled[0], columns)):
        return partial(rows, header=find_header(head, columns, path), path=path)
    return _plain_text


def _plain_text(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield Record(f"line {number}", {"prompt": prompt})


def _looks_like_json(lines: list[str]) -> bool:
    """Records under a title or in a Markdown fence count too, or they would pass for prompts."""
    records = sum(bool(_JSON_START.match(line)) and line.rstrip()[-1] == "}" for line in lines)
    return bool(_JSON_START.match("".join(lines[:3]))) or 2 * records > len(lines)


def _json(lines: Iterable[str], path: str | os.PathLike[str]) -> Iterator[Record]:
    filled = ((n, line.rstrip()) for n, line in enumerate(lines, 1) if not _GAP.fullmatch(line))
    ahead: deque[tuple[int, str]] = deque()
    is_first = True
    while ahead or (ahead := deque(islice(filled, 1))):
        number, line = ahead[0]
        try:
            records = list(_values(line, number))
        except _NotJsonError as error:
            ahead += islice(filled, _LOOKAHEAD - len(ahead))
            if error.unfinished and _goes_on([text for _, text in ahead], is_first=is_first):
                pairs = pairwise(chain(ahead, filled, [(0, "")]))
                rest = (text + "\n" * (end - n) for (n, text), (end, _) in pairs)
                yield from _document(rest, number, path)
                return
            records = [Record(f"line {number}", {}, str(error))]
        ahead.popleft()
        is_first = False
        yield from records


def _goes_on(lines: list[str], *, is_first: bool) -> bool:
    """Whether the first line's unfinished value continues on the others, or was cut short."""
    if len(lines) == 1:
        return False
    if is_first and not _RECORD_START.match(lines[0]):  # the file is an array, or is indented
        return lines[0].lstrip().startswith("[") or not lines[1].startswith("{")
    try:
        next(_values("\n".join(lines), 1))
    except _NotJsonError as error:
        return error.unfinished and len(lines) == _LOOKAHEAD
    return True


def _document(lines: Iterable[str], first: int, path: str | os.PathLike[str]) -> Iterator[Record]:
    """Values that span lines. After a mistake in one, nothing shows where the next begins."""
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_FILE_BYTES:
            raise ForerunError(
                f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for JSON that spans "
                "lines. Write one object a line."
            )
    try:
        yield from _values("".join(kept), first)
    except _NotJsonError as error:
        raise ForerunError(f"{path}, line {error.line}: {error}") from error


class _NotJsonError(Exception):
    def __init__(self, reason: str, line: int, *, unfinished: bool = False) -> None:
        super().__init__(
            f"This is not valid JSON ({reason}). Write one object a line, such as "
            '{"prompt": "..."}, or plain text in a .txt file.'
        )
        self.line = line
        self.unfinished = unfinished


def _values(text: str, first: int) -> Iterator[Record]:
    """Each JSON value in a text that starts on line `first`. An array gives its items."""
    decoder = json.JSONDecoder()
    line, start, end = first, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            reason = f"{error.msg}: line {first + error.lineno - 1}, column {error.colno}"
            raise _NotJsonError(reason, line, unfinished=error.pos >= len(text)) from error
        except (ValueError, RecursionError) as error:
            raise _NotJsonError(f"{error!s:.80}", line) from error
        for index, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"line {line}, item {index}" if isinstance(value, list) else f"line {line}"
            yield Record(place, item if isinstance(item, dict) else {"prompt": item})
