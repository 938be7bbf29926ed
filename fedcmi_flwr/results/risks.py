"""From the clients' sums to a point's risks: over its draws, beyond its pool, and at its sites."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis import beyond, pools
from fedcmi_flwr.analysis.calibration import LEAST_OF_A_CLASS
from fedcmi_flwr.analysis.gaps import RISKS, Risks, Unobserved
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import leave_each_out, ratio, sum_by_draw
from fedcmi_flwr.analysis.metrics import TARGETS, Tally
from fedcmi_flwr.analysis.random_effects import RandomEffects, pool
from fedcmi_flwr.analysis.records import ByClient, Integers, SiteRisks, training_noise
from fedcmi_flwr.helpers.nesting import under
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import BeyondPool
from fedcmi_flwr.results.selection import Link, Selection

LEAST_TO_RANK = 20  # effective records
MUCH_MISSING = 0.1  # of a pool's records or clients
RUNS_TO_CENTRE = 8  # with fewer, the runs lean on each other more than the jackknife can see
# Five models that each lack a fifth of the records are a jackknife: the variance of training on
# other records is 4 / 5 of their sum of squares, which is this multiple of their sample variance.
JACKKNIFE = 16 / 5


def risks_of(selection: Selection, *, weighted: bool = True) -> Risks:
    """Return the risks with clients `weighted` by their size, or else counting once.

    It needs sums. With records, the gaps of a pool's `split` are also centred.
    """
    if not selection.runs:
        return Risks(np.empty((0, len(RISKS))), sign=selection.sign)
    if selection.squared:
        squared, link = selection.squared
        return _linked(risks_of(squared, weighted=weighted), link, selection)
    sums, design, extent = selection.sums, selection.facts.design, selection.extent
    size = sums.size if weighted and not design.supersample else np.ones_like(sums.size)
    if selection.whole_pool:
        risks = _of_pool(selection, size.max(axis=0))
    elif sums.by_class:
        total, count = (
            leave_each_out(sum_by_draw(by_client.sum(axis=1), selection.unit))
            for by_client in (sums.total, sums.weight)
        )
        risks = Risks(ratio(total, count)[..., count[0].any(axis=0)].mean(axis=-1))
    else:
        by_run = pools.average(sums.loss.transpose(0, 2, 1), size[:, None])
        risks = Risks.of_runs(by_run, selection.unit)
    records, rare_set = sums.records.sum(axis=(0, 1)).astype(float), 0.0
    if selection.whole_pool:
        records = pools.effective_records(sums.records.sum(axis=0), size.max(axis=0))
        if not design.block:
            unseen = selection.sign * sums.loss[..., Role.UNSEEN]
            rare_set = pools.rare_set(unseen, size.max(axis=0))
    if sums.by_class:  # the rarest class limits what the records show
        counts = sums.weight.sum(axis=(0, 1, 2))
        records = records * counts[counts > 0].min() / counts[counts > 0].mean()
    in_one_run = sums.size[0].sum()
    return replace(
        risks,
        sign=selection.sign,
        ends=selection.ends,
        unobserved=Unobserved(
            records, extent.held_out_span, extent.is_zero_one, rare_set, in_one_run
        ),
        # Blocks differ only in the deal of the folds, and part of a rotation may miss hard clients.
        has_intervals=not design.block and missing_share(selection) <= MUCH_MISSING,
    )


def _linked(risks: Risks, link: Link, selection: Selection) -> Risks:
    """Return the risks of a function of the squared error."""
    least, missed = np.nanmin(risks.replicates[0]), risks.unobserved
    step = 1e-6 * least + 1e-300
    gradient = float(np.abs(np.diff(link(np.array([least, least + step]))))[0] / step)
    return replace(
        risks,
        replicates=link(risks.replicates),
        for_gaps=link(risks.gap_replicates),
        sign=selection.sign,
        ends=selection.ends,
        unobserved=replace(
            missed, largest=gradient * missed.largest, rare_set=gradient * missed.rare_set
        ),
    )


def missing_share(selection: Selection) -> float:
    """Return the share of a pool's clients or records, whichever is more, that missed a role."""
    if not (selection.whole_pool and selection.role == Role.UNSEEN):
        return 0.0
    missing = selection.sums.records.sum(axis=0)[:, Role.VAL :].min(axis=1) == 0
    return float(max(missing.mean(), np.average(missing, weights=selection.sums.size.max(axis=0))))


def may_be_centred(selection: Selection) -> bool:
    """Return whether every run has every record, and chance decides how often each is held out."""
    is_split = selection.whole_pool and not selection.facts.design.block
    has_all = is_split and selection.role == Role.UNSEEN
    return has_all and selection.is_mean and len(selection.runs) >= RUNS_TO_CENTRE


def _of_pool(selection: Selection, weight: Floats) -> Risks:
    sums, runs = selection.sums, selection.runs
    # A block gives each record every role, so no client lacks a class in just one.
    if sums.by_class and not selection.facts.design.block:
        return pools.risks_by_class(sums.total, sums.weight, selection.unit, weight)
    risks = pools.risks(sums.total, sums.weight, selection.unit, weight)
    if not (may_be_centred(selection) and selection.has_records):
        return risks
    losses, client = list(map(selection.losses, runs)), runs[0].table.client
    noise = pools.sampling_noise(losses, lambda run: selection.roles(runs[run]), client)
    centred = pools.risks(sums.total - noise[..., :3, None], sums.weight, selection.unit, weight)
    return replace(risks, for_gaps=centred.gap_replicates)


