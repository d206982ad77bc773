"""Reading text, as UTF-8 or what a byte-order mark says, and the errors for a bad file."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from typing import Any

from forerun.errors import ForerunError

MAX_FILE_BYTES = 256 << 20  # of a file that is read whole
MAX_LINE_CHARS = 64 << 20  # in one that is not
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


def read_text(path: str | os.PathLike[str]) -> str:
    with _opened(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    return decode_text(data, os.fspath(path))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """What `read_text` gives, a line at a time, with their ends."""
    name, count = os.fspath(path), 0
    with _opened(path) as file:
        encoding = _encoding(file.peek())
        with TextIOWrapper(file, encoding) as text:
            try:
                while line := text.readline(MAX_LINE_CHARS):
                    if len(line) == MAX_LINE_CHARS:
                        raise ForerunError(
                            f"{name}, line {count + 1} is over the limit of {MAX_LINE_CHARS:,} "
                            "characters. Write one record a line."
                        )
                    yield _checked(line if count else line.lstrip("\ufeff"), name)
                    count += 1
            except UnicodeDecodeError as error:
                raise _undecodable(name, encoding, error, count) from error


def decode_text(data: bytes, name: str) -> str:
    """Without the byte-order mark, and with LF at the ends of lines."""
    if len(data) > MAX_FILE_BYTES:
        raise ForerunError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _undecodable(name, encoding, error) from error
    return _checked(text, name).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "does not hold a JSON object")
    return value


def damaged(path: str | os.PathLike[str], fault: str) -> ForerunError:
    """For any file of a checkpoint."""
    remedy = "Replace it with a good copy"
    # The hub's cache holds links. Deleting only the link would bring the same bytes back.
    if os.path.islink(path):
        remedy = f"Delete {os.path.realpath(path)} and download it again"
    return ForerunError(f"{path} {fault}. {remedy}.")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the system's errors into one that names the file."""
    try:
        yield
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        raise ForerunError(message) from error


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[BufferedReader]:
    if os.fspath(path).lower().endswith(_WORKBOOKS):
        raise ForerunError(f"{path} is not text. Export that table as CSV in UTF-8, or JSON Lines.")
    try:
        with reading(path), open(os.path.expanduser(path), "rb") as file:
            yield file
    except ValueError as error:
        raise ForerunError(f"{os.fspath(path)!r} is not a file name. Check the path.") from error


def _undecodable(
    name: str, encoding: str, error: UnicodeDecodeError, lines_before: int = 0
) -> ForerunError:
    """Legacy encodings cannot be told apart reliably, and a wrong guess is a wrong prompt."""
    good = error.object[: error.start].decode(error.encoding, "replace")
    line = lines_before + good.count("\n") + 1
    return ForerunError(
        f"{name} is not valid {encoding} (line {line}, byte 0x{error.object[error.start]:02X}): it "
        "may be Shift_JIS, Windows-1252, UTF-16 without a byte-order mark, cut short or not text. "
        "Save it as UTF-8."
    )


def _checked(text: str, name: str) -> str:
    if "\0" in text:
        raise ForerunError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
            "Save it as UTF-8 text."
        )
    if "\x1b$B" in text:  # the shift to kanji, in a legacy encoding that is also valid UTF-8
        raise ForerunError(f"{name} is in ISO-2022-JP. Save it as UTF-8.")
    return text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "UTF-32"
    return "UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"
