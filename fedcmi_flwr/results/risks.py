"""From each record's loss to each client's mean, and to a point's risks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis import centring, pools
from fedcmi_flwr.analysis.gaps import RISKS, Risks, Unobserved
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Ends, leave_each_out, sum_by_draw
from fedcmi_flwr.analysis.metrics import is_zero_one, of_tally, ratio
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.selection import Selection

# With fewer, the runs lean on each other more than the jackknife can see.
RUNS_TO_CENTRE = 8


@dataclass(frozen=True)
class ClientMeans:
    """The clients of each run, in the order of their ids."""

    client: NDArray[np.int64]  # [run, client]
    size: Floats  # [run, client]
    records: NDArray[np.int32]  # [run, client, 3]: how many it has as each of `RISKS`
    total: Floats  # [run, client, 3, stratum]: with `weight`, the tally of `metrics.Terms`
    weight: Floats
    by_class: bool  # as `Metric.by_class`

    @classmethod
    def of(cls, selection: Selection) -> Self:
        runs, pool = selection.runs, selection.facts.pool or []
        seats = len(pool) if selection.whole_pool else 0
        shape = len(runs), seats or (len(np.unique(runs[0].table.client)) if runs else 0)
        client, size = np.empty(shape, np.int64), np.empty(shape)
        records = np.empty((*shape, 3), np.int32)
        total, weight = np.empty((2, *shape, 3, selection.terms(runs[0]).strata if runs else 1))
        for row, run in enumerate(runs):
            table = run.table
            client[row], seat = (
                (np.arange(seats), table.client.astype(np.int64))
                if seats
                else np.unique(table.client, return_inverse=True)
            )
            key, cells = seat * len(Role) + selection.roles(run), shape[1] * len(Role)
            # Each role's weights add up to the client's size, and some role is never empty.
            sizes = np.bincount(seat * len(Role) + table.role, table.weight, cells)
            size[row] = sizes.reshape(-1, len(Role)).max(axis=1).round()
            records[row] = np.bincount(key, minlength=cells).reshape(-1, len(Role))[:, :3]
            total[row], weight[row] = (
                sums.reshape(shape[1], len(Role), -1)[:, :3]
                for sums in selection.terms(run).tally(key, cells)
            )
        by_class = bool(selection.metric and selection.metric.by_class)
        return cls(client, size, records, total, weight, by_class)

    @cached_property
    def loss(self) -> Floats:
        """[run, client, 3]: the mean loss in each role, or NaN."""
        return self._means(self.total, self.weight)

    def of_pool(self, clients: int) -> Floats:
        """[client, 3]: the means over all the runs, for each of a pool's clients."""
        sums = np.zeros((2, clients, *self.total.shape[2:]))
        for client, *tally in zip(self.client, self.total, self.weight, strict=True):
            sums[:, client] += tally
        return self._means(*sums)

    def _means(self, total: Floats, weight: Floats) -> Floats:
        """Return the metric of tallies [..., 3, stratum].

        It is NaN in a role that lacks a class that the client has in another. The two would be
        means over different classes, and their difference no gap.
        """
        present = weight > 0
        complete = (present == present.any(axis=-2, keepdims=True)).all(axis=-1)
        return np.where(complete | (not self.by_class), of_tally(total, weight), np.nan)


def is_centred(selection: Selection) -> bool:
    """Whether every run has every record, and chance decides how often each is held out."""
    facts = selection.facts
    by_chance = selection.whole_pool and not (facts.design.block or facts.alone)
    return by_chance and selection.is_mean and len(selection.runs) >= RUNS_TO_CENTRE


def risks_of(
    selection: Selection, means: ClientMeans | None = None, *, weighted: bool = True
) -> Risks:
    """Return the risks with clients `weighted` by their size, or else counting once."""
    if not selection.runs:
        return Risks(np.empty((0, len(RISKS))), sign=selection.sign)
    if selection.facts.design.supersample and selection.is_mean:
        risks = Risks.of_runs(run_risks(selection), selection.unit)
        each_run = np.bincount(selection.runs[0].table.role, minlength=len(RISKS))[: len(RISKS)]
        unobserved = Unobserved(len(selection.runs) * each_run.astype(float))
    else:
        means = means or ClientMeans.of(selection)
        size = means.size if weighted else np.ones_like(means.size)
        risks = _of_clients(selection, means, size)
        unobserved = _unobserved(selection, means, size)
    losses = _LossRange.of(selection)
    unobserved = replace(
        unobserved,
        largest=losses.held_out_span,
        is_zero_one=losses.is_zero_one,
        in_one_run=len(selection.runs[0].table.record),
    )
    return replace(risks, sign=selection.sign, ends=losses.ends, unobserved=unobserved)


