"""The figures of `--plot`. matplotlib is imported on first use, and never opens a window."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from forerun import theory
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from forerun.analysis.distribution import Position
    from forerun.analysis.simulation import Simulation

StrPath = str | os.PathLike[str]

_FORMATS = (".png", ".svg")
_MAX_TOKENS = 20  # more bars than this cannot be told apart
_MAX_LABEL = 24
# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
_BLUE, _ORANGE, _GREEN = _COLOURS[:3]
_GREY = "#777777"
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "svg.fonttype": "none",  # the viewer's fonts cover scripts that matplotlib's do not
    "text.parse_math": False,  # labels may be a user's text
    "text.usetex": False,
}


def check_plot_path(path: StrPath) -> None:
    """Refuse, before any long work, a plot that could not be written."""
    file = Path(path)
    if file.suffix.lower() not in _FORMATS:
        raise ForerunError(f"cannot plot to {file}: give a file name that ends in .png or .svg")
    if not file.parent.is_dir():
        raise ForerunError(f"cannot plot to {file}: create the folder {file.parent} first")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ForerunError(f"cannot plot to {file}: it is not a writable file; choose another")
    if find_spec("matplotlib") is None:
        raise ForerunError('--plot needs matplotlib: run pip install ".[analysis]" in the checkout')


def plot_theory(
    path: StrPath, alphas: Sequence[float], gammas: Sequence[int], cost_ratio: float
) -> None:
    """Tokens a pass and speed-up against α, from 0.1 to 0.95 and out to any of `alphas`."""
    alpha = np.linspace(min(0.1, *alphas), max(0.95, *alphas), 200)
    with _panels(path, 2) as (tokens, speed):
        for index, gamma in enumerate(gammas):
            line: dict[str, Any] = {
                "color": _COLOURS[index % len(_COLOURS)],
                "linestyle": ("-", "--", ":")[index // len(_COLOURS) % 3],
                "label": f"γ = {gamma}",
            }
            tokens.plot(alpha, theory.expected_tokens(alpha, gamma), **line)
            speed.plot(alpha, theory.speedup(alpha, gamma, cost_ratio), **line)
        speed.axhline(1, color=_GREY, linestyle="--", linewidth=1, label="plain decoding")
        tokens.set(title="Tokens from one target pass", ylabel="expected tokens")
        speed.set(title=f"Speed-up at c = {cost_ratio:g}", ylabel="times plain decoding")
        for axes in (tokens, speed):
            axes.set(xlabel="acceptance rate α", ylim=(0, None))
            axes.legend(loc="upper left")


def plot_simulation(path: StrPath, simulation: "Simulation") -> None:
    """Target, draft and output for the likeliest tokens, and the output's error."""
    samples = int(simulation.counts.sum())
    shown = np.argsort(-simulation.target)[:_MAX_TOKENS]
    target, output = simulation.target[shown], simulation.counts[shown] / samples
    rank = np.arange(1, len(shown) + 1)
    with _panels(path, 2) as (shares, errors):
        shares.bar(rank - 0.28, target, 0.28, color=_BLUE, label="target")
        shares.bar(rank, simulation.draft[shown], 0.28, color=_ORANGE, label="draft")
        shares.bar(rank + 0.28, output, 0.28, color=_GREEN, label="output")
        shares.set(title=f"{samples:,} tokens, drafted {simulation.gamma} at a time")
        shares.set(ylabel="probability")
        band = 1.96 * np.sqrt(target * (1 - target) / samples)
        errors.bar(rank, 2 * band, 1, bottom=-band, color="#D5D5D5", label="95% sampling band")
        errors.plot(rank, output - target, "o", color=_GREEN, markersize=4)
        errors.axhline(0, color=_GREY, linewidth=1)
        errors.set(title="Error of the output", ylabel="output − target")
        for axes in (shares, errors):
            axes.set_xlabel(f"token, by rank among {len(simulation.target):,}")
            _whole_ticks(axes)
            axes.legend(loc="upper right")


