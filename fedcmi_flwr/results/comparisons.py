"""Differences between points, paired where they trained on the same draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcmi_flwr.analysis.beyond import WiderRisks
from fedcmi_flwr.analysis.gaps import Risks, RiskSource, risk_and_gap
from fedcmi_flwr.analysis.intervals import Estimate, Estimates, of_difference, student
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry, Role
from fedcmi_flwr.results.findings import Reported
from fedcmi_flwr.results.objects import Analysis, Comparison, PointResult
from fedcmi_flwr.results.risks import risks_of, site_risks
from fedcmi_flwr.results.selection import Selection, select
from fedcmi_flwr.study.display_names import format_value


def compare(ledger: Ledger, points: Sequence[PointResult]) -> Iterator[Comparison]:
    """Compare each point with `compare.baseline`, or else with the earlier one most like it."""
    entries = ledger.manifest.points
    alike = list(map(pairing, entries, points))
    for index, point in enumerate(points):
        if (named := baseline_of(entries, index)) is None:
            others = [p for p in points[:index] if p.runs and alike[p.point] == alike[index]]
        else:
            others = [points[named]] if named != index else []
        if not others:
            continue
        baseline = min(others, key=lambda other: len(changes(other, point)))
        if alike[baseline.point] == alike[index]:
            if runs := shared_runs(point, baseline):
                new, old = (selection_of(each, ledger, runs) for each in (point, baseline))
                yield _comparison(new, old, point, baseline)
        elif point.runs and baseline.runs and _measure_of(point) == _measure_of(baseline):
            yield _unpaired_comparison(point, baseline)


def baseline_of(entries: Sequence[PointEntry], point: int) -> int | None:
    """Return the point that `compare.baseline` names or, if seeds are swept, its like with ours."""
    if (named := dig(entries[point].study, "compare.baseline")) is None:
        return None
    wanted = entries[named].settings | {"seed": entries[point].study["seed"]}
    return next((n for n, entry in enumerate(entries) if entry.settings == wanted), int(named))


def _measure_of(point: PointResult) -> tuple[str, ...]:
    return point.loss_name, point.best, point.reported.scope


def _unpaired_comparison(point: PointResult, baseline: PointResult) -> Comparison:
    def less(new: Estimates, old: Estimates) -> Estimates:
        return {name: _unpaired(new[name], old[name]) for name in new}

    new, old = point.reported, baseline.reported
    return Comparison(
        point=point.point,
        baseline=baseline.point,
        changes=changes(baseline, point),
        runs=0,
        reported=Reported(new.scope, less(new.risk, old.risk), less(new.gap, old.gap)),
        risk=less(point.risk, baseline.risk),
        gap=less(point.gap, baseline.gap),
        paired=False,
    )


def _comparison(
    new: Selection, old: Selection, point: PointResult, baseline: PointResult
) -> Comparison:
    change, scope = paired_risks(new, old), point.reported.scope
    scopes: dict[str, dict[str, Estimates] | None] = dict.fromkeys(["beyond_pool", "these_sites"])
    if clients := len(new.facts.pool or ()):
        means = new.sums.of_pool(clients) - old.sums.of_pool(clients)
        scopes["beyond_pool"] = risk_and_gap(WiderRisks(means, change))
    if (new_sites := site_risks(new)) and (old_sites := site_risks(old)):
        scopes["these_sites"] = risk_and_gap(new_sites - old_sites)
    reported = scopes.get(scope) or risk_and_gap(change)
    return Comparison(
        point=point.point,
        baseline=baseline.point,
        changes=changes(baseline, point),
        runs=len(new.runs),
        reported=Reported(scope, reported["risk"], reported["gap"]),
        risk=change.risk,
        gap=change.gap,
        beyond_pool=scopes["beyond_pool"],
        these_sites=scopes["these_sites"],
    )


def paired_risks(new: Selection, old: Selection) -> Risks:
    """Return one point's risks less another's, on the same runs.

    Without the records, the difference leaves room for as large a loss as either point has. Two
    similar models differ by far less than that, and so get a narrower interval here.
    """
    change = risks_of(new) - risks_of(old)
    if not (change.unobserved.largest and new.is_mean and new.has_records and old.has_records):
        return change
    largest = 0.0
    for new_run, old_run in zip(new.runs, old.runs, strict=True):
        _, new_rows, old_rows = np.intersect1d(
            new_run.table.names, old_run.table.names, return_indices=True
        )
        differences = new.losses(new_run)[new_rows].astype(float) - old.losses(old_run)[old_rows]
        held_out = new_run.table.role[new_rows] != Role.TRAIN
        largest = max(largest, float(np.abs(differences[held_out]).max(initial=0)))
    return replace(change, unobserved=replace(change.unobserved, largest=largest))


def shared_runs(point: PointResult, other: PointResult) -> set[int]:
    return point.details.units.keys() & other.details.units.keys()


def selection_of(point: PointResult, ledger: Ledger, runs: set[int] | None = None) -> Selection:
    """Return a point's runs, or some of them. It keeps no losses, so they are read again."""
    every = select(ledger, point.point, point.loss, point.round)
    wanted = runs or set(point.details.units)
    return replace(every, runs=[run for run in every.runs if run.index in wanted])


