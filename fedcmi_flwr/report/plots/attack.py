"""The ROC of the likelihood-ratio attack, on logarithmic axes."""

from collections.abc import Iterator

from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import SERIES, Plot, first_of
from fedcmi_flwr.results.objects import Analysis


def roc(analysis: Analysis) -> Iterator[Plot]:
    """Draw a panel for records and one for clients, with a line for each audited point."""
    every = [(point.label, point.audit) for point in analysis.points if point.audit]
    if not (shown := every[: len(SERIES)]):
        return
    figure, (row,) = style.canvas(1, 2, widest=3, height=2.7)
    for axes, level in zip(row, ("records", "clients"), strict=True):
        handles = []
        for (_, audit), look in zip(shown, SERIES, strict=False):
            curve, rates = audit.roc[level], audit.likelihood_ratio[level]
            line = {"color": look["color"], "linestyle": look["linestyle"]}
            axes.plot(curve["false_positive"], curve["true_positive"], **line)
            places = list(map(float, rates))
            style.with_bars(axes, places, list(rates.values()), **look | {"linestyle": "none"})
            handles += axes.plot([], [], **look)
        least = (
            min(min(audit.roc[level]["false_positive"], default=0.1) for _, audit in shown) / 1.5
        )
        handles += axes.plot([least, 1], [least, 1], **style.GUIDE)
        axes.set(
            xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.1), title=level.title()
        )
        axes.xaxis.grid(True)
    style.label_axes(row, "false-positive rate", "true-positive rate")
    labels = [label for label, _ in shown] if len(every) > 1 else ["likelihood-ratio attack"]
    style.legend(figure, handles, [*labels, "guessing"])
    caption = "The likelihood-ratio attack's ROC. Bars are 95% intervals, for this draw."
    yield Plot("roc", caption + first_of(shown, every, "points"), figure)
