"""The output of a batch: one line of JSON for each record, in the records' order.

Each line's `run` is a digest of the settings, a hyphen, and a digest of its record, by which a
later run resumes. Users keep these files, so the digests' recipe cannot change.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from forerun import atomic
from forerun.batch.items import Item
from forerun.batch.spool import Spool
from forerun.digest import digest
from forerun.engine.results import Reply
from forerun.errors import ForerunError, log
from forerun.textfile import MAX_FILE_BYTES

_DIGITS = 12
_RUN = re.compile(f"[0-9a-f]{{{_DIGITS}}}-[0-9a-f]{{{_DIGITS}}}")
_START = b'{"id": '
_REMEDY = "Give another --out, with only the records that are left if you like, or delete this one."


class Results:
    """Lines are appended in order. One that belongs earlier is put in its place by `finish`."""

    def __init__(self, file: BinaryIO, path: Path, settings: Mapping[str, Any]) -> None:
        """`settings` holds all that a reply depends on besides its record."""
        self.answered = self.failed = 0
        self._file = file
        self._path = path
        self._settings = digest(settings, _DIGITS)
        self._has_schema = "response_format" in settings
        self._spool = Spool(path)
        self._size = os.fstat(file.fileno()).st_size
        self._next = 1  # the number of the record whose line is to be appended next
        self._gaps: set[int] = set()  # earlier records that have no answer in the file
        self._failures: set[int] = set()  # where an earlier run's failed lines start
        self._without_options = 0

    def resume(self, items: Iterator[Item]) -> None:
        """Find the records that earlier runs have answered. Those that failed are tried again.

        Nothing is removed but the unfinished last line of a run that was killed.
        """
        first = next(items)
        items, line = chain([first], items), b"\n"
        waited = self._spool.recover()
        for count, (start, line) in enumerate(self._lines(), 1):
            if (fields := _decode(line)) is None:
                # Only its start tells a first line of ours from one of some other file.
                head = _START if count > 1 else _encode(self._head(first)).removesuffix(b"}")
                if line.endswith(b"\n") or not head.startswith(line.rstrip(b"\0")[: len(head)]):
                    raise self._refusal(f"is not the output of a batch, from its entry {count} on")
                self._size, line = self._file.truncate(start), b"\n"
            elif self._is_answer(fields):
                self._find_record(fields["run"], items, waited)
            else:
                self._failures.add(start)
        if not line.endswith(b"\n"):  # as an editor may have saved it
            self._append(b"\n")
        for item in islice(items, max(0, max(waited, default=0) + 1 - self._next)):
            self._recover(item, waited)
        for number in waited:
            self._spool.drop(number)
        self._catch_up()
        if self._without_options:
            log.warning(
                f"{self._without_options} lines of {self._path} were written without their "
                "records' own options, and are kept. Delete a line to have it written again."
            )

    def needs(self, item: Item) -> bool:
        is_open = item.number >= self._next or item.number in self._gaps
        return is_open and item.number not in self._spool

    def write(self, item: Item, outcome: Reply | ForerunError) -> None:
        if isinstance(outcome, ForerunError):
            self.failed += 1
            fields: dict[str, Any] = {"error": f"{item.place}: {outcome}"}
        else:
            self.answered += 1
            fields = {name: getattr(outcome, name) for name in ("text", "content", "reasoning")}
            fields |= {"finish_reason": outcome.finish_reason, "stats": asdict(outcome.stats)}
        line = _encode(self._head(item) | fields) + b"\n"
        if item.number == self._next:
            self._append(line)
            self._next += 1
            self._catch_up()
        else:
            self._spool.put(item.number, line)

    def finish(self) -> None:
        """Once every record has been written."""
        self._check_own()
        if self._gaps or self._failures:
            real = self._path.resolve()
            kept = (line for start, line in self._lines() if start not in self._failures)
            with atomic.replacing(real) as partial, partial.open("wb") as file:
                shutil.copymode(real, partial)
                for number in range(1, self._next):
                    file.write(self._spool.get(number) if number in self._gaps else next(kept))
        self._spool.clear()

    def _find_record(self, run: str, items: Iterator[Item], waited: set[int]) -> None:
        """Take from `items` up to the one that a line answers."""
        if not run.startswith(f"{self._settings}-"):
            raise self._refusal("was written with another model, dtype, schema or sampling flag")
        problem = None
        for item in items:
            has_options = run == self._head(item)["run"]
            if has_options or run == self._head(item._replace(options={}))["run"]:
                self._without_options += not has_options
                self.answered, self._next = self.answered + 1, item.number + 1
                return
            problem = problem or f"answers other prompts, from the record at {item.place} on"
            self._gaps.add(item.number)
            self._recover(item, waited)
        raise self._refusal(problem or "answers more records than --prompts holds")

    def _recover(self, item: Item, waited: set[int]) -> None:
        """If an earlier run left its answer waiting, take it from those that are to be dropped."""
        fields = _decode(self._spool.get(item.number)) if item.number in waited else None
        if fields and self._is_answer(fields) and fields["run"] == self._head(item)["run"]:
            waited.remove(item.number)
            self.answered += 1

    def _catch_up(self) -> None:
        while self._next in self._spool:
            self._append(self._spool.get(self._next))
            self._spool.drop(self._next)
            self._next += 1

    def _append(self, data: bytes) -> None:
        self._check_own()
        self._file.write(data)
        self._file.flush()
        self._size += len(data)

    def _check_own(self) -> None:
        with suppress(FileNotFoundError):
            own = os.fstat(self._file.fileno())
            if os.path.samestat(own, self._path.stat()) and own.st_size == self._size:
                return
        raise ForerunError(
            f"{self._path} was moved, replaced or changed while the batch was writing to it. Run "
            "the command again."
        )

    def _head(self, item: Item) -> dict[str, Any]:
        prompt = None if isinstance(item.prompt, ForerunError) else item.prompt
        record = [item.id, prompt, *([item.options] if item.options else [])]
        return {"id": item.id, "run": f"{self._settings}-{digest(record, _DIGITS)}"}

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Each that is not blank, with where it starts."""
        self._file.seek(0)
        while line := self._file.readline(MAX_FILE_BYTES):
            if line.strip():
                yield self._file.tell() - len(line), line

    def _is_answer(self, fields: Mapping[str, Any]) -> bool:
        """Earlier releases wrote no error for JSON that the limit had cut."""
        is_cut = self._has_schema and fields.get("finish_reason") == "length"
        return "error" not in fields and not is_cut

    def _refusal(self, problem: str) -> ForerunError:
        return ForerunError(f"{self._path} {problem}. {_REMEDY}")


def answered_ids(path: Path) -> Iterator[Any]:
    """It yields nothing for a file that cannot be read, which `claim` then explains."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            lines = filter(None, map(_decode, file))
            yield from (fields.get("id") for fields in lines if "error" not in fields)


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
    with atomic.naming(path), file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForerunError(f"Another batch is writing {path}. Give another --out.") from None
        spool = Spool(path)
        if is_new:  # whoever deleted the output wants to start afresh
            spool.clear()
        try:
            yield file
        finally:
            with suppress(FileNotFoundError):
                if is_new and not path.stat().st_size and not spool.path.exists():
                    path.unlink()


def _encode(fields: Mapping[str, Any]) -> bytes:
    """Readable in any language, but for the characters that some readers take for a line's end."""
    text = json.dumps(fields, ensure_ascii=False)
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does


def _decode(line: bytes) -> dict[str, Any] | None:
    """None if it is no whole line of a batch's output."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        fields: dict[str, Any] = json.loads(line)
        if _RUN.fullmatch(fields["run"]):
            return fields
    return None
