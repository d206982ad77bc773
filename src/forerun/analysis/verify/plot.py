"""The figure of `verify --plot`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun.analysis.plotting import (
    COLOURS,
    GREY,
    StrPath,
    panels,
)
from forerun.analysis.verify.distribution import Position


def plot_verification(path: StrPath, positions: Sequence[Position]) -> None:
    """Each cell's count against the target's expectation, and its error in standard deviations."""
    with panels(path, 2) as (counts, errors):
        errors.axhspan(-1.96, 1.96, color="#E2E2E2", label="95% sampling band")
        for position, colour, marker in zip(positions, COLOURS, "osD^", strict=False):
            cells = position.cells
            seen = np.array([count for group in cells for count in group.counts])
            probs = np.array([prob for group in cells for prob in group.probs])
            expected = probs * [group.draws for group in cells for _ in group.probs]
            deviation = np.sqrt(np.maximum(expected * (1 - probs), 1))
            dots: dict[str, Any] = {"color": colour, "marker": marker, "s": 16, "alpha": 0.8}
            counts.scatter(expected, seen, label=f"position {position.position}", **dots)
            errors.scatter(expected, (seen - expected) / deviation, **dots)
        top = 1.5 * max(counts.dataLim.x1, counts.dataLim.y1, 10)
        counts.plot([0, top], [0, top], color=GREY, linewidth=1, zorder=0.9)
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
