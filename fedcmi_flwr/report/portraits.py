"""Figures of the clients themselves: their losses, their labels and their records."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.ledger import Facts
from fedcmi_flwr.report import Images
from fedcmi_flwr.report.style import (
    LOOKS,
    SERIES,
    Picture,
    canvas,
    first_of,
    legend,
    shorten,
    text_width,
)
from fedcmi_flwr.report.words import loss_name
from fedcmi_flwr.results.objects import Analysis, AuditResult, PointResult

MOST_POINTS, MOST_PAIRED, MOST_NAMED_LABELS, MOST_EXPOSED = 16, 3, 20, 16
HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx")
RAW = "records"  # starts the name of each figure that shows raw records
SIDES = {"val": "participating clients", "unseen": "unseen clients"}


def spread(analysis: Analysis) -> Iterator[Picture]:
    """Participating against unseen clients, as percentiles."""
    every = [point for point in analysis.points if point.runs]
    if not (points := every[:MOST_POINTS]):
        return
    figure, ((axes,),) = canvas(1, 1, widest=5.5, height=0.7 + 0.3 * len(points))
    handles = []
    for offset, role in zip((-0.17, 0.17), SIDES, strict=True):
        y, color = np.arange(len(points)) + offset, LOOKS[role][1]
        ranks = [[estimate.value for estimate in p.percentiles[role].values()] for p in points]
        least, low, median, high, most = np.array(ranks, dtype=float).T
        axes.hlines(y, least, most, color=color, linewidth=1)
        axes.hlines(y, low, high, color=color, linewidth=5)
        handles += axes.plot(median, y, LOOKS[role][2], color=color, mfc="white", markersize=5)
    axes.set_yticks(
        range(len(points)), [shorten(point.label, int(7 * text_width())) for point in points]
    )
    axes.set_xlabel(f"a client's held-out {shorten(loss_name(points), 40)}")
    axes.set_ylim(len(points) - 0.5, -0.5)
    axes.yaxis.grid(False)
    axes.xaxis.grid(True)
    legend(figure, handles, list(SIDES.values()))
    caption = "The median client, the middle half and the middle 90%."
    if any(point.unweighted for point in points):
        caption += (
            " A participant is scored on fewer records than an unseen client, which can widen "
            "their spread."
        )
    yield Picture("clients", caption + first_of(points, every, "points"), figure)


def both_ways(analysis: Analysis) -> Iterator[Picture]:
    """The clients that were seen both ways, taking part and not."""
    found = []
    for point in analysis.points:
        by_role = point._clients.set_index(["draw", "client", "role"]).mean_loss.unstack()
        losses = by_role.rename(columns=RISKS.__getitem__).reindex(columns=[*SIDES]).dropna()
        if len(losses):
            found.append((point, losses))
        if len(found) == MOST_PAIRED:
            break
    if not found:
        return
    figure, (row,) = canvas(1, len(found), widest=2.8, height=2.4, sharey=True)
    for axes, (point, losses) in zip(row, found, strict=True):
        size, color = 24 if len(losses) < 30 else 7, LOOKS["unseen"][1]
        dots = axes.scatter(losses.val, losses.unseen, size, color, alpha=0.5, linewidths=0)
        dots.set_rasterized(len(losses) > 5000)  # or the PDF grows by megabytes
        axes.axline((losses.val.mean(),) * 2, slope=1, color="#777777", linewidth=0.8)
        axes.set(title=shorten(point.label, 30), xlabel="when it took part")
    ends = [end for axes in row for end in (*axes.get_xlim(), *axes.get_ylim())]
    for axes in row:
        axes.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
    row[0].set_ylabel(f"{shorten(loss_name(p for p, _ in found))} when it did not")
    side = {"lowest": "Above", "highest": "Below"}.get(found[0][0]._best)
    caption = "Each dot is a client's held-out loss."
    caption += f" {side} the line, it gains from taking part." * bool(side)
    yield Picture("clients-paired", caption + first_of(found, analysis.points, "points"), figure)


def label_mix(point: PointResult, facts: Facts, images: Images | None) -> Iterator[Picture]:
    """The previewed clients' labels, and with `images` a few of their records."""
    preview, classes = facts.preview, facts.classes
    if not (preview and classes):
        return
    counts = np.array([client["labels"] for client in preview])
    shares = counts / counts.sum(axis=1, keepdims=True)
    columns = 2 if images else 1
    figure, (axes,) = canvas(1, columns, widest=5.5, height=0.6 + 0.2 * len(preview))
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
        legend(figure, list(bars.values()), [shorten(classes[label], 14) for label in bars])
    if images:
        _mosaic(axes[1], [images(point.point, client["records"]) for client in preview])
    name = f"{RAW if images else 'labels'}-{point.point}"
    yield Picture(name, f"The labels of some clients of the first draw, at {point.label}.", figure)


def most_exposed(point: PointResult, audit: AuditResult, images: Images) -> Picture:
    top = audit.records.head(MOST_EXPOSED)
    across = 8 if text_width() > 5.5 else 4
    figure, grid = canvas(MOST_EXPOSED // across, across, widest=1, height=1.1, stack=False)
    for axes in grid.flat:
        axes.set_axis_off()
    pixels = images(point.point, top.record.tolist())
    for axes, image, row in zip(grid.flat, pixels, top.itertuples(), strict=False):
        _mosaic(axes, [image[None]])
        axes.set_title(f"record {row.record}\nAUC {row.auc:.2f}", fontsize=7, loc="center")
    caption = f"The most exposed records, at {point.label}."
    return Picture(f"{RAW}-exposed-{point.point}", caption, figure)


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
