"""The figures of `theory --plot` and `simulate --plot`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun import theory
from forerun.analysis.plotting import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    StrPath,
    panels,
    whole_ticks,
)
from forerun.analysis.theory.simulation import Simulation

_MAX_TOKENS = 20  # more bars than this cannot be told apart


def plot_theory(
    path: StrPath, alphas: Sequence[float], gammas: Sequence[int], cost_ratio: float
) -> None:
    """Tokens a pass and speed-up against α, from 0.1 to 0.95 and out to any of `alphas`."""
    alpha = np.linspace(min(0.1, *alphas), max(0.95, *alphas), 200)
    with panels(path, 2) as (tokens, speed):
        for index, gamma in enumerate(gammas):
            line: dict[str, Any] = {
                "color": COLOURS[index % len(COLOURS)],
                "linestyle": ("-", "--", ":")[index // len(COLOURS) % 3],
                "label": f"γ = {gamma}",
            }
            tokens.plot(alpha, theory.expected_tokens(alpha, gamma), **line)
            speed.plot(alpha, theory.speedup(alpha, gamma, cost_ratio), **line)
        speed.axhline(1, color=GREY, linestyle="--", linewidth=1, label="plain decoding")
        tokens.set(title="Tokens from one target pass", ylabel="expected tokens")
        speed.set(title=f"Speed-up at c = {cost_ratio:g}", ylabel="times plain decoding")
        for axes in (tokens, speed):
            axes.set(xlabel="acceptance rate α", ylim=(0, None))
            axes.legend(loc="upper left")


def plot_simulation(path: StrPath, simulation: Simulation) -> None:
    """Target, draft and output for the likeliest tokens, and the output's error."""
    samples = int(simulation.counts.sum())
    shown = np.argsort(-simulation.target)[:_MAX_TOKENS]
    target, output = simulation.target[shown], simulation.counts[shown] / samples
    rank = np.arange(1, len(shown) + 1)
    with panels(path, 2) as (shares, errors):
        shares.bar(rank - 0.28, target, 0.28, color=BLUE, label="target")
        shares.bar(rank, simulation.draft[shown], 0.28, color=ORANGE, label="draft")
        shares.bar(rank + 0.28, output, 0.28, color=GREEN, label="output")
        shares.set(title=f"{samples:,} tokens, drafted {simulation.gamma} at a time")
        shares.set(ylabel="probability")
        band = 1.96 * np.sqrt(target * (1 - target) / samples)
        errors.bar(rank, 2 * band, 1, bottom=-band, color="#D5D5D5", label="95% sampling band")
        errors.plot(rank, output - target, "o", color=GREEN, markersize=4)
        errors.axhline(0, color=GREY, linewidth=1)
        errors.set(title="Error of the output", ylabel="output − target")
        for axes in (shares, errors):
            axes.set_xlabel(f"token, by rank among {len(simulation.target):,}")
            whole_ticks(axes)
            axes.legend(loc="upper right")