def plot_verification(path: StrPath, positions: Sequence["Position"]) -> None:
    """Each cell's count against the target's expectation, and its error in standard deviations."""
    with _panels(path, 2) as (counts, errors):
        errors.axhspan(-1.96, 1.96, color="#E2E2E2", label="95% sampling band")
        for position, colour, marker in zip(positions, _COLOURS, "osD^", strict=False):
            cells = position.cells
            seen = np.array([count for group in cells for count in group.counts])
            probs = np.array([prob for group in cells for prob in group.probs])
            expected = probs * [group.draws for group in cells for _ in group.probs]
            deviation = np.sqrt(np.maximum(expected * (1 - probs), 1))
            dots: dict[str, Any] = {"color": colour, "marker": marker, "s": 16, "alpha": 0.8}
            counts.scatter(expected, seen, label=f"position {position.position}", **dots)
            errors.scatter(expected, (seen - expected) / deviation, **dots)
        top = 1.5 * max(counts.dataLim.x1, counts.dataLim.y1, 10)
        counts.plot([0, top], [0, top], color=_GREY, linewidth=1, zorder=0.9)
        counts.set_yscale("symlog", linthresh=10)
        counts.set(title="Unseeded samples against the target", ylabel="count", ylim=(-1, top))
        errors.set(title="Error of each count", ylabel="standard deviations")
        errors.margins(y=0.2)
        for axes in (counts, errors):
            axes.set_xscale("symlog", linthresh=10)
            axes.set(xlabel="count expected of a token after one prefix", xlim=(-1, top))
            axes.legend(loc="upper left")
        for axis in (counts.xaxis, counts.yaxis, errors.xaxis):
            axis.set_major_formatter("{x:g}")


def plot_bench(
    path: StrPath, speedup_by_task: Mapping[str, float], acceptance_by_position: Sequence[float]
) -> None:
    """Speed-up by task, and the share of guesses accepted at each position of a draft."""
    timed = {task: gain for task, gain in speedup_by_task.items() if np.isfinite(gain)}
    with _panels(path, 2, height=min(max(3.6, 1 + 0.25 * len(timed)), 30)) as (tasks, positions):
        bars = tasks.barh(range(len(timed)), list(timed.values()), color=_BLUE)
        tasks.bar_label(bars, fmt="%.2f", padding=3)
        tasks.set_yticks(range(len(timed)), [_label(task) for task in timed])
        tasks.axvline(1, color=_GREY, linestyle="--", linewidth=1, zorder=0.9)
        tasks.invert_yaxis()
        tasks.set(title="Speed-up by task", xlabel="times plain decoding")
        tasks.set_xlim(0, 1.15 * max([1, *timed.values()]))
        tasks.grid(visible=False, axis="y")
        depth = range(1, len(acceptance_by_position) + 1)
        positions.bar(depth, acceptance_by_position, color=_GREEN)
        positions.set(title="Acceptance by position", xlabel="position in the draft")
        positions.set(ylabel="share accepted", ylim=(0, 1))
        _whole_ticks(positions)
        if not depth:
            positions.set(xlim=(0, 1), xticks=[])
            positions.text(0.5, 0.5, "nothing was drafted", ha="center", color=_GREY)


@contextmanager
def _panels(path: StrPath, count: int, height: float = 3.6) -> Iterator[Sequence["Axes"]]:
    """Panels side by side, saved once they are drawn."""
    check_plot_path(path)
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.6 * count, height), layout="constrained")
        yield list(figure.subplots(1, count))
        kind = Path(path).suffix[1:].lower()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Glyph")
            try:
                figure.savefig(path, dpi=100, format=kind)
            except OSError as error:
                raise ForerunError(f"cannot plot to {path}: {error.strerror}") from error
    if kind == "png" and any("Glyph" in str(warning.message) for warning in caught):
        logging.getLogger("forerun").warning(
            "the plot's font lacks some characters; plot to an .svg file to keep them"
        )


def _whole_ticks(axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xmargin(0.01)
    axes.grid(visible=False, axis="x")


def _label(text: str) -> str:
    """A user's name for a task, short and on one line."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