def loss_ends(selection: Selection) -> Ends:
    """Return the range of the loss. A declared end that some loss passes is taken as infinite."""
    return _LossRange.of(selection).ends


@dataclass(frozen=True)
class _LossRange:
    ends: Ends
    held_out_span: float  # from the least held-out loss to the largest
    is_zero_one: bool

    @classmethod
    def of(cls, selection: Selection) -> Self:
        if not selection.is_mean:  # a share of pairs, or of each class's records
            return cls(selection.ends, 0.0, is_zero_one=True)
        every, held_out, zero_one = [], [], True
        for run in selection.runs:
            losses = selection.losses(run)
            every += [float(losses.min()), float(losses.max())]
            if len(kept := losses[run.table.role != Role.TRAIN]):
                held_out += [float(kept.min()), float(kept.max())]
            zero_one = zero_one and is_zero_one(losses)
        low, high = selection.ends
        ends = low if low <= min(every) else -np.inf, high if high >= max(every) else np.inf
        return cls(ends, max(held_out, default=0.0) - min(held_out, default=0.0), zero_one)


def _of_clients(selection: Selection, means: ClientMeans, size: Floats) -> Risks:
    """Return the risks as weighted means over clients, whose weights [run, client] are `size`."""
    # A block gives each record every role, so no client lacks a class in just one.
    by_class = means.by_class and not selection.facts.design.block
    if selection.whole_pool:
        return (_of_pool_by_class if by_class else _of_pool)(selection, means, size.max(axis=0))
    # Each run has new clients, all of one size, so no client has a mean over runs.
    if by_class:
        total, count = (
            leave_each_out(sum_by_draw(sums.sum(axis=1), selection.unit))
            for sums in (means.total, means.weight)
        )
        return Risks(ratio(total, count)[..., count[0].any(axis=0)].mean(axis=-1))
    by_run = pools.average(means.loss.transpose(0, 2, 1), size[:, None])
    return Risks.of_runs(by_run, selection.unit)


def _of_pool(selection: Selection, means: ClientMeans, weight: Floats) -> Risks:
    # A gap measured on a few clients could otherwise move a risk out of the loss's range.
    low, high = selection.ends
    ends = float(np.nanmin(means.loss, initial=low)), float(np.nanmax(means.loss, initial=high))
    runs, pool = selection.runs, (means.weight, selection.unit, weight, ends)
    risks = pools.risks(means.total, *pool)
    if not is_centred(selection):
        return risks
    losses, client = list(map(selection.losses, runs)), runs[0].table.client
    noise = centring.sampling_noise(losses, lambda run: selection.roles(runs[run]), client)
    centred = pools.risks(means.total - noise[..., :3, None], *pool)
    return replace(risks, centred=centred.gap_replicates)


def _of_pool_by_class(selection: Selection, means: ClientMeans, weight: Floats) -> Risks:
    """Return the mean over the classes of each one's risks. A client counts by its share of it."""
    counts = means.weight.sum(axis=(0, 2))
    weights = weight[:, None] * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    classes = [
        pools.risks(
            means.total[..., [label]],
            means.weight[..., [label]],
            selection.unit,
            weights[:, label],
            selection.ends,
        )
        for label in np.flatnonzero(counts.any(axis=0))
    ]
    rows = min(len(risks.replicates) for risks in classes)
    return Risks(
        np.mean([risks.replicates[:rows] for risks in classes], axis=0),
        np.min([risks.freedom for risks in classes if risks.freedom is not None], axis=0),
        centred=np.mean([risks.gap_replicates[:rows] for risks in classes], axis=0),
    )


def _unobserved(selection: Selection, means: ClientMeans, size: Floats) -> Unobserved:
    if not selection.whole_pool:
        return Unobserved(means.records.sum(axis=(0, 1)).astype(float))
    weight, records = size.max(axis=0), means.records.sum(axis=0)
    # As many records, equally weighted, would measure each risk as well.
    shares = ratio(weight[:, None] * (records > 0), weight @ (records > 0))
    effective = ratio(np.ones(len(RISKS)), np.nansum(ratio(shares**2, records), axis=0))
    if selection.facts.design.block:
        return Unobserved(effective)
    unseen = selection.sign * means.loss[..., Role.UNSEEN]
    return Unobserved(effective, rare_set=pools.rare_set(unseen, weight))


def run_risks(selection: Selection) -> Floats:
    """Return every run's mean loss [R, 3] in each role, which in a supersample are its risks."""
    risks = np.full((len(selection.runs), len(RISKS)), np.nan)
    if selection.is_mean:
        for row, run in zip(risks, selection.runs, strict=True):
            total = np.bincount(run.table.role, selection.losses(run), len(Role))
            row[:] = ratio(total, np.bincount(run.table.role, minlength=len(Role)))[: len(RISKS)]
    return risks
