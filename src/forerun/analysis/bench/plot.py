"""The figure of `bench --plot`."""

from collections.abc import Mapping, Sequence

import numpy as np

from forerun.analysis.plotting import (
    BLUE,
    GREEN,
    GREY,
    StrPath,
    panels,
    whole_ticks,
)

_MAX_LABEL = 24


def plot_bench(
    path: StrPath, speedup_by_task: Mapping[str, float], acceptance_by_position: Sequence[float]
) -> None:
    """Speed-up by task, and the share of guesses accepted at each position of a draft."""
    timed = {task: gain for task, gain in speedup_by_task.items() if np.isfinite(gain)}
    with panels(path, 2, height=min(max(3.6, 1 + 0.25 * len(timed)), 30)) as (tasks, positions):
        bars = tasks.barh(range(len(timed)), list(timed.values()), color=BLUE)
        tasks.bar_label(bars, fmt="%.2f", padding=3)
        tasks.set_yticks(range(len(timed)), [_label(task) for task in timed])
        tasks.axvline(1, color=GREY, linestyle="--", linewidth=1, zorder=0.9)
        tasks.invert_yaxis()
        tasks.set(title="Speed-up by task", xlabel="times plain decoding")
        tasks.set_xlim(0, 1.15 * max([1, *timed.values()]))
        tasks.grid(visible=False, axis="y")
        depth = range(1, len(acceptance_by_position) + 1)
        positions.bar(depth, acceptance_by_position, color=GREEN)
        positions.set(title="Acceptance by position", xlabel="position in the draft")
        positions.set(ylabel="share accepted", ylim=(0, 1))
        whole_ticks(positions)
        if not depth:
            positions.set(xlim=(0, 1), xticks=[])
            positions.text(0.5, 0.5, "nothing was drafted", ha="center", color=GREY)


def _label(text: str) -> str:
    """A user's name for a task, short and on one line."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
