"""The speed-up on a small edit to a 60-line file, timed over the whole file.

First the prompt holds the file. Then it does not: the model writes a file of its own, and the
prediction is that file with every twelfth line changed.
"""

import argparse
from dataclasses import replace

from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.request import Request
from forerun.runtime import Runtime
from forerun.settings import DEFAULT_MODEL, Settings

FILE = '''\
"""Keeps track of the books that a small library lends."""

from dataclasses import dataclass
from datetime import date, timedelta

LOAN_DAYS = 21
FINE_PER_DAY = 0.25


@dataclass
class Loan:
    title: str
    member: str
    due: date

    def days_late(self, today):
        return max(0, (today - self.due).days)


class Library:
    def __init__(self):
        self.shelf = {}
        self.loans = []

    def add(self, title, copies=1):
        if copies < 1:
            raise ValueError("copies must be positive")
        self.shelf[title] = self.shelf.get(title, 0) + copies

    def lend(self, title, member, today):
        if not self.shelf.get(title):
            raise LookupError(f"no copy of {title} is in")
        self.shelf[title] -= 1
        loan = Loan(title, member, today + timedelta(days=LOAN_DAYS))
        self.loans.append(loan)
        return loan

    def take_back(self, loan, today):
        self.loans.remove(loan)
        self.shelf[loan.title] += 1
        return loan.days_late(today) * FINE_PER_DAY

    def overdue(self, today):
        late = [loan for loan in self.loans if loan.days_late(today)]
        return sorted(late, key=lambda loan: loan.due)

    def report(self, today):
        lines = []
        for loan in self.overdue(today):
            days = loan.days_late(today)
            lines.append(f"{loan.member}: {loan.title}, {days} days late")
        return "\\n".join(lines)


if __name__ == "__main__":
    library = Library()
    library.add("Tide Tables", copies=2)
    first = library.lend("Tide Tables", "member 17", date(2024, 3, 1))
    print(library.report(date(2024, 4, 1)))
    print(library.take_back(first, date(2024, 4, 2)))
'''
REWRITE = f"```python\n{FILE}```\nRename `shelf` to `stock`. Reply with the whole file."
WRITE = "Write a Python module with classes for bank accounts, transfers and monthly statements."


def compare(runtime: Runtime, label: str, request: Request) -> None:
    runtime.forget()
    plain = runtime.finish(replace(request, gamma=0)).reply
    runtime.forget()
    drafted = runtime.finish(request).reply
    assert plain and drafted
    stats = drafted.stats
    print(
        f"{label}: {len(plain.text.splitlines())} lines, {stats.completion_tokens} tokens, "
        f"{plain.stats.decode_s / stats.decode_s:.2f} times plain, "
        f"{(stats.completion_tokens - 1) / stats.target_passes:.1f} tokens a pass, "
        f"same text: {plain.text == drafted.text}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    with load_runtime(Settings(model=args.model, dtype=args.dtype)) as runtime:
        options = Options(max_tokens=700)
        compare(runtime, "file in the prompt", runtime.prepare(REWRITE, options))
        written = runtime.finish(runtime.prepare(WRITE, options)).reply
        assert written
        lines = written.text.splitlines(keepends=True)
        lines[11::12] = ["        total = previous_value + 1\n"] * len(lines[11::12])
        options = replace(options, prediction="".join(lines))
        compare(runtime, "file as a prediction", runtime.prepare(WRITE, options))


if __name__ == "__main__":
    main()
