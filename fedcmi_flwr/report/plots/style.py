"""How the figures look, and the one way in which they draw estimates."""

import functools
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.errors import printable

DEFAULT_FONT = "DejaVu Sans"  # it comes with matplotlib, so figures look alike everywhere
WIDTH = 6.75  # inches: the text of a paper in two columns
NARROWEST = 1.6  # a panel's least width, below which panels are stacked

RC: dict[Any, Any] = {
    "font.family": [DEFAULT_FONT],
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.handlelength": 2.6,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.3,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.8,
    "savefig.dpi": 220,
    "svg.hashsalt": "fedcmi",  # so that the same figure is the same file
    "text.parse_math": False,  # a dollar sign in a client's name is not mathematics
}

# Colours are Okabe and Ito's, which survive colour blindness. Whatever shares a panel also differs
# in its marker and its line, for print in grey.
DASHED, DOTTED, DASH_DOT = (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2))
LOOKS = {
    "train": ("train", "#888888", "s"),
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
TITLES = {
    "train": "Training records",
    "val": "Held-out records",
    "unseen": "Unseen clients",
    "participation": "Participation gap",
    "out_of_sample": "Out-of-sample gap",
}
GUIDE: dict[str, Any] = {"color": "#777777", "linewidth": 0.7, "zorder": 1}  # a line of reference
LINES = {"train": DOTTED, "fast": DASH_DOT, "moment": DASH_DOT}
LINES |= dict.fromkeys(("val", "out_of_sample", "sqrt", "chi2"), DASHED)
# For a study's series, such as its methods.
SERIES: list[dict[str, Any]] = [
    {"color": "#222222", "marker": "o", "linestyle": "-"},
    {"color": "#e69f00", "marker": "s", "linestyle": DASHED},
    {"color": "#0072b2", "marker": "^", "linestyle": DOTTED},
    {"color": "#009e73", "marker": "D", "linestyle": DASH_DOT},
    {"color": "#cc79a7", "marker": "v", "linestyle": "-"},
    {"color": "#d55e00", "marker": "o", "linestyle": DASHED, "mfc": "white"},
    {"color": "#56b4e9", "marker": "s", "linestyle": DASH_DOT, "mfc": "white"},
    {"color": "#888888", "marker": "x", "linestyle": DOTTED},
]


class PaperFigure(Figure):
    """A figure that embeds its fonts whatever the rcParams of whoever saves it."""

    font_type = 42  # TrueType, as publishers ask

    def savefig(self, *arguments: Any, **options: Any) -> None:
        fonts: dict[Any, Any] = {"pdf.fonttype": self.font_type, "ps.fonttype": self.font_type}
        with matplotlib.rc_context(fonts), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # `apply_fonts` has said so
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """For a notebook that has not imported pyplot."""
        self.savefig(png := io.BytesIO(), format="png", dpi=130)
        return png.getvalue()


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    figure: PaperFigure


@contextmanager
def paper(width: float = WIDTH) -> Iterator[None]:
    """Make figures of this width, in our style. The caller's rcParams come back afterwards."""
    with matplotlib.style.context(["default", RC, {"figure.figsize": (width, width)}]):
        yield


def text_width() -> float:
    return float(matplotlib.rcParams["figure.figsize"][0])


def canvas(
    rows: int,
    columns: int,
    *,
    height: float = 2.1,
    widest: float = np.inf,
    stack: bool = True,
    sharey: bool | str = False,
) -> tuple[PaperFigure, NDArray[Any]]:
    """Make a grid of panels that fills the width, with each at most `widest` inches.

    Where they do not fit side by side they are stacked, and still come as [rows, columns].
    """
    across = 1 if stack and text_width() / columns < NARROWEST else columns
    down = rows * columns // across
    size = min(text_width(), widest * across), down * height * (0.8 if across < columns else 1)
    figure = PaperFigure(size, layout="constrained")
    grid = figure.subplots(down, across, squeeze=False).reshape(rows, columns)
    for (_, column), axes in np.ndenumerate(grid):
        axes.tick_params(labelsize=RC["xtick.labelsize"])  # or the saver's rcParams space the ticks
        if sharey and axes is not (first := grid[0, column if sharey == "col" else 0]):
            axes.sharey(first)
            axes.tick_params(labelleft=across == 1 or sharey == "col" or column == 0)
    return figure, grid


def is_stacked(grid: NDArray[Any]) -> bool:
    return grid.shape[-1] > 1 and grid.flat[0].get_gridspec().ncols == 1


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend above the panels, in as many columns as fit."""
    room = figure.get_figwidth() - 0.1
    labels = [shorten(label, int((room - 0.45) / 0.062)) for label in labels]
    wide_letters = [sum(letter > "\u2e7f" for letter in label) for label in labels]
    widths = 0.45 + 0.058 * (np.array(list(map(len, labels))) + wide_letters)
    for rows in range(1, len(labels) + 1):
        columns = np.array_split(widths, -(-len(labels) // rows))
        if sum(map(max, columns)) <= room:
            break
    # matplotlib leaves out a label that starts with an underscore, so the texts are set after.
    made = figure.legend(
        handles, ["-"] * len(labels), loc="outside upper center", ncols=len(columns)
    )
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(figure.get_figheight() + 0.13 * rows)


def apply_fonts(figure: PaperFigure) -> str:
    """Give every text the fonts that have its characters, and return those that none has."""
    texts, families = figure.findobj(Text), [DEFAULT_FONT]
    letters = {letter for text in texts for letter in text.get_text()} - {"\n"}
    missing = letters - _covered(DEFAULT_FONT, letters)
    while missing:
        covers = {family: _covered(family, missing) for family in _installed_families()}
        best = max(covers, key=lambda family: (len(covers[family]), "Sans" in family))
        if not covers[best]:
            break
        families.append(best)
        missing -= covers[best]
        figure.font_type = 3  # another font may have no TrueType outlines to embed
    for text in texts:
        text.set_fontfamily(families)
        text.set_parse_math("$" not in text.get_text())  # so that its user may put a formula there
    return "".join(sorted(missing))


def _covered(family: str, letters: set[str]) -> set[str]:
    try:
        file = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):  # removed since matplotlib listed it, or only bitmaps
        return set()
    return {letter for letter in letters if font.get_char_index(ord(letter))}


@functools.cache
def _installed_families() -> list[str]:
    """Return the upright fonts for text, with those installed since matplotlib made its list."""
    manager = font_manager.fontManager
    for file in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):
            manager.addfont(file)
    # Last Resort has every character, as a box. cm and STIX fonts are for formulae.
    unfit = "Last Resort", "LastResort", ".", "cm", "STIXNonUni"
    fonts = (font for font in manager.ttflist if (font.style, font.weight) == ("normal", 400))
    return sorted({font.name for font in fonts if not font.name.startswith(unfit)})


def as_arrays(estimates: Sequence[Estimate]) -> NDArray[np.float64]:
    """Return the values, lows and highs, with NaN where undefined."""
    return np.array([(e.value, e.low, e.high) for e in estimates], dtype=float).reshape(-1, 3).T


def draw(
    axes: Axes, x: ArrayLike, estimates: Sequence[Estimate], name: str, **options: Any
) -> None:
    """Draw a quantity with its intervals as error bars."""
    label, color, marker = LOOKS[name]
    options = {"label": label, "color": color, "marker": marker, **options}
    options.setdefault("linestyle", LINES.get(name, "-"))
    with_bars(axes, x, estimates, **options)


def with_bars(axes: Axes, x: ArrayLike, estimates: Sequence[Estimate], **look: Any) -> Any:
    value, low, high = as_arrays(estimates)
    sides = np.maximum([value - low, high - value], 0)
    return axes.errorbar(x, value, sides, capsize=1.5, elinewidth=0.7, capthick=0.7, **look)


def zero_line(axes: Axes) -> None:
    axes.axhline(0, **GUIDE)


def as_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Give a panel one labelled row for each label, the first on top."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.yaxis.grid(False)
    axes.xaxis.grid(True)


def label_axes(row: NDArray[Any], x_label: str, y_label: str) -> None:
    """Label a row of panels on their outer edges, which differ if the panels are stacked."""
    for axes in row[-1:] if is_stacked(row) else row:
        axes.set_xlabel(x_label)
    for axes in row if is_stacked(row) else row[:1]:
        axes.set_ylabel(y_label)


def shorten(text: str, most: int = 28) -> str:
    """Cut the middle out of a long name, since names often differ at only one end."""
    text = printable(text, lines=False)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def wrap(text: str, width: int) -> str:
    """Break each line of a label in at most three, so that little of it is cut."""
    lines = (shorten(line, 3 * width - 12) for line in text.split("\n"))
    joined = (line.replace(" = ", "\xa0=\xa0") for line in lines)  # a key stays with its value
    return "\n".join(textwrap.fill(line, width) for line in joined).replace("\xa0", " ")


def first_of(shown: Sized, every: Sized, what: str) -> str:
    """Return a sentence for the caption, if a figure has no room for everything."""
    return f" It shows {len(shown)} of {len(every)} {what}." if len(shown) < len(every) else ""
