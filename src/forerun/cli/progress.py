"""How far a long job has come, and how long it has left."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from forerun.cli import console

_REDRAW_S = 0.1
_LOG_S = 30.0


@contextmanager
def progress(
    label: str, total: int, *, done: int = 0, logged: bool = False
) -> Iterator[Callable[[], None]]:
    """A bar on a terminal's stderr. Call what it yields after each of `total` steps.

    It is redrawn only then, so no thread competes with what is being timed. With `logged`, a stderr
    that is no terminal gets a line now and then.
    """
    start, before = monotonic(), done
    interval = _REDRAW_S if console.is_terminal(sys.stderr) else _LOG_S
    due = start

    def step() -> None:
        nonlocal done, due
        done += 1
        if (now := monotonic()) >= due and done < total:
            due, seconds = now + interval, (now - start) / (done - before) * (total - done)
            show(done, f"about {timedelta(seconds=round(seconds))} left")

    with _display(label, total, done, logged) as show:
        yield step


@contextmanager
def _display(
    label: str, total: int, done: int, logged: bool
) -> Iterator[Callable[[int, str], None]]:
    if not console.is_terminal(sys.stderr):
        yield lambda n, left: console.note(f"{n} of {total} {label}, {left}") if logged else None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    name, left = (
        TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[left]")
    )
    with Progress(
        name,
        BarColumn(),
        MofNCompleteColumn(),
        left,
        console=console.console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(console.safe(label), total=total, completed=done, left="")
        yield lambda n, left: bar.update(task, completed=n, left=left, refresh=True)