def beyond_pool(selection: Selection, unweighted: Risks) -> BeyondPool:
    """Estimate the population of which the pool is a sample. It needs sums."""
    means = selection.sums.of_pool(len(selection.facts.pool or ()))
    wider = beyond.WiderRisks(means, unweighted, worse=int(selection.metric.best not in TARGETS))
    return BeyondPool(
        clients=int(np.isfinite(means[:, selection.role]).sum()),
        risk=wider.risk,
        gap=wider.gap,
        gap_difference=wider.gap_difference,
        new_client=beyond.new_client(means[:, Role.UNSEEN]),
        observed=beyond.observed(means[:, Role.UNSEEN]),
    )


def site_risks(selection: Selection) -> SiteRisks | None:
    """Return the risks of a pool's own sites, if whole blocks give each record every role."""
    if not (selection.facts.design.block and selection.runs):
        return None
    (records, sizes), (measured, link) = (
        site_records(selection),
        selection.squared or (selection, None),
    )
    roles = tuple(by_client(measured, Role(role), records) for role in range(len(RISKS)))
    if link:  # of the mean over all the sites' records, and not of each site's
        means = (np.full(len(sizes), pools.average(role.value[None], sizes)[0]) for role in roles)
        roles = tuple(role.mapped(link, mean) for role, mean in zip(roles, means, strict=True))
    return SiteRisks(roles, sizes.astype(float), selection.sign, selection.ends)


def site_records(selection: Selection) -> tuple[Integers, Integers]:
    """Return the sorted `Table.names` of the records that the runs hold, and each site's count."""
    sums, sites = selection.sums, len(selection.facts.pool or ())
    if selection.has_site_sums:
        return np.empty(0, int), selection.site_sums["size"].astype(int)
    if not selection.has_records:
        sizes = np.zeros(sites, int)
        np.maximum.at(sizes, sums.client, sums.size.astype(int))
        return np.empty(0, int), sizes
    first_has_all = selection.whole_pool and selection.role == Role.UNSEEN
    runs = selection.runs[:1] if first_has_all else selection.runs
    records = np.unique(np.concatenate([run.table.names for run in runs]))
    return records, np.bincount(records >> 32, minlength=sites)


def by_client(selection: Selection, role: Role, records: Integers) -> ByClient:
    """Return each site's value in a role. Its interval needs the `records` of `site_records`."""
    if selection.squared:
        squared = by_client(selection.squared[0], role, records)
        return squared.mapped(selection.squared[1], squared.value)
    sums, sites = selection.sums, len(selection.facts.pool or ())

    def runs() -> Iterator[tuple[Integers, Tally]]:
        for run in selection.runs:
            if (rows := selection.roles(run) == role).any():
                yield np.searchsorted(records, run.table.names[rows]), selection.tally(run, rows)

    if selection.has_records:
        measured = ByClient.of(runs, records >> 32, sites)
    else:
        measured = _from_site_sums(selection, role)
    measured = replace(measured, can_be_paired=selection.metric.best not in TARGETS)
    if role != Role.UNSEEN or selection.role != Role.UNSEEN:
        return measured
    values = np.full((len(selection.runs), sites), np.nan)
    np.put_along_axis(values, sums.client, sums.loss[..., role], axis=1)
    values = values[: selection.facts.design.block or None]
    # A supersample draws its records anew, so there the runs' noise averages out.
    factor = JACKKNIFE if selection.whole_pool else 1 / np.isfinite(values).sum(axis=0).clip(1)
    return replace(measured, training_noise=training_noise(values, factor))


def _from_site_sums(selection: Selection, role: Role) -> ByClient:
    """Return the sites' values, with intervals if their nodes summed up these very runs."""
    (_, sizes), stored = site_records(selection), under(f"{selection.loss}/", selection.site_sums)
    if not selection.has_site_sums:
        return ByClient.without_intervals(selection.sums.of_pool(len(sizes))[:, role], sizes)
    influence = stored["influence"][..., role]
    return ByClient(
        value=stored["value"][:, role],
        effective=stored["effective"][:, role],
        dof=stored["dof"][:, role],
        owner=np.repeat(np.arange(len(sizes)), influence.shape[1]),
        influence=influence.ravel(),
        is_count=bool(stored["is_count"].all()),
        peak=stored["peak"],
    )


def random_effects(selection: Selection) -> RandomEffects | None:
    """Pool the left-out values of the sites that can be judged, if there are enough of them."""
    scale = selection.metric.scale
    if not (scale and selection.facts.design.block and selection.runs):
        return None
    sites = by_client(selection, Role.UNSEEN, site_records(selection)[0])
    judged = can_be_judged(selection, sites) & ~np.isnan(sites.dof)
    if judged.sum() < beyond.MIN_CLIENTS:
        return None
    variances = sites.variance * (1 + 1 / np.where(judged, sites.dof, 1))
    return pool(sites.value[judged], variances[judged], scale)


def can_be_judged(selection: Selection, sites: ByClient) -> NDArray[np.bool_]:
    """Return which sites have enough records, and where it matters enough of each class."""
    (_, sizes), facts = site_records(selection), selection.facts
    is_enough = sites.effective > LEAST_TO_RANK - 1e-6
    if selection.metric.sets_classes_apart and facts.events and selection.whole_pool:
        events = np.array(facts.events, float)
        is_enough = np.minimum(events, sizes - events) >= LEAST_OF_A_CLASS
    return is_enough & ~np.isnan(sites.value)
