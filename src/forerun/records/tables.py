"""CSV as spreadsheets save it.

The caller knows which columns it needs, so the header and the separator are found by those names,
where `csv.Sniffer` would guess from the punctuation of the prompts.
"""

import csv
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from forerun.errors import ForerunError, log
from forerun.records.record import Record, plain
from forerun.textfile import MAX_LINE_CHARS

HEADER_LINES = 200  # among which the header is looked for
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # which no text holds. A lone column's commas are part of its text
_EXCEL_HINT = re.compile(r'"?sep=.?"?\s*')


class Header(NamedTuple):
    line: int
    names: Sequence[str]
    separator: str
    padded: bool  # whether a space follows each separator


def is_header(line: str, columns: Collection[str]) -> bool:
    """For a file whose name does not say that it is a table, and whose line may be a prompt."""
    if not (header := _as_header([line], 1, columns)):
        return bool(_EXCEL_HINT.fullmatch(line))
    if list(columns) != ["prompt"]:
        return True
    is_tabbed = header.separator == "\t" and "prompt" in header.names
    has_id = "id" in map(plain, header.names)
    return len(header.names) > 1 and (is_tabbed or has_id or " " not in line)


def find_header(
    lines: Sequence[str], columns: Collection[str], path: str | os.PathLike[str]
) -> Header:
    titles = []
    for number, line in enumerate(lines, 1):
        if header := _as_header(lines[number - 1 :], number, columns):
            break
        if line.strip(_SEPARATORS + '" \n') and not _EXCEL_HINT.fullmatch(line):
            titles.append(line.strip())
    else:
        raise ForerunError(
            f"{path} is a table with no header that names {', '.join(map(repr, columns))}. It "
            f"starts {''.join(titles[:1])!r:.120}. Put those names in its first row."
        )
    for name in (*columns, "id"):
        if sum(plain(each) == plain(name) for each in header.names) > 1:
            raise ForerunError(f"{path} has several columns named {name!r}. Rename all but one.")
    if titles:
        log.warning(
            f"The header of {path} is on line {header.line}, so the text above it is left out."
        )
    return header


def rows(lines: Iterable[str], header: Header, path: str | os.PathLike[str]) -> Iterator[Record]:
    """Files that were joined repeat their byte-order mark and header, which are passed over."""
    csv.field_size_limit(MAX_LINE_CHARS)
    below = (line.lstrip("\ufeff") for line in islice(lines, header.line - 1, None))
    reader = csv.reader(
        below, delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    names = list(map(plain, header.names))
    while True:
        first = header.line + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f'Its quotes do not pair up ({error}). Write a quote inside a cell as "".'
            if header.line + reader.line_num > first + 1:  # it has swallowed other rows
                raise ForerunError(f"{path}, line {first}: {problem}") from error
            yield Record(f"line {first}", {}, problem)
            continue
        if cells is None:
            return
        if any(_holds_rows(cell, header) for cell in cells):
            raise ForerunError(
                f"{path}, line {first} has a cell in quotes whose lines look like rows, so its "
                "records cannot be told apart. Save the table as CSV with commas."
            )
        repeats = len(names) > 1 and list(map(plain, cells)) == names  # one word may be a record
        if first > header.line and not repeats and any(map(str.strip, cells)):
            yield _record(f"line {first}", header, cells)


def _holds_rows(cell: str, header: Header) -> bool:
    """Many programs write tabs with no quoting, so that a quote in the text opens a cell."""
    lines = cell.split("\n")[1:] if header.separator == "\t" else []
    return bool(lines) and all("\t" in line.lstrip("\t") for line in lines)


def _record(place: str, header: Header, cells: Sequence[str]) -> Record:
    fields = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
    width = max(index for index, name in enumerate(header.names, 1) if name)
    # Some programs end each row with a separator. One in a sentence has a space after it.
    is_split = len(cells) > len(header.names) and any(cell[:1] == " " for cell in cells[1:])
    if is_split or any(map(str.strip, cells[width:])):
        problem = (
            f"It has more cells than the header's {width}. Name each column, and put quotes "
            f"around a cell that holds {header.separator!r}."
        )
        return Record(place, fields, problem)
    return Record(place, fields)


def _as_header(lines: Sequence[str], number: int, columns: Collection[str]) -> Header | None:
    """The first row of `lines`, under whichever separator gives it those columns and most cells."""
    found = []
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        try:
            cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
        except csv.Error:  # a cell too long for a name
            continue
        if {*map(plain, columns)} <= {*map(plain, cells)}:
            padded = lines[0].count(f"{separator} ") >= max(1, len(cells) - 1)
            found.append(Header(number, [cell.strip() for cell in cells], separator, padded))
    return max(found, key=lambda header: len(header.names), default=None)
