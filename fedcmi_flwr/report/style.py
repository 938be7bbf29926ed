"""How the figures look, and the one way in which they draw estimates."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.intervals import Estimate

RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,
    "savefig.dpi": 150,
    "text.parse_math": False,  # a dollar sign in a client's name is not mathematics
}

# Each quantity's label, colour (Okabe and Ito's, which survive colour blindness) and marker.
LOOKS = {
    "train": ("train", "#999999", "s"),
    "val": ("val", "#0072b2", "o"),
    "unseen": ("unseen", "#d55e00", "^"),
    "participation": ("participation gap", "#d55e00", "^"),
    "out_of_sample": ("out-of-sample gap", "#0072b2", "o"),
    "total": ("total gap", "#222222", "o"),
    "sqrt": ("square-root bound", "#009e73", "s"),
    "fast": ("fast-rate bound", "#cc79a7", "D"),
    "chi2": ("chi2 bound", "#009e73", "s"),
    "moment": ("moment bound", "#cc79a7", "D"),
}


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    figure: Figure


def canvas(
    rows: int, columns: int, *, width: float = 3.4, height: float = 2.9, **options: Any
) -> tuple[Figure, NDArray[Any]]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def arrays(estimates: Sequence[Estimate]) -> NDArray[np.float64]:
    """The values, lows and highs, with NaN where undefined."""
    return np.array([(e.value, e.low, e.high) for e in estimates], dtype=float).reshape(-1, 3).T


def draw(
    axes: Axes, x: ArrayLike, estimates: Sequence[Estimate], name: str, **options: Any
) -> None:
    """A quantity with its intervals as error bars."""
    label, color, marker = LOOKS[name]
    value, low, high = arrays(estimates)
    options = {"label": label, "color": color, "marker": marker, **options}
    axes.errorbar(x, value, [value - low, high - value], capsize=2, elinewidth=0.9, **options)


def zero_line(axes: Axes) -> None:
    axes.axhline(0, color="#777777", linewidth=0.7, zorder=1)


def shorten(text: str, most: int = 28) -> str:
    """Keep both ends, since names in one list often differ at only one of them."""
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def first_of(shown: Sized, every: Sized, what: str) -> str:
    """For a caption, where a figure has no room for everything."""
    return f" It shows {len(shown)} of {len(every)} {what}." if len(shown) < len(every) else ""
