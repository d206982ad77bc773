"""The figures of `--plot`. matplotlib is imported on first use, and never opens a window."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from forerun import theory
from forerun.analysis.fit import Cells
from forerun.analysis.simulation import Simulation
from forerun.atomic import naming
from forerun.errors import ForerunError, log

_STYLE: dict[str, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the viewer's fonts cover scripts that matplotlib's do not
    "text.parse_math": False,  # labels may be a user's text
    "text.usetex": False,
}
_GUIDE = {"color": "grey", "linestyle": "--", "linewidth": 1, "zorder": 0.9}
_BAND = {"color": "gainsboro", "label": "95% sampling band"}
_MAX_TOKENS = 20  # more bars than this cannot be told apart
_MAX_LABEL = 24


def check_path(file: Path | None) -> Path | None:
    """Refuse, before any long work, a plot that could not be written."""
    if file is None:
        return None
    if file.suffix.lower() not in (".png", ".svg"):
        raise ForerunError(f"cannot plot to {file}: give a file name that ends in .png or .svg")
    if not file.parent.is_dir():
        raise ForerunError(f"cannot plot to {file}: create the folder {file.parent} first")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ForerunError(f"cannot plot to {file}: it is not a writable file; choose another")
    if find_spec("matplotlib") is None:
        raise ForerunError('--plot needs matplotlib: run pip install ".[analysis]" in the checkout')
    return file


_HELP = "Also draw the results in this PNG or SVG file. Needs the analysis extra."
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help=_HELP, callback=check_path)]


@contextmanager
def _two_panels(file: Path, height: float = 3.6) -> Iterator[Any]:
    """Side by side, and saved once they are drawn."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["seaborn-v0_8-colorblind", _STYLE]):
        figure = Figure(figsize=(9.2, height), layout="constrained")
        yield figure.subplots(1, 2)
        for axes in figure.axes:
            if any(axes.get_legend_handles_labels()):
                axes.legend()
        with warnings.catch_warnings(record=True) as caught, naming(file):
            warnings.filterwarnings("always", "Glyph")
            figure.savefig(file, dpi=100)
    if file.suffix.lower() == ".png" and any("Glyph" in str(each.message) for each in caught):
        log.warning("the plot's font lacks some characters; plot to an .svg file to keep them")


def plot_theory(file: Path, alphas: Sequence[float], gammas: Sequence[int], cost: float) -> None:
    """Tokens a pass and speed-up against α, from 0.1 to 0.95 and out to any of `alphas`."""
    alpha = np.linspace(min(0.1, *alphas), max(0.95, *alphas), 200)
    with _two_panels(file) as (tokens, speed):
        for gamma in gammas:
            tokens.plot(alpha, theory.expected_tokens(alpha, gamma), label=f"γ = {gamma}")
            speed.plot(alpha, theory.speedup(alpha, gamma, cost))
        speed.axhline(1, label="plain decoding", **_GUIDE)
        tokens.set(title="Tokens from one target pass", ylabel="expected tokens")
        speed.set(title=f"Speed-up at c = {cost:g}", ylabel="times plain decoding")
        for axes in (tokens, speed):
            axes.set(xlabel="acceptance rate α", ylim=(0, None))


def plot_simulation(file: Path, result: Simulation) -> None:
    """Target, draft and output for the likeliest tokens, and the output's error."""
    samples = int(result.counts.sum())
    shown = np.argsort(-result.target)[:_MAX_TOKENS]
    target, output = result.target[shown], result.counts[shown] / samples
    rank = np.arange(1, len(shown) + 1)
    with _two_panels(file) as (shares, errors):
        shares.bar(rank - 0.28, target, 0.28, label="target")
        shares.bar(rank, result.draft[shown], 0.28, label="draft")
        shares.bar(rank + 0.28, output, 0.28, label="output")
        shares.set(title=f"{samples:,} tokens", ylabel="probability")
        band = 1.96 * np.sqrt(target * (1 - target) / samples)
        errors.bar(rank, 2 * band, 1, bottom=-band, **_BAND)
        errors.plot(rank, output - target, "o", markersize=4)
        errors.set(title="Error of the output", ylabel="output − target")
        for axes in (shares, errors):
            axes.set(xlabel=f"token, by rank among {len(result.target):,}", xticks=rank[::2])


def plot_verification(file: Path, cells_by_position: Sequence[Sequence[Cells]]) -> None:
    """Each cell's count against the target's expectation, and its error in standard deviations."""
    with _two_panels(file) as (counts, errors):
        errors.axhspan(-1.96, 1.96, **_BAND)
        for position, groups in enumerate(cells_by_position, 1):
            seen = np.array([count for group in groups for count in group.counts])
            probs = np.array([prob for group in groups for prob in group.probs])
            expected = probs * [group.draws for group in groups for _ in group.probs]
            deviation = np.sqrt(np.maximum(expected * (1 - probs), 1))
            counts.scatter(expected, seen, s=16, label=f"position {position}")
            errors.scatter(expected, (seen - expected) / deviation, s=16)
        top = 1.5 * max(counts.dataLim.x1, counts.dataLim.y1, 10)
        counts.plot([0, top], [0, top], **_GUIDE)
        counts.set_yscale("symlog", linthresh=10)
        counts.set(title="Unseeded samples against the target", ylabel="count", ylim=(-1, top))
        errors.set(title="Error of each count", ylabel="standard deviations")
        for axes in (counts, errors):
            axes.set_xscale("symlog", linthresh=10)
            axes.set(xlabel="count expected of a token after one prefix", xlim=(-1, top))
        for axis in (counts.xaxis, counts.yaxis, errors.xaxis):
            axis.set_major_formatter("{x:g}")


def plot_bench(file: Path, speedups: Mapping[str, float], acceptance: Sequence[float]) -> None:
    """Speed-up by task, and the share of guesses accepted at each position of a draft."""
    with _two_panels(file, min(max(3.6, 1 + 0.25 * len(speedups)), 30)) as (tasks, positions):
        rows = range(len(speedups))
        tasks.bar_label(tasks.barh(rows, list(speedups.values())), fmt="%.2f", padding=3)
        tasks.set_yticks(rows, map(_label, speedups))
        tasks.axvline(1, **_GUIDE)
        tasks.invert_yaxis()
        tasks.set(title="Speed-up by task", xlabel="times plain decoding", xmargin=0.15)
        positions.bar(range(1, len(acceptance) + 1), acceptance)
        positions.locator_params("x", integer=True, min_n_ticks=1)
        positions.set(title="Acceptance by position" if acceptance else "Nothing was drafted")
        positions.set(xlabel="position in the draft", ylabel="share accepted", ylim=(0, 1))


def _label(text: str) -> str:
    """A user's name for a task, short and on one line."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
