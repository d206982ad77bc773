"""What commands print: results on stdout; progress, notices and statistics on stderr.

Nothing here reads markup, and no control character in the text given reaches a terminal. rich is
imported on first use, because streaming a reply does not need it.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from string import Formatter
from typing import TYPE_CHECKING, Any, TextIO

from forerun.atomic import naming

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline

DIM, RED, YELLOW = "2", "31", "33"  # SGR codes


def safe(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows and never obeys."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def has_colour(stream: TextIO | None) -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return is_terminal(stream) and not plain


def paint(text: str, code: str | None, stream: TextIO | None) -> str:
    """Safe `text`, in the SGR style `code` if `stream` shows colour."""
    text = safe(text)
    return f"\x1b[{code}m{text}\x1b[0m" if code and text and has_colour(stream) else text


def write(text: str) -> None:
    """Put text on stdout at once: made safe for a terminal, exact for a file or a pipe."""
    write_exactly(safe(text) if is_terminal(sys.stdout) else text)


def write_exactly(text: str) -> None:
    with naming("stdout"):
        print(text, end="", flush=True)


def flush() -> None:
    write_exactly("")


def note(text: str, code: str | None = None, *, end: str = "\n") -> None:
    """A line on stderr."""
    if sys.stderr is not None:  # with a closed stderr, print would fall back on stdout
        print(paint(text, code, sys.stderr), end=end, file=sys.stderr, flush=True)


def error(message: str) -> None:
    note("error: " + " ".join(line.strip() for line in message.splitlines()), RED)


def print_json(value: Any) -> None:
    """One line of strict JSON. Takes dataclasses and NumPy values; NaN and infinity become null."""
    text = json.dumps(value, default=lambda v: figures_of(v) if is_dataclass(v) else v.tolist())
    strict = json.loads(text, parse_constant=lambda _: None)
    write_exactly(json.dumps(strict) + "\n")


def figures_of(result: Any) -> dict[str, Any]:
    """A dataclass's fields, apart from the raw data that it marks with `repr=False`."""
    return {field.name: getattr(result, field.name) for field in fields(result) if field.repr}


def console(*, stderr: bool = False) -> "Console":
    """A rich console that prints strings as they are. Files and pipes get unwrapped lines."""
    from rich.console import Console

    width = None if is_terminal(sys.stderr if stderr else sys.stdout) else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(
    title: str | None, columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """A table on stdout, then a blank line. The first column is set left, the others right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(safe(column), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(safe(str(cell)) for cell in row))
    out = console()
    with naming("stdout"):
        if title:
            out.print(safe(title), style="bold")
        out.print(table)
        out.print()


def print_figures(
    title: str | None, columns: Mapping[str, str], rows: Iterable[Mapping[str, Any]]
) -> None:
    """A table in which each heading has a format, such as "{speedup:.2f}x". None shows as "-"."""

    def cell(form: str, row: Mapping[str, Any]) -> str:
        names = (name for _, name, _, _ in Formatter().parse(form) if name)
        return "-" if any(row[name] is None for name in names) else form.format_map(row)

    print_table(title, [*columns], ([cell(form, row) for form in columns.values()] for row in rows))


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno >= logging.WARNING:
                note(f"{record.levelname.lower()}: {self.format(record)}", YELLOW)
            else:
                note(self.format(record), DIM)
        except OSError:  # a full or closed stderr must not fail the work that was reporting
            self.handleError(record)


@contextmanager
def notices() -> Iterator[None]:
    """Print what the library logs on stderr."""
    logger, handler = logging.getLogger("forerun"), _NoticeHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a plug-in that sets up logging would double every line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
