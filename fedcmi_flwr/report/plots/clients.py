"""Figures of the clients themselves: their losses, their labels and their records."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fedcmi_flwr.ledger import Facts, Manifest
from fedcmi_flwr.report.formatting import loss_name
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import LOOKS, SERIES, Plot, first_of, shorten
from fedcmi_flwr.results.objects import Analysis, PointResult

# (point, record ids) -> those records as [m, channels, height, width], uint8 or float
Images = Callable[[int, Sequence[int]], NDArray[Any]]
MOST_PREVIEWS = 5
MOST_POINTS, MOST_PAIRED, MOST_NAMED_LABELS, MOST_EXPOSED = 16, 12, 20, 16
HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx")
RAW = "records"  # starts the name of each figure that shows raw records
SIDES = {"val": "participating clients", "unseen": "unseen clients"}


def loss_plots(analysis: Analysis) -> Iterator[Plot]:
    """Draw how the clients' losses spread, and how each client's changes by taking part."""
    yield from _spread(analysis)
    yield from _both_roles(analysis)


def label_plots(analysis: Analysis, manifest: Manifest, images: Images | None) -> Iterator[Plot]:
    """Draw the labels of each kind of client, which K and n do not change."""
    kinds: dict[str, tuple[PointResult, Facts]] = {}
    for point, entry in zip(analysis.points, manifest.points, strict=True):
        population = entry.study["population"] | {"clients": 0, "samples": 0}
        kinds.setdefault(repr((entry.facts.data_hash, population)), (point, entry.facts))
    for point, facts in list(kinds.values())[:MOST_PREVIEWS]:
        yield from _label_mix(point, facts, images)


def most_exposed(analysis: Analysis, images: Images) -> Iterator[Plot]:
    """Show the images of each audit's most exposed records."""
    across = 8 if style.text_width() > 5.5 else 4
    for point in analysis.points:
        if not point.audit:
            continue
        top = point.audit.records.head(MOST_EXPOSED)
        figure, grid = style.canvas(
            MOST_EXPOSED // across, across, widest=1, height=1.1, stack=False
        )
        for axes in grid.flat:
            axes.set_axis_off()
        pixels = images(point.point, top.record.tolist())
        for axes, image, row in zip(grid.flat, pixels, top.itertuples(), strict=False):
            _mosaic(axes, [image[None]])
            axes.set_title(f"record {row.record}\nAUC {row.auc:.2f}", fontsize=7, loc="center")
        caption = f"The most exposed records, at {point.label}."
        yield Plot(f"{RAW}-exposed-{point.point}", caption, figure)


def _spread(analysis: Analysis) -> Iterator[Plot]:
    every = [point for point in analysis.points if point.runs]
    if not (points := every[:MOST_POINTS]):
        return
    figure, ((axes,),) = style.canvas(1, 1, widest=5.5, height=0.7 + 0.3 * len(points))
    handles = []
    for offset, role in zip((-0.17, 0.17), SIDES, strict=True):
        y, color = np.arange(len(points)) + offset, LOOKS[role][1]
        ranks = [[estimate.value for estimate in p.percentiles[role].values()] for p in points]
        least, low, median, high, most = np.array(ranks, dtype=float).T
        axes.hlines(y, least, most, color=color, linewidth=1)
        axes.hlines(y, low, high, color=color, linewidth=5)
        handles += axes.plot(median, y, LOOKS[role][2], color=color, mfc="white", markersize=5)
    style.as_rows(axes, [shorten(point.label, int(7 * style.text_width())) for point in points])
    axes.set_xlabel(f"a client's held-out {shorten(loss_name(points), 40)}")
    style.legend(figure, handles, list(SIDES.values()))
    caption = "The median client, the middle half and the middle 90%."
    if any(point.unweighted for point in points):
        caption += (
            " A participant is scored on fewer records than an unseen client, which can widen "
            "their spread."
        )
    yield Plot("clients", caption + first_of(points, every, "points"), figure)


