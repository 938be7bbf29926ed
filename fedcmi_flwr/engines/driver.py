"""Trains what a ledger still lacks, a stack at a time, on any grid."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.resuming import merged
from fedcmi_flwr.ledger import Ledger, LedgerWriter
from fedcmi_flwr.models.layout import State
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.loop import Rounds
from fedcmi_flwr.strategies.placement import Placement
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.strategies.state import RunState, make_aggregator
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.messages import to_array

Runs = list[tuple[int, int]]  # (point, run)

# Past this, an exchange's fixed cost is already negligible, and a larger stack only puts off the
# first finished runs.
LARGEST_STACK = 2**30


def train(plan: Plan, grid: Grid, placement: Placement, listener: Listener) -> None:
    job, options = plan.job, plan.job.options
    with LedgerWriter.open(Path(job.out), plan.manifest, merged) as ledger:
        report_damage(ledger, listener)
        # Real nodes take the job from the app, never from a message.
        config = ConfigRecord({} if options.superlink else {"job": job.model_dump_json()})
        while waiting := unfinished(plan, ledger):
            checkpoint = ledger.checkpoint()
            runs = checkpoint.members if checkpoint else next(stacks(plan, waiting))
            progress = _progress(plan, sorted(set(waiting) - set(runs)), listener)
            members, arrays = start_stack(plan, runs)
            rounds = Rounds(grid, config, options.patience, options.checkpoint_every, progress)
            rounds.play(SelectedFedAvg(members, placement, LossHook(ledger)), arrays, checkpoint)
            ledger.clear_checkpoint()
        ledger.clear_checkpoint()  # left by a kill just after its stack's last run was written


def report_damage(ledger: LedgerWriter, listener: Listener) -> None:
    for file in ledger.remove_damaged():
        listener(Event("note", f"{file} was damaged, so its work is done again"))


def unfinished(plan: Plan, ledger: Ledger | None) -> Runs:
    return [
        (point, run)
        for point, study in enumerate(plan.job.studies)
        for run in sorted(
            {*range(study.design.total_runs)} - {*(ledger.finished(point) if ledger else ())}
        )
    ]


def stacks(plan: Plan, runs: Runs) -> Iterator[Runs]:
    """The runs in order, in stacks of about one size that fit half the memory budget."""
    limit = min(plan.job.options.memory * 2**30 / 2, LARGEST_STACK)
    total = sum(plan.run_bytes[point] for point, _ in runs)
    even = total / math.ceil(total / limit) if runs else 0
    stack: Runs = []
    size = 0
    for point, run in runs:
        if stack and (size >= even or size + plan.run_bytes[point] > limit):
            yield stack
            stack, size = [], 0
        stack.append((point, run))
        size += plan.run_bytes[point]
    if stack:
        yield stack


def start_stack(plan: Plan, runs: Runs) -> tuple[list[RunState], ArrayRecord]:
    """The runs before their first round, and their initial weights."""
    members, arrays = [], ArrayRecord()
    for point, run in runs:
        study, pool_info = plan.job.studies[point], plan.pools[point]
        roster = sampler(study).seats(pool_info, run)
        state = State(build_model(study, pool_info.schema, plan.job.code, roster.draw))
        aggregator = make_aggregator(study, roster, state, plan.job.code)
        members.append(RunState(point, run, study, pool_info, roster, aggregator))
        arrays[members[-1].key] = to_array(state.numpy())
    return members, arrays


def _progress(plan: Plan, later: Runs, listener: Listener) -> Callable[[list[RunState], int], None]:
    """Reports the share of the study that is done, counting a round by its records."""
    studies = plan.job.studies
    records = [
        int(sampler(s).seats(c, 0).sizes.sum()) for s, c in zip(studies, plan.pools, strict=True)
    ]
    work = [count * study.train.rounds for count, study in zip(records, studies, strict=True)]
    total = sum(own * study.design.total_runs for own, study in zip(work, studies, strict=True))
    after = sum(work[point] for point, _ in later)

    def report(members: list[RunState], round_: int) -> None:
        left = sum(work[m.point] - round_ * records[m.point] for m in members if not m.done)
        listener(Event("progress", f"round {round_}", max(0.0, 1 - (after + left) / total)))

    return report
