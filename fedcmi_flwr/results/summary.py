"""From the points' results to the findings: the best setting, its rivals, and the trends."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedcmi_flwr.analysis.gaps import LEVELS
from fedcmi_flwr.analysis.intervals import Estimate, best_of, draws_needed
from fedcmi_flwr.analysis.stopping import roughly
from fedcmi_flwr.results.caveats import FEW_DRAWS
from fedcmi_flwr.results.comparisons import difference
from fedcmi_flwr.results.findings import (
    Baseline,
    Change,
    Findings,
    Headline,
    Reported,
    Rival,
    SiteFindings,
    Trend,
    Verdict,
)
from fedcmi_flwr.results.objects import Analysis, PointResult, Sites
from fedcmi_flwr.results.sites import leading_sites
from fedcmi_flwr.study.display_names import format_value

TRAININGS = ("federated", "pooled", "alone")  # of these, only the first that a study has competes
BASELINE_KEYS = ("train.alone", "train.centralized")
WORST_SITES = 3


@dataclass(frozen=True)
class Setting:
    """The points that differ in their seed alone. They repeat one experiment, and are averaged."""

    points: list[PointResult]

    @property
    def first(self) -> PointResult:
        return self.points[0]

    @property
    def keys(self) -> dict[str, Any]:
        return {key: value for key, value in self.first.settings.items() if key != "seed"}

    @property
    def role(self) -> str:
        return "val" if self.first.training == "alone" else "unseen"

    @property
    def draws(self) -> int:
        return sum(point.draws for point in self.points)

    @property
    def allows_verdicts(self) -> bool:
        return self.reported.is_of_blocks or self.draws >= FEW_DRAWS

    @cached_property
    def reported(self) -> Reported:
        every = [point.reported for point in self.points]
        return Reported(
            every[0].scope,
            {name: self.mean([seed.risk[name] for seed in every]) for name in every[0].risk},
            {name: self.mean([seed.gap[name] for seed in every]) for name in every[0].gap},
            self.mean([seed.gap_difference for seed in every]),
        )

    @property
    def risk(self) -> float | None:
        return self.reported[self.role].value

    @property
    def badness(self) -> float:
        risk = self.risk or 0
        target = self.first.target
        return self.first.sign * risk if target is None else abs(risk - target)

    def mean(self, by_seed: Sequence[Estimate]) -> Estimate:
        """Average estimates. Seeds draw independently, but blocks share their sites and records."""
        if len(by_seed) == 1:
            return by_seed[0]
        value, se, low, high = np.array([list(vars(seed).values()) for seed in by_seed], float).T
        norm = np.sum if self.first.reported.is_of_blocks else np.linalg.norm
        error, down, up = (norm(sides) / len(by_seed) for sides in (se, value - low, high - value))
        numbers = value.mean(), error, value.mean() - down, value.mean() + up
        return Estimate(*(None if math.isnan(number) else float(number) for number in numbers))


def summarize(analysis: Analysis) -> Analysis:
    """Return the analysis with its findings, which it lacks only if no point has a run."""
    by_keys = defaultdict(list)
    for point in analysis.points:
        by_keys[format_value({"keys": Setting([point]).keys})].append(point)
    settings = [
        Setting([point for point in seeds if point.runs])
        for seeds in by_keys.values()
        # The seeds that held together would flatter a setting that diverged in another.
        if any(point.runs for point in seeds) and not any(point.diverged for point in seeds)
    ]
    if not settings:
        return analysis
    sweep, sites = Sweep(analysis, settings), leading_sites(analysis)
    audited = [setting for setting in settings if setting.first.audit]
    ranking, ranked_at = sweep.ranking()
    findings = Findings(
        headline=sweep.headline(),
        ranking=ranking,
        ranked_at=ranked_at,
        trends=list(map(sweep.trend, sweep.lines)),
        baselines=list(sweep.baselines()),
        sites=_site_findings(sites, sweep.best) if sites else None,
        most_exposed=max(audited, key=_exposure).first.point if audited else None,
        privacy=list(_promises(analysis.points)),
    )
    return replace(analysis, findings=findings, leading_sites=sites)


class Sweep:
    """The settings that compete: those of one loss, without the baselines that do not federate."""

    def __init__(self, analysis: Analysis, every: list[Setting]) -> None:
        self.analysis, self.every = analysis, every
        leader = min(every, key=lambda setting: TRAININGS.index(setting.first.training)).first
        alike = [
            setting
            for setting in every
            if (setting.first.training, setting.first.loss_name, setting.first.best)
            == (leader.training, leader.loss_name, leader.best)
        ]
        self.settings = [setting for setting in alike if setting.risk is not None] or alike[:1]
        self.best = min(self.settings, key=_badness)
        self.varied = _varied_keys(self.settings)
        # For each key of numbers, the groups of settings that differ in it alone, in its order.
        self.lines: dict[str, list[list[Setting]]] = {}
        for key in self.varied:
            given = [setting for setting in self.settings if setting.keys.get(key) is not None]
            if all(type(setting.keys[key]) in (int, float) for setting in given):
                given.sort(key=lambda setting: setting.keys[key])
                if lines := _groups(given, [other for other in self.varied if other != key]):
                    self.lines[key] = lines

    def compare(self, new: Setting, old: Setting, name: str, claims: int = 1) -> Verdict:
        """Judge one setting less another. With several `claims`, Bonferroni's rule applies."""
        is_audit = "audit" in (new.first.design, old.first.design)  # of only one draw
        if is_audit or not (new.allows_verdicts and old.allows_verdicts):
            return None
        seeds = zip(new.points, old.points, strict=False)
        changes = [difference(self.analysis, *pair).interval(name, claims) for pair in seeds]
        return _verdict(new.mean(changes))

    def change(self, first: Setting, last: Setting, name: str) -> Change:
        verdict = self.compare(last, first, name)
        return Change(first.reported[name].value, last.reported[name].value, verdict)

    def headline(self) -> Headline:
        best, point, count = self.best, self.best.first, len(self.settings)
        reported, risk = best.reported, best.reported[best.role]
        if count > 1 and risk.low is not None:
            for sign in (1, -1) if point.target is not None else (point.sign,):  # each worse side
                risk = best_of(risk, settings=count, dof=point.details.dof, sign=sign)
            risk = risk.cut(point.details.risks.ends)
        verdicts = {
            name: _verdict(reported.gap[name]) if best.allows_verdicts else None for name in LEVELS
        }
        larger = {1: "participation", -1: "out_of_sample"}.get(
            _verdict(reported.gap_difference) or 0
        )
        trivial, beats_trivial = _trivial_risk(point), None
        if trivial is not None and risk.low is not None and point.target is None:
            beats_trivial = _is_clearly_worse(risk, trivial, -point.sign)
        clients_differ = confidence = None
        if (worst := point.worst_tenth) and worst.by_chance is not None:
            clients_differ = _is_clearly_worse(worst.loss, worst.by_chance, point.sign)
        if certificate := point.certificate or point.tail_certificate:
            # It is for a setting chosen beforehand, and any of them could have been the best.
            confidence = 1 - count * (1 - certificate.confidence)
        label = point.label if len(best.points) == 1 else self.analysis.names.describe(best.keys)
        return Headline(
            points=[seed.point for seed in best.points],
            label=label if best.keys else "",
            picked_from=count,
            role=best.role,
            reported=replace(reported, risk=reported.risk | {best.role: risk}),
            verdicts=verdicts,
            larger_gap=larger if larger and verdicts[larger] == 1 else None,
            trivial=trivial,
            beats_trivial=beats_trivial,
            clients_differ=clients_differ,
            certificate_confidence=confidence if confidence and confidence > 0.5 else None,
            runs_to_show=dict(_runs_to_show(best, verdicts)),
        )

    def ranking(self) -> tuple[list[Rival], dict[str, Any]]:
        """Rank the settings that have no order, such as methods, and say at which numbers."""
        groups = _groups(self.settings, self.lines)
        if not groups or self.best.first.target is not None:
            return [], {}
        rivals = sorted(groups[0], key=_badness)
        # The first was picked by looking, so any pair could have been the one to report.
        pairs, varied, ranking = math.comb(len(rivals), 2), _varied_keys(rivals), []
        for rival in rivals:
            point = rival.first
            label = self.analysis.names.describe({key: rival.keys.get(key) for key in varied})
            if point.name and len(rival.points) == 1 and not self.lines:
                label = point.name
            is_beaten = self.compare(rival, rivals[0], rival.role, pairs) == point.sign
            ranking.append(
                Rival([seed.point for seed in rival.points], label, rival.risk, is_beaten)
            )
        return ranking, _given(rivals[0], self.lines)

    def trend(self, key: str) -> Trend:
        line, *others = self.lines[key]
        first, last, role = line[0], line[-1], self.best.role
        elsewhere = [self.compare(other[-1], other[0], role) or 0 for other in others]
        return Trend(
            key=key,
            first=first.keys[key],
            last=last.keys[key],
            where=_given(first, [other for other in self.varied if other != key]),
            changes={name: self.change(first, last, name) for name in (role, *LEVELS)},
            turns=list(self._turns(key, line)),
            elsewhere={
                word: elsewhere.count(verdict)
                for verdict, word in ((-1, "falls"), (1, "rises"), (0, "unclear"))
            },
        )

    def _turns(self, key: str, line: list[Setting]) -> Iterator[dict[str, Any]]:
        """Yield a setting that is clearly better, or worse, than both ends of its line."""
        inner, ends, sign = line[1:-1], (line[0], line[-1]), self.best.first.sign
        if not inner or self.best.first.target is not None:
            return
        for pick, verdict, kind in ((min, -sign, "better"), (max, sign, "worse")):
            turn = pick(inner, key=_badness)
            if all(self.compare(turn, end, turn.role, len(inner)) == verdict for end in ends):
                yield {"kind": kind, "value": turn.keys[key], "risk": turn.risk}

    def baselines(self) -> Iterator[Baseline]:
        if self.best.first.training != "federated" or self.best.first.target is not None:
            return
        for other in self.every:
            differing = set(_varied_keys([self.best, other])) - set(BASELINE_KEYS)
            if other.first.training != "federated" and not differing:
                change = self.change(other, self.best, other.role)
                yield Baseline(other.first.training, other.role, change)


