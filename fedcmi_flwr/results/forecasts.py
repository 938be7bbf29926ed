"""More clients, or more data? A ledger's forecast."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from fedcmi_flwr.analysis import forecast as curves
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import plain
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.results.objects import SHORT_NAMES, Note
from fedcmi_flwr.results.verbs import File, analyze

EXPERIMENTAL = Note(
    "The forecast is experimental. Its ranges are not 95% intervals: they hold the noise of the "
    "draws, and not the error of the curve, which is empirical. Later measurements often lie "
    "outside them.",
    warning=True,
)
MISFIT = Note(
    "The curve does not suit this pilot: fitted without the largest point, it misses that point by "
    "more than the noise. Expect larger misses beyond it, and measure the sizes that matter.",
    warning=True,
)


@dataclass(frozen=True)
class ForecastResult(curves.Forecast):
    """A forecast of the risk on unseen clients, with the caveats of the ledger behind it."""

    loss: str
    notes: list[Note]
    _loss_name: str

    def to_dict(self) -> dict[str, Any]:
        return {"experimental": True, **plain(self)}

    def _repr_html_(self) -> str:
        """What a notebook shows. The report stands on this layer, so it is loaded by name."""
        return str(import_module("fedcmi_flwr.report.notebook").forecast_to_html(self))


def forecast(ledger: File) -> ForecastResult:
    """Predict the risk on unseen clients at larger K and n, from a study that sweeps both."""
    entries = Ledger(ledger).manifest.points
    for entry in entries:
        if entry.facts.design.audit or not entry.facts.design.supersample:
            kind = entry.study["design"]["kind"]
            raise InputError(f"a forecast needs many draws of a supersample, not design `{kind}`")
        if entry.facts.alone:
            raise InputError("a forecast is of the risk on unseen clients: train.alone has none")
    for key, value in entries[0].settings.items():
        if key not in SHORT_NAMES and any(entry.settings.get(key) != value for entry in entries):
            raise InputError(
                "a forecast needs points that differ only in population.clients and "
                f"population.samples, and this study also sweeps {key}"
            )
    analysis = analyze(ledger)
    found = curves.forecast(
        (point.clients, point.samples, point._run_risks.groupby("draw").unseen.mean())
        for point in analysis.points
        if point.clients and point.samples
    )
    warnings = dict.fromkeys(note for p in analysis.points for note in p.notes if note.warning)
    notes = [EXPERIMENTAL, *[MISFIT] * found.backtest.excludes_zero, *warnings]
    name = analysis.points[0]._loss_name
    return ForecastResult(**vars(found), loss=analysis.loss, notes=notes, _loss_name=name)