def pairing(entry: PointEntry, point: PointResult) -> tuple[Any, ...]:
    """Return all that decides a run's records and its bits, and the loss that is analysed."""
    study = entry.study
    how_long = "runs", "blocks", "margin", "max_runs", "pilot_runs"
    design = {k: v for k, v in study["design"].items() if k not in how_long}
    loss = point.loss, bool(dig(study, "model.losses"))  # a user's `error` is not ours
    return study["seed"], entry.facts.data_hash, study["population"], design, loss


def changes(baseline: PointResult, point: PointResult) -> dict[str, list[Any]]:
    pairs = {key: [baseline.settings.get(key), value] for key, value in point.settings.items()}
    # A table that one sweep gives in part, and another leaves at its defaults, is one setting.
    differ = {key: (old, new) for key, (old, new) in pairs.items() if old != new}
    return {
        key: [old, new]
        for key, (old, new) in differ.items()
        if format_value(old) != format_value(new)
    }


@dataclass(frozen=True)
class Difference:
    """One point less another."""

    estimates: Estimates  # each risk and gap, by its name
    dof: int

    def interval(self, name: str, claims: int = 1) -> Estimate:
        """Return one estimate, lengthened by Bonferroni's rule if it was picked from `claims`."""
        if self.dof < 1:
            return self.estimates[name].without_interval()
        factor = student(self.dof, claims) / student(self.dof)
        return self.estimates[name].resized(lambda sides: sides * factor)


def difference(analysis: Analysis, new: PointResult, old: PointResult) -> Difference:
    """Return the difference of any two points' reported estimates, paired where it can be."""
    ours, theirs = new.details, old.details
    dof = min(ours.dof, theirs.dof)
    for comparison in analysis.comparisons:
        if comparison.paired and {comparison.point, comparison.baseline} == {new.point, old.point}:
            estimates = comparison.reported.risk | comparison.reported.gap
            if comparison.point != new.point:
                zero = Estimate(0, 0, 0, 0)
                estimates = {name: _unpaired(zero, change) for name, change in estimates.items()}
            return Difference(estimates, dof)
    if change := _paired(new, old):
        return Difference(change.risk | change.gap, dof)
    names = new.risk | new.gap
    return Difference({n: _unpaired(new.reported[n], old.reported[n]) for n in names}, dof)


def _paired(new: PointResult, old: PointResult) -> RiskSource | None:
    """Return the difference of two points that have the same sites, records or draws."""
    ours, theirs, scopes = new.details, old.details, {new.reported.scope, old.reported.scope}
    if scopes <= {"new_clients", "pool"}:
        # Draws of one number may depend on each other, but their differences are independent.
        return ours.risks - theirs.risks if ours.units == theirs.units else None
    if len(scopes) > 1 or ours.pool != theirs.pool or not (ours.site_risks and theirs.site_risks):
        return None
    if scopes == {"beyond_pool"} and ours.by_client is not None and theirs.by_client is not None:
        scale = replace(ours.risks, ends=of_difference(ours.risks.ends), is_difference=True)
        return WiderRisks(ours.by_client - theirs.by_client, scale)
    is_same = np.array_equal(ours.site_risks.weight, theirs.site_risks.weight)
    return ours.site_risks - theirs.site_risks if is_same else None


def _unpaired(new: Estimate, old: Estimate) -> Estimate:
    """Subtract, adding the intervals' sides. That holds however the two depend on each other."""
    pairs = (new.value, old.value), (new.low, old.high), (new.high, old.low)
    value, low, high = (None if a is None or b is None else a - b for a, b in pairs)
    return Estimate(value, None, low, high)
