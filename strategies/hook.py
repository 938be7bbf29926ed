"""The server-side hook that gathers per-sample losses and writes finished runs to the ledger."""

import math
from dataclasses import dataclass

import numpy as np

from fedcmi_flwr.ledger import LedgerWriter, Role, Run, Table
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.wire.requests import Reply


@dataclass(frozen=True)
class LossHook:
    ledger: LedgerWriter

    def collect(self, member: RunState, round_: int, answers: list[Reply]) -> None:
        """Take one evaluation, whose answers cover the run's seats in order."""
        member.records = np.concatenate([answer["record"] for answer in answers])
        for name in member.pool_info.schema.losses:
            member.losses.setdefault(name, []).append(np.concatenate([a[name] for a in answers]))
        if round_ < member.study.train.rounds:
            return
        table = _table(member)
        schema = member.pool_info.schema
        guessing = 0.0 if schema.classes is None else math.log(schema.outputs)
        untrained = max(member.untrained_loss, guessing)
        rounds = np.array(member.study.evaluated_rounds)
        losses = {name: np.stack(rows) for name, rows in member.losses.items()}
        self._finish(
            member, Run(member.run, member.roster.draw, table, rounds, losses, untrained=untrained)
        )

    def diverged(self, member: RunState, reason: str) -> None:
        table = Table(**{name: column[:0] for name, column in vars(_table(member)).items()})
        nothing = np.empty(0, np.int64)
        self._finish(member, Run(member.run, member.roster.draw, table, nothing, {}, reason))

    def _finish(self, member: RunState, run: Run) -> None:
        self.ledger.save_run(member.point, run)
        member.losses, member.done = {}, True


def _table(member: RunState) -> Table:
    roster, study = member.roster, member.study
    chosen = np.concatenate(
        [
            sampler(study).selected(member.run, seat, size)
            for seat, size in enumerate(roster.sizes.tolist())
        ]
    )
    seat = np.repeat(np.arange(len(roster)), roster.sizes)
    sizes, trained = roster.sizes[seat], roster.trained[seat]
    role = Role.of(roster.takes_part[seat], chosen)
    place = np.full(len(role), -1) if not study.design.is_supersample else np.arange(len(role))
    return Table(
        record=member.records.astype(np.int64),
        client=roster.clients[seat].astype(np.int32),
        role=role,
        weight=(sizes / np.where(chosen, trained, sizes - trained)).astype(np.float32),
        place=place.astype(np.int32),
    )
