"""Which notes a point gets on its runs, its design, its pool and its metric."""

from collections.abc import Iterator

import numpy as np

from fedcmi_flwr.analysis.beyond import MIN_CLIENTS, MIN_FOR_NEW_CLIENT
from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.notes import Note, note
from fedcmi_flwr.results.objects import BeyondPool
from fedcmi_flwr.results.risks import MUCH_MISSING, may_be_centred, missing_share
from fedcmi_flwr.results.selection import Selection

FEW_DRAWS = 8  # below which no verdict is drawn
SMALL_POOL = 30


def run_notes(selection: Selection) -> Iterator[Note]:
    """Say why runs are missing, and repeat what was remarked before and during training."""
    if runs := selection.diverged:
        remedy = ""
        if all(len(run.rounds) for run in runs):
            remedy = (
                " Since the loss only rose, as privacy's noise can make it, you can also count "
                "those runs: raise train.diverged_above and repeat the `fedcmi run` command, which "
                "trains none of them again. A score that should rise belongs in "
                "evaluate.higher_is_better."
            )
        reason = runs[0].diverged.rstrip(".")
        yield note("diverged", count=len(runs), index=runs[0].index, reason=reason, remedy=remedy)
    if selection.invalid:
        yield note("invalid", reason=selection.invalid.rstrip("."))
    if selection.unfinished:
        yield note("unfinished", count=selection.unfinished)
    for code, text in dict.fromkeys([*selection.facts.warnings, *selection.warnings]):
        yield Note(code, text, warning=True)


def design_notes(selection: Selection, risks: Risks) -> Iterator[Note]:
    """Say what the design leaves unmeasured, and what its intervals describe."""
    design, draws, sums = selection.facts.design, len(set(selection.unit)), selection.sums
    if design.block:
        yield note("blocks")
    elif risks.risk["val"].low is None:
        yield note("no-intervals", count=draws, unit=design.unit)
    elif draws < FEW_DRAWS:
        yield note("few-draws", needed=FEW_DRAWS, count=draws, unit=design.unit)
    yield note("percentile-intervals")
    if design.audit:
        yield note("one-draw")
    if not sums.records[..., Role.TRAIN].any():
        yield note("role-not-scored")
    if selection.facts.alone:
        yield note("trained-alone")
    elif (share := missing_share(selection)) == 1:
        yield note("no-client-in-both-roles")
    elif share and not design.block:
        yield note("missing-roles", warning=share > MUCH_MISSING, share=share)
    if not selection.has_records:
        yield note("needs-records", results=", ".join(_results_of_records(selection)))
    elif may_be_centred(selection):
        yield note("centred")


def _results_of_records(selection: Selection) -> Iterator[str]:
    """Yield the results that the design would have with each record's loss, and lacks without."""
    yield "the spread of clients by sampling noise alone"
    if selection.facts.pool and not selection.has_site_sums:
        yield "the intervals for the pool's own sites"
    if may_be_centred(selection):
        yield "steadier gaps by centring"
    if selection.facts.groups and not (selection.has_site_sums and selection.facts.design.block):
        yield "the results by data.groups"
    if selection.facts.design.repeats:
        yield "the `paper` estimator"
    if selection.facts.design.audit:
        yield "the audit"


def pool_notes(selection: Selection, beyond: BeyondPool | None) -> Iterator[Note]:
    """Say which clients the numbers are about."""
    facts = selection.facts
    if facts.pool and not facts.design.block:
        code = "small-pool" if len(facts.pool) < SMALL_POOL else "fixed-pool"
        yield note(code, count=len(facts.pool))
    if beyond:
        yield note("beyond-pool", count=beyond.clients)
        if beyond.clients < MIN_CLIENTS:
            yield note("few-sites", needed=MIN_CLIENTS)
        if beyond.clients < MIN_FOR_NEW_CLIENT:
            yield note("no-new-client-interval", needed=MIN_FOR_NEW_CLIENT)
    if facts.left_out:
        is_claimed = facts.sampling == "independent"
        yield note("clients-left-out", warning=is_claimed, count=len(facts.left_out))


def metric_notes(selection: Selection) -> Iterator[Note]:
    """Say how a metric differs from a loss."""
    name, sums = selection.metric.name, selection.sums
    if (best := selection.metric.best) != "lowest":
        yield note("higher-is-better" if best == "highest" else f"best-at-{best}", name=name)
    if selection.is_mean:
        return
    yield note("not-a-mean", name=name)
    had, known = sums.records[..., Role.VAL :] > 0, ~np.isnan(sums.loss[..., Role.VAL :])
    if selection.whole_pool:
        had, known = had.max(axis=0), known.max(axis=0)
    if count := int((had & ~known).any(axis=-1).sum()):
        clients = int(had.any(axis=-1).sum())
        is_much = count > MUCH_MISSING * clients and not selection.facts.design.block
        yield note("metric-undefined", warning=is_much, count=count, clients=clients, name=name)
