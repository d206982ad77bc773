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
    label: str, total: float, *, done: int = 0, logged: bool = False, seconds: float = math.inf
) -> Iterator[Callable[..., None]]:
    """A bar on a terminal's stderr. Call what it yields after each step, with any remarks.

    It is redrawn only then, so no thread competes with what is being timed. With `logged`, a stderr
    that is no terminal gets a line now and then. The job ends after `total` steps or `seconds`.
    """
    on_screen = console.is_terminal(sys.stderr)
    start = due = monotonic()
    done_before = done

    def step(*remarks: str, steps: int = 1) -> None:
        nonlocal done, due
        done += steps
        if (now := monotonic()) < due or done >= total:
            return
        due, spent = now + (_REDRAW_S if on_screen else _LOG_S), now - start
        pace = spent / (done - done_before) if done > done_before and spent else math.inf
        left = min(pace * (total - done), max(seconds - spent, 0))
        count = f"{done}/{total}" if total < math.inf else done
        parts = f"{count} {label}", *remarks, f"about {timedelta(seconds=round(left))} left"
        if on_screen:
            share = max(done / total, spent / seconds if seconds > 0 else 1)
            bar.update(task, completed=share, description=", ".join(parts), refresh=True)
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
            task = stack.enter_context(bar).add_task(label, total=1)
        yield step
