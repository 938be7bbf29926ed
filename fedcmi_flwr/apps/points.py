"""One point of a study of an app: its clients in each run, and a run as the ledger stores it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedcmi_flwr.apps.preflight import Findings
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.scoring import Measured, RunSpec, Seat
from fedcmi_flwr.ledger.runs import Clients, Role, Run, Scores, Table
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.designs import Assignment, Crossval, Design, design_of
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer


class ClientCrossval(Crossval):
    """Only the clients are in folds. Each keeps the app's own split of its records."""

    record_folds: ClassVar[int] = 1


def app_design(study: Study) -> Design:
    return ClientCrossval(study) if study.design.kind == "crossval" else design_of(study)


def draws_records(study: Study) -> bool:
    """Return whether the study draws U, and so needs the loss of each record."""
    return study.gives("population.samples") or study.design.kind in ("audit", "paper")


@dataclass(frozen=True)
class Partitions:
    """The clients that a study draws from."""

    ids: list[int]
    sizes: list[int]
    minimums: tuple[int, ...] = ()  # only real nodes have them

    @property
    def names(self) -> list[str]:
        return list(map(str, self.ids))


@dataclass(frozen=True)
class AppPoint:
    study: Study  # with the defaults that depend on the app
    app: App
    source_digest: str
    findings: Findings
    pool: Partitions

    @property
    def design(self) -> Design:
        return app_design(self.study)

    @property
    def rounds(self) -> list[int]:
        """Evenly spaced rounds whose losses are stored, the last among them."""
        possible = self.findings.rounds
        count = min(self.study.evaluate.count, len(possible))
        return [possible[len(possible) * step // count - 1] for step in range(1, count + 1)]

    def spec(self, run: int) -> RunSpec:
        """Return all that a process needs for a run."""
        # The two runs of a mirrored draw start from the same weights.
        position = self.design.draw(run) if self.design.facts.paired else run
        seed = integer(self.study.seed, Purpose.TASK, position)
        seats = self._seats(self.design.assign(self.pool, run))
        return RunSpec(self.app, self.source_digest, seed, seats, self.rounds, self.findings.method)

    def _seats(self, assignment: Assignment) -> list[Seat]:
        seats, design, run = [], self.design, assignment.run
        for place, position in enumerate(assignment.clients):
            client = self.pool.ids[position]
            seat = Seat(client, bool(assignment.takes_part[place]), *self.findings.sizes[client])
            if draws_records(self.study):
                rows = design.records(seat.train_size, design.draw(run), place)
                selected = design.split(self.study.seed, run, place, len(rows))
                seat = replace(seat, rows=rows, training_rows=rows[selected])
            seats.append(seat)
        return seats

    def to_run(self, run: int, measured: Measured) -> Run:
        """Return a run as the ledger stores it."""
        assignment, metrics = self.design.assign(self.pool, run), self.findings.method.metrics
        values = np.where(np.isfinite(measured.values), measured.values, np.nan)
        by_record = draws_records(self.study)
        # An AUC may be undefined at one client. A loss that is not finite has overflowed.
        is_missing = np.isnan(values[-1, ..., 0] if by_record else values[-1, :, 1, 0])
        if is_missing.any() if by_record or "loss" in metrics[0].lower() else is_missing.all():
            reason = f"its `{metrics[0]}` is not finite"
            return Run(run, assignment.draw, Table.empty(), np.empty(0, np.int64), {}, reason)

        seats = self._seats(assignment)
        if by_record:
            losses = {
                name: values[..., column].reshape(len(values), -1)
                for column, name in enumerate(metrics)
            }
            table = _table(assignment, seats)
            stored = Run(run, assignment.draw, table, np.array(self.rounds), losses)
        else:
            clients = self._clients(assignment, seats, measured)
            means = values[:, :, [0, 1, 1]]  # train, val and unseen
            sums = {
                name: Scores.of_means(means[..., column], clients.records)
                for column, name in enumerate(metrics)
            }
            stored = Run.of_sums(run, assignment.draw, self.rounds, clients, sums)
        return replace(stored, warnings=self._remarks(assignment, measured))

    def _clients(self, assignment: Assignment, seats: list[Seat], measured: Measured) -> Clients:
        train, test = np.array([(seat.train_size, seat.test_size) for seat in seats]).T
        records = np.zeros((len(seats), 3), np.int64)
        if self.findings.method.layout:
            records[:, Role.TRAIN] = np.where(measured.trained, train, 0)
        records[:, Role.VAL] = np.where(measured.trained, test, 0)
        records[:, Role.UNSEEN] = np.where(assignment.takes_part, 0, test)
        return Clients(assignment.clients, train + test, records)

    def _remarks(self, assignment: Assignment, measured: Measured) -> tuple[Remark, ...]:
        remarks = []
        if (assignment.takes_part & ~measured.trained).any():
            effect = "They count in no risk of that run."
            if draws_records(self.study):
                effect = "They count as participants, since V says who was offered to the server."
            text = f"In some runs, the app's server never had some participants train. {effect}"
            remarks.append(Remark("never-sampled", text))
        if measured.last_round != self.rounds[-1]:
            text = (
                f"Some runs did not end at round {self.rounds[-1]}, which stands for each run's "
                "final model. A server that stops by its clients' evaluation flatters `val`."
            )
            remarks.append(Remark("rounds-vary", text))
        return tuple(remarks)


def _table(assignment: Assignment, seats: list[Seat]) -> Table:
    """Return the table of a supersample. A record is numbered within its client's training half."""
    rows = [seat.rows for seat in seats if seat.rows is not None]
    selected = np.concatenate([np.isin(seat.rows, seat.training_rows) for seat in seats])  # type: ignore[arg-type]
    place = np.repeat(np.arange(len(seats)), assignment.sizes)
    return Table(
        record=np.concatenate(rows),
        client=assignment.clients[place].astype(np.int32),
        role=Role.of(assignment.takes_part[place], selected),
        weight=np.full(len(place), 2, np.float32),  # each role has half of a client's rows
        place=np.arange(len(place), dtype=np.int32),
    )