def _badness(setting: Setting) -> float:
    return setting.badness


def _exposure(setting: Setting) -> float:
    """Return the attack's AUC on the records, averaged over the seeds."""
    audits = [point.audit for point in setting.points if point.audit]
    return float(np.mean([audit.attack["records"].auc.value or 0 for audit in audits]))


def _varied_keys(settings: Sequence[Setting]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting.keys)
    return [key for key in keys if len({format_value(each.keys.get(key)) for each in settings}) > 1]


def _given(setting: Setting, keys: Iterable[str]) -> dict[str, Any]:
    return {key: setting.keys[key] for key in keys if setting.keys.get(key) is not None}


def _groups(settings: Sequence[Setting], same: Iterable[str]) -> list[list[Setting]]:
    """Return the groups of two or more that agree on some keys, that with the best one first."""
    groups = defaultdict(list)
    for setting in settings:
        groups[tuple(format_value(setting.keys.get(key)) for key in same)].append(setting)
    several = [group for group in groups.values() if len(group) > 1]
    return sorted(several, key=lambda group: min(map(_badness, group)))


def _verdict(estimate: Estimate) -> Verdict:
    if estimate.low is None or estimate.high is None:
        return None
    return int(estimate.low > 0) - int(estimate.high < 0)


def _is_clearly_worse(estimate: Estimate, reference: float, sign: int) -> bool:
    """Whether the whole interval, or else the value, lies beyond the reference on `sign`'s side."""
    nearest = estimate.low if sign > 0 else estimate.high
    nearest = estimate.value if nearest is None else nearest
    return nearest is not None and sign * (nearest - reference) > 0


