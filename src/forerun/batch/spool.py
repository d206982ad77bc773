"""Lines of a batch's output that are finished, and wait for an earlier record's.

They wait in a hidden file beside the output, each behind its record's number and a tab, so that a
kill loses none of them.
"""

from pathlib import Path

from forerun.atomic import naming


class Spool:
    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f".{out.name[:200]}.waiting")
        self._offsets: dict[int, int] = {}  # of each line, by its record's number

    def __contains__(self, number: int) -> bool:
        return number in self._offsets

    def recover(self) -> set[int]:
        """Take up the whole lines that an earlier run left, and return their records' numbers."""
        if not self.path.exists():
            return set()
        end = 0
        with naming(self.path), self.path.open("r+b") as file:
            for entry in file:
                number, _, line = entry.partition(b"\t")
                if not (number.isdigit() and line.endswith(b"}\n")):
                    break
                end += len(entry)
                self._offsets[int(number)] = end - len(line)
            file.truncate(end)
        return set(self._offsets)

    def put(self, number: int, line: bytes) -> None:
        with naming(self.path), self.path.open("ab") as file:
            file.write(b"%d\t" % number + line)
            self._offsets[number] = file.tell() - len(line)

    def get(self, number: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self._offsets[number])
            return file.readline()

    def drop(self, number: int) -> None:
        del self._offsets[number]
        if not self._offsets:
            self.clear()

    def clear(self) -> None:
        self._offsets.clear()
        self.path.unlink(missing_ok=True)
