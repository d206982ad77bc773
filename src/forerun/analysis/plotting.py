"""What every `--plot` shares. matplotlib is imported on first use, and never opens a window."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

StrPath = str | os.PathLike[str]

_FORMATS = (".png", ".svg")
# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
BLUE, ORANGE, GREEN = COLOURS[:3]
GREY = "#777777"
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


@contextmanager
def panels(path: StrPath, count: int, height: float = 3.6) -> Iterator[Sequence["Axes"]]:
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


def whole_ticks(axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xmargin(0.01)
    axes.grid(visible=False, axis="x")
