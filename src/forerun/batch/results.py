"""The output of a batch: one line of JSON for each record, in the records' order.

The file is all that a batch needs to resume. Each line's `run` is a digest of the settings, a
hyphen, and a digest of its record. Users keep these files, so the digests' recipe cannot change.
"""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from forerun.batch.items import Item
from forerun.digest import digest
from forerun.engine.results import Reply
from forerun.errors import ForerunError
from forerun.text.files import MAX_FILE_BYTES

_DIGITS = 12
_REMEDY = "Give another --out, with only the records that are left if you like, or delete this one."


class Results:
    def __init__(self, file: BinaryIO, path: Path, settings: Mapping[str, Any]) -> None:
        """`settings` holds all that a reply depends on besides its record."""
        self.written = self.failed = 0
        self._file = file
        self._path = path
        self._settings = digest(settings, _DIGITS)

    def resume(self, items: Iterator[Item]) -> Item | None:
        """Take from `items` those that have their lines, and return the first that has none.

        Nothing is removed but the unfinished last line of a run that was killed.
        """
        self._file.seek(0)
        while line := self._file.readline(MAX_FILE_BYTES):
            if not line.strip():
                continue
            item = next(items, None)
            if item and not line.endswith(b"\n") and self._is_start_of(item, line):
                self._file.truncate(self._file.tell() - len(line))
                return item
            self._check(line, item)
            if not line.endswith(b"\n"):  # as an editor may have saved it
                self._file.write(b"\n")
        return next(items, None)

    def write(self, item: Item, outcome: Reply | ForerunError) -> None:
        if isinstance(outcome, ForerunError):
            self.failed += 1
            fields: dict[str, Any] = {"error": f"{item.place}: {outcome}"}
        else:
            fields = {name: getattr(outcome, name) for name in ("text", "content", "reasoning")}
            fields |= {"finish_reason": outcome.finish_reason, "stats": asdict(outcome.stats)}
        self._file.write(_encode(self._head(item) | fields) + b"\n")
        self._file.flush()
        self.written += 1

    def _head(self, item: Item) -> dict[str, Any]:
        prompt = None if isinstance(item.prompt, ForerunError) else item.prompt
        return {"id": item.id, "run": f"{self._settings}-{digest([item.id, prompt], _DIGITS)}"}

    def _is_start_of(self, item: Item, line: bytes) -> bool:
        head = _encode(self._head(item)).removesuffix(b"}")
        return head.startswith(line.rstrip(b"\0")[: len(head)])  # a power cut can leave zeros

    def _check(self, line: bytes, item: Item | None) -> None:
        self.written += 1
        try:
            fields = json.loads(line)
            settings, _ = fields["run"].split("-")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"is not the output of a batch, from its entry {self.written} on"
        else:
            if item and fields["run"] == self._head(item)["run"]:
                self.failed += "error" in fields
                return
            if settings != self._settings:
                problem = "was written with another model, dtype, schema or sampling flag"
            elif item:
                problem = f"answers other prompts, from the record at {item.place} on"
            else:
                problem = "answers more records than --prompts holds"
        raise ForerunError(f"{self._path} {problem}. {_REMEDY}")


@contextmanager
def claim(path: Path) -> Iterator[BinaryIO]:
    """The file, open for appending, for as long as no other batch may write to it."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ForerunError(f"--out must be a file, from which a batch can resume, not {path}.")
    is_new = not path.exists()
    try:
        file = path.open("a+b")
    except OSError as error:
        raise ForerunError(f"Cannot write {path}: {error.strerror}. Check --out.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForerunError(f"Another batch is writing {path}. Give another --out.") from None
        try:
            yield file
        finally:
            if is_new and not file.tell():
                path.unlink(missing_ok=True)


def _encode(fields: Mapping[str, Any]) -> bytes:
    """Readable in any language, but for the characters that some readers take for a line's end."""
    text = json.dumps(fields, ensure_ascii=False)
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
