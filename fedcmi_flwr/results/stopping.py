"""`design.margin`: how many runs a ledger's points need, and why they stopped where they did."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.intervals import half_width
from fedcmi_flwr.analysis.stopping import FIRST_INTERIM, next_count
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results.comparisons import baseline_of, paired_risks
from fedcmi_flwr.results.objects import Stopping
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection, select


def stopping_of(entry: PointEntry) -> Stopping | None:
    """Return how a point stands against its margin, or None if it has none."""
    if not (margin := dig(entry.study, "design.margin")):
        return None
    most = entry.study["design"]["max_runs"]
    return Stopping(
        margin, most, entry.runs, entry.stopped or "unfinished", entry.reach, entry.margin_of
    )


def half_width_of(risks: Risks) -> float | None:
    """Return the longest side of the measured gaps' intervals, or None if one is lacking.

    Of a difference between two points, that in the unseen risk counts too.
    """
    roles, risk, gaps = {"train": "out_of_sample", "unseen": "participation"}, risks.risk, risks.gap
    sides = [half_width(gaps[gap]) for role, gap in roles.items() if risk[role].value is not None]
    if risks.is_difference and risk["unseen"].value is not None:
        sides.append(half_width(risk["unseen"]))
    return _longest(sides)


def _longest(sides: list[float | None]) -> float | None:
    known = [side for side in sides if side is not None and side < float("inf")]
    return max(known, default=None) if len(known) == len(sides) else None


def interims_due(ledger: Ledger, waiting: set[int]) -> Iterator[dict[int, PointEntry]]:
    """New entries, by point, for each set of paired points of which none is `waiting` for a run.

    They advance together, so that every comparison between them has all their runs.
    """
    entries, paired = ledger.manifest.points, defaultdict(list)
    for point, entry in enumerate(entries):
        if dig(entry.study, "design.margin") and not entry.stopped:
            keys = [entry.study[name] for name in ("seed", "population", "design")]
            paired[entry.facts.data_hash, json.dumps(keys, sort_keys=True)].append(point)
    for points in paired.values():
        if not waiting.intersection(points):
            yield _after_interim(ledger, points)


def _after_interim(ledger: Ledger, points: list[int]) -> dict[int, PointEntry]:
    """Return the entries of points that share their draws, after an interim analysis."""
    entries = {point: ledger.manifest.points[point] for point in points}
    design, size = entries[points[0]].study["design"], 1 + entries[points[0]].facts.design.paired
    sound = {point: select(ledger, point, None, None) for point in points}
    for point, entry in entries.items():
        if not sound[point].runs:  # it has no gaps, and would take the others to the cap
            entries[point] = replace(entry, stopped="diverged", reach=None)
            del sound[point]
    counts = {entries[point].runs for point in sound}
    if len(counts) != 1:  # none is left, or earlier keys left them unequal
        return entries | {point: replace(entries[point], runs=max(counts)) for point in sound}

    baseline = baseline_of(ledger.manifest.points, points[0])
    rivals = [
        p
        for p in sound
        if baseline in sound and p != baseline and sound[p].loss == sound[baseline].loss
    ]

    def first(point: int, draws: int) -> Selection:
        return replace(sound[point], runs=[run for run in sound[point].runs if run.draw < draws])

    @cache
    def width(point: int, draws: int) -> float | None:
        if baseline is not None and point in rivals:
            return half_width_of(paired_risks(first(point, draws), first(baseline, draws)))
        if point == baseline and rivals:
            return _longest([width(rival, draws) for rival in rivals])
        return half_width_of(risks_of(first(point, draws)))

    def is_met(point: int, draws: int) -> bool:
        side = width(point, draws)
        return draws >= FIRST_INTERIM and side is not None and side <= design["margin"]

    draws, least, most = counts.pop() // size, design["runs"] // size, design["max_runs"] // size
    wanted = next_count(draws, least, most, lambda count: all(is_met(p, count) for p in sound))
    for point in sound:
        stopped = "" if wanted > draws else "margin" if is_met(point, draws) else "max_runs"
        of = "differences" if rivals and point in (baseline, *rivals) else "gaps"
        entry = replace(entries[point], runs=wanted * size, margin_of=of)
        entries[point] = replace(entry, stopped=stopped, reach=width(point, draws))
    return entries
