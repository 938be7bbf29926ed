"""A cross-validation over sites in the field's measures, and the sites that are miscalibrated."""

from collections.abc import Callable
from pathlib import PurePath

from fedcmi_flwr.analysis.intervals import Estimates
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results.objects import Analysis, PointResult, Sites, Validation
from fedcmi_flwr.study.defaults import LBFGS

CALIBRATION = "observed_over_expected", "calibration_slope"


def validation(
    analysis: Analysis, ledger: Ledger, by: Callable[[str], Analysis]
) -> Validation | None:
    """Return the validation of a study of one federation's sites, if its outcome has measures.

    Args:
        by: Analyses the same ledger by a metric.
    """
    sites = analysis.leading_sites
    if not (sites and sites.point.reported.is_of_blocks):
        return None
    entries = ledger.manifest.points
    names = set(map(_measures, entries, analysis.points))
    if len(names) > 1 or not (measures := {name: by(name) for name in names.pop()}):
        return None
    if not all(each.leading_sites for each in measures.values()):
        return None
    entry, table = entries[sites.point.point], sites.table
    is_counted = table.events.notna().all()
    return Validation(
        outcome=entry.facts.label or dig(entry.study, "data.label") or "y",
        event=entry.facts.classes[1] if entry.facts.classes else None,
        model=_model(entry),
        sites=len(table),
        records=int(table.records.sum()),
        events=int(table.events.sum()) if is_counted else None,
        measures=measures,
        miscalibrated={
            name: _off_target(each.leading_sites)
            for name, each in measures.items()
            if name in CALIBRATION and each.leading_sites
        },
        federating=measures.get("rmse") or by("brier"),
    )


def _measures(entry: PointEntry, point: PointResult) -> tuple[str, ...]:
    facts = entry.facts
    if dig(entry.study, "model.losses") or dig(entry.study, "app.path"):
        return ()
    if "squared" in facts.losses:
        return ("rmse", "r2") if facts.trivial.get("squared") else ("rmse",)
    has_two_classes = point.details.has_predictions and len(facts.classes or ()) == 2
    return ("auc", *CALIBRATION) if has_two_classes else ()


def _model(entry: PointEntry) -> str:
    name, count = entry.study["model"]["name"], len(entry.facts.features)
    inputs = {0: "", 1: " on one input"}.get(count, f" on {count:,} inputs")
    if name != "linear":
        return f"{PurePath(name).name}{inputs}"
    kind = "logistic regression" if entry.facts.classes else "linear regression"
    is_penalized = entry.study["strategy"]["name"] == LBFGS
    if is_penalized and dig(entry.study, "strategy.options.penalty") != 0:
        kind += " with a ridge penalty"
    return kind + inputs


def _off_target(sites: Sites) -> dict[str, Estimates]:
    ranked = sites.table[sites.table["rank"].notna()]
    estimates = dict(zip(ranked.site, sites.estimates("left_out", len(ranked)), strict=True))
    return {
        "above": {site: each for site, each in estimates.items() if (each.low or 0) > 1},
        "below": {site: each for site, each in estimates.items() if (each.high or 1) < 1},
    }
