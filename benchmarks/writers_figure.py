"""Draws the figure of docs/validation.md from a ledger of `writers`: LEDGER FILE.png."""

import sys

import numpy as np

from fedcmi_flwr import analyze
from fedcmi_flwr.report.plots.style import canvas, draw, paper, zero_line

points = analyze(sys.argv[1]).points
with paper():
    figure, (panels,) = canvas(1, 2, sharey=True)
    for axes, clients in zip(panels, (20, 50), strict=True):
        own = {
            "twin" if p.settings["train.centralized"] else p.settings["population.partition"]: p
            for p in points
            if p.clients == clients
        }
        order = ["natural", "twin", "iid", "shards", "semantic"]
        x = np.arange(len(order))
        for aside, gap in ((-0.08, "participation"), (0.08, "out_of_sample")):
            draw(axes, x + aside, [own[name].gap[gap] for name in order], gap, linestyle="none")
        axes.set_xticks(x, ["writers", "writers,\ncentralized", *order[2:]])
        axes.set_title(f"K = {clients}, n = 50")
        zero_line(axes)
    panels[0].set_ylabel("0-1 error")
    panels[1].legend()
    figure.savefig(sys.argv[2])
