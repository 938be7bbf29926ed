"""From a pool's runs to the intervals over its records."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.metrics import Terms, of_tally
from fedcmi_flwr.analysis.records import ByClient, Integers, SiteRisks, training_noise
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.risks import loss_ends
from fedcmi_flwr.results.selection import Selection, record_names

# Five models that each lack a fifth of the records are a jackknife: the variance of training on
# other records is 4 / 5 of their sum of squares, which is this multiple of their sample variance.
JACKKNIFE = 16 / 5


def all_records(selection: Selection) -> Integers:
    """Return the sorted `record_names` of all the runs."""
    first_has_all = selection.whole_pool and not selection.facts.alone
    runs = selection.runs[:1] if first_has_all else selection.runs
    return np.unique(np.concatenate([record_names(run) for run in runs]))


def by_client(selection: Selection, role: Role, records: Integers) -> ByClient:
    """Return the metric of each client of the pool in a role. `records` is from `all_records`."""
    owner, clients = records >> 32, len(selection.facts.pool or ())

    def runs() -> Iterator[tuple[Integers, Terms]]:
        for run in selection.runs:
            if (rows := selection.roles(run) == role).any():
                yield np.searchsorted(records, record_names(run)[rows]), selection.terms(run, rows)

    measured = ByClient.of(runs, owner, clients)
    if role != Role.UNSEEN or selection.facts.alone:
        return measured
    values = np.array([of_tally(*terms.tally(owner[rows], clients)) for rows, terms in runs()])
    values = values[: selection.facts.design.block or None]
    # A supersample draws its records anew, so there the runs' noise averages out.
    factor = JACKKNIFE if selection.whole_pool else 1 / np.isfinite(values).sum(axis=0).clip(1)
    return replace(measured, training_noise=training_noise(values, factor))


def site_risks(selection: Selection) -> SiteRisks | None:
    """Return the risks of a pool's own sites, if whole blocks give each record every role."""
    if not (selection.facts.design.block and selection.runs):
        return None
    records = all_records(selection)
    roles = tuple(by_client(selection, role, records) for role in Role if role != Role.SPARE)
    sizes = np.bincount(records >> 32, minlength=len(selection.facts.pool or ()))
    return SiteRisks(roles, sizes.astype(float), selection.sign, loss_ends(selection))