def _both_roles(analysis: Analysis) -> Iterator[Plot]:
    shown = []
    for point in analysis.points:
        by_role = point.client_table().set_index(["client", "role"]).mean_loss.unstack()
        losses = by_role.reindex(columns=[*SIDES]).dropna()
        if len(losses):
            shown.append((point, losses))
        if len(shown) == MOST_PAIRED:
            break
    if not shown:
        return
    rows = math.ceil(len(shown) / 4)
    columns = math.ceil(len(shown) / rows)
    figure, grid = style.canvas(
        rows, columns, widest=2.8, height=2.4 if columns < 4 else 2, sharey=True
    )
    row = grid.ravel()[: len(shown)]
    for axes in grid.ravel()[len(shown) :]:
        axes.remove()
    for axes, (point, losses) in zip(row, shown, strict=True):
        size, color = 24 if len(losses) < 30 else 7, LOOKS["unseen"][1]
        dots = axes.scatter(losses.val, losses.unseen, size, color, alpha=0.5, linewidths=0)
        dots.set_rasterized(len(losses) > 5000)  # or the PDF grows by megabytes
        axes.axline((losses.val.mean(),) * 2, slope=1, **style.GUIDE)
        axes.set(title=style.wrap(point.label, 24), xlabel="when it took part")
    ends = [end for axes in row for end in (*axes.get_xlim(), *axes.get_ylim())]
    for axes in row:
        axes.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
    for axes in grid[:, 0]:
        axes.set_ylabel(f"{shorten(loss_name(p for p, _ in shown))} when it did not")
    caption = "Each dot is a client's held-out loss."
    if side := {"lowest": "Above", "highest": "Below"}.get(shown[0][0].best):
        caption += f" {side} the line, it gains from taking part."
    yield Plot("clients-paired", caption + first_of(shown, analysis.points, "points"), figure)


def _label_mix(point: PointResult, facts: Facts, images: Images | None) -> Iterator[Plot]:
    """Draw the previewed clients' labels, and with `images` a few of their records."""
    preview, classes = facts.preview, facts.classes
    if not (preview and classes):
        return
    counts = np.array([client["labels"] for client in preview])
    shares = counts / counts.sum(axis=1, keepdims=True)
    columns = 2 if images else 1
    figure, (axes,) = style.canvas(1, columns, widest=5.5, height=0.6 + 0.2 * len(preview))
    palette, bars = [look["color"] for look in SERIES[1:]], {}
    starts = shares.cumsum(axis=1) - shares
    for label in np.flatnonzero(shares.any(axis=0)):
        y = np.flatnonzero(shares[:, label])
        look = {"color": palette[label % len(palette)], "hatch": HATCHES[label % len(HATCHES)]}
        look |= {"edgecolor": "white", "linewidth": 0.5}
        bars[label] = axes[0].barh(y, shares[y, label], 0.8, starts[y, label], **look)
    axes[0].set_yticks(range(len(preview)), [shorten(str(client["client"])) for client in preview])
    axes[0].set(xlim=(0, 1), ylim=(len(preview) - 0.5, -0.5), xlabel="share of its records")
    axes[0].set_ylabel("client")
    axes[0].grid(False)
    if len(classes) <= MOST_NAMED_LABELS:
        style.legend(figure, list(bars.values()), [shorten(classes[label], 14) for label in bars])
    if images:
        _mosaic(axes[1], [images(point.point, client["records"]) for client in preview])
    name = f"{RAW if images else 'labels'}-{point.point}"
    yield Plot(name, f"The labels of some clients of the first draw, at {point.label}.", figure)


def _mosaic(axes: Axes, rows: Sequence[NDArray[Any]]) -> None:
    """Show each of `rows`, [m, channels, height, width], as a row of tiles."""
    *_, channels, height, width = rows[0].shape
    gap = max(height // 8, 1)
    sheet = np.ones((len(rows), height + gap, max(map(len, rows)), width + gap, 3))
    for tiles, row in zip(sheet, rows, strict=True):
        pixels = np.asarray(row, dtype=float)
        pixels = pixels if channels == 3 else pixels.mean(axis=1, keepdims=True)
        # Records may be bytes, fractions or standardized: stretch whichever to black and white.
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        tiles[:height, : len(row), :width] = pixels.transpose(2, 0, 3, 1)
    axes.imshow(sheet.reshape(len(rows) * (height + gap), -1, 3), interpolation="nearest")
    axes.set_anchor("W")
    axes.set_axis_off()
