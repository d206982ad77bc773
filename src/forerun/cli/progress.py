"""How far a long job has come, and how long it has left."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from time import monotonic

from forerun.cli import console

_REDRAW_S = 0.1
_LOG_S = 30.0


@contextmanager
def progress(
    label: str, total: int, *, done: int = 0, logged: bool = False, seconds: float = math.inf
) -> Iterator[Callable[..., None]]:
    """A bar on a terminal's stderr. Call what it yields after each step, with any remarks.

    It is redrawn only then, so no thread competes with what is being timed. With `logged`, a stderr
    that is no terminal gets a line now and then. The job ends after `total` steps or `seconds`.
    """
    on_screen = console.is_terminal(sys.stderr)
    start = due = monotonic()
    done_before = done

    def step(*remarks: str) -> None:
        nonlocal done, due
        done += 1
        if (now := monotonic()) < due or done >= total:
            return
        due, spent = now + (_REDRAW_S if on_screen else _LOG_S), now - start
        left = min(spent / (done - done_before) * (total - done), max(seconds - spent, 0))
        parts = f"{done}/{total} {label}", *remarks, f"about {timedelta(seconds=round(left))} left"
        if on_screen:
            bar.update(task, completed=done, description=", ".join(parts), refresh=True)
        elif logged:
            console.note(", ".join(parts))

    with ExitStack() as stack:
        if on_screen:
            from rich.progress import BarColumn, Progress

            bar = Progress(
                BarColumn(20),
                "{task.description}",
                console=console.console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            task = stack.enter_context(bar).add_task(label, total=total, completed=done)
        yield step