def _trivial_risk(point: PointResult) -> float | None:
    """Return the trivial predictor's risk, with the clients weighted as in the reported risks."""
    if point.reported.scope != "beyond_pool":
        return point.trivial
    by_client = point.details.trivial_by_client
    return None if by_client is None or np.isnan(by_client).all() else float(np.nanmean(by_client))


def _runs_to_show(setting: Setting, verdicts: dict[str, Verdict]) -> Iterator[tuple[str, int]]:
    if setting.reported.is_of_blocks:  # more runs would not narrow its intervals
        return
    for name, verdict in verdicts.items():
        gap = setting.reported.gap[name]
        is_positive = verdict == 0 and (gap.value or 0) > 0  # a true gap nearly always is
        if is_positive and (draws := draws_needed(gap, setting.draws)):
            yield name, roughly(draws * setting.first.runs / setting.first.draws)


def _site_findings(sites: Sites, setting: Setting) -> SiteFindings:
    table, point = sites.table, sites.point
    changes = sites.mean_change if point.reported.scope == "beyond_pool" else sites.change_here
    judged, ranked = table[~table.too_small], table[table["rank"].notna()]
    ends = point.sign * judged[["federated_less_alone_low", "federated_less_alone_high"]]
    helped, harmed = (
        judged.loc[rows.all(axis=1), ["site", "federated", "alone"]].to_dict("records")
        for rows in (ends < 0, ends > 0)
    )
    low, high = (ranked[f"{sites.ranked_by}_{end}"].to_numpy() for end in ("low", "high"))
    best_end = low if point.sign > 0 else high
    is_below_trivial = point.sign * (best_end - ranked.trivial) > 0
    worst = zip(ranked.site, sites.estimates(sites.ranked_by, WORST_SITES), strict=False)
    has_direction = point.target is None
    is_judged = has_direction and setting.allows_verdicts
    return SiteFindings(
        changes=changes,
        verdicts={
            name: _verdict(change) if is_judged else None for name, change in changes.items()
        },
        judged=len(ranked),
        helped=helped if has_direction else [],
        harmed=harmed if has_direction else [],
        worst=dict(worst),
        overlapping=int(((low[1:] <= high[:1]) & (high[1:] >= low[:1])).sum()),
        below_trivial=ranked.site[is_below_trivial].tolist() if has_direction else [],
        too_small=table.site[table.too_small].tolist(),
    )


def _promises(points: Sequence[PointResult]) -> Iterator[dict[str, float]]:
    """Yield the limits at the largest epsilon and at the smallest."""
    private = [point.privacy for point in points if point.privacy]
    epsilons = sorted((limits.epsilon for limits in private), reverse=True)
    for epsilon in dict.fromkeys(epsilons[:1] + epsilons[-1:]):
        # One epsilon promises less where it is for a record, and clients have more of them.
        alike = [
            limits for limits in private if math.isclose(limits.epsilon, epsilon, rel_tol=5e-3)
        ]
        gaps = {name: max(getattr(limits, name) for limits in alike) for name in LEVELS}
        yield {"epsilon": epsilon, **gaps}
