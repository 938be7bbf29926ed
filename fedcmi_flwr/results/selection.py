"""Which of a point's runs count, and each client's sums of the chosen loss."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.calibration import LEAST_OF_A_CLASS
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Ends
from fedcmi_flwr.analysis.metrics import METRICS, Metric, Tally, Task, is_zero_one, of_sums
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig, under
from fedcmi_flwr.ledger import Facts, Ledger, Role, Run, Scores, Supersample, supersample
from fedcmi_flwr.remarks import Remark

Link = Callable[[Floats], Floats]

SHARED = "shared."  # starts the name of a loss of the shared model, where another is scored


@dataclass(frozen=True)
class ClientSums:
    """The `Scores` of all of a point's runs, for one loss at one round."""

    client: NDArray[np.int64]  # [run, client]
    size: Floats  # [run, client]
    records: NDArray[np.int64]  # [run, client, role], for train, val and unseen
    total: Floats  # [run, client, role, stratum]
    weight: Floats
    by_class: bool  # as `Metric.by_class`
    link: Link = np.asarray  # from the mean that the sums give to the metric

    @cached_property
    def loss(self) -> Floats:
        """[run, client, role]: the mean loss, or NaN."""
        return self._means(self.total, self.weight)

    def of_pool(self, clients: int) -> Floats:
        """Return the means [client, role] over all the runs, for each of a pool's clients."""
        sums = np.zeros((2, clients, *self.total.shape[2:]))
        for client, *tally in zip(self.client, self.total, self.weight, strict=True):
            sums[:, client] += tally
        return self._means(*sums)

    def _means(self, total: Floats, weight: Floats) -> Floats:
        # In a role that lacks a class that the client has in another, the mean would be over other
        # classes, and the difference no gap.
        present = weight > 0
        complete = (present == present.any(axis=-2, keepdims=True)).all(axis=-1)
        return self.link(np.where(complete | (not self.by_class), of_sums(total, weight), np.nan))


@dataclass(frozen=True)
class Extent:
    """What is known of the values that the records' losses take."""

    least: float
    most: float
    held_out_span: float  # from the least held-out loss to the largest
    is_zero_one: bool


@dataclass(frozen=True)
class Selection:
    """One point's usable runs, with the loss and the round that were asked for."""

    study: dict[str, Any]  # for arrays from elsewhere, only the population's sizes
    facts: Facts
    loss: str  # as it is stored, or one of `METRICS`
    round: int
    runs: list[Run]  # none if the point is invalid or any run diverged, so that it has no number
    diverged: list[Run] = field(default_factory=list)
    unfinished: int = 0
    warnings: list[Remark] = field(default_factory=list)  # of every finished run
    invalid: str = ""  # why none of its losses can be trusted
    has_fair_bits: bool = True  # as V and U always are in a ledger
    site_sums: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # see `site_sums.py`

    @property
    def is_ledger(self) -> bool:
        return "design" in self.study

    @property
    def unit(self) -> NDArray[np.int64]:
        """For each run, the unit that is independent of the others."""
        by_run = self.facts.design.unit == "run"
        return np.array([run.index if by_run else run.draw for run in self.runs], dtype=np.int64)

    @property
    def whole_pool(self) -> bool:
        """Whether every run holds the same clients, at their own sizes."""
        return bool(self.facts.pool) and not self.facts.design.supersample

    @property
    def role(self) -> Role:
        """The role that the model is judged in. Clients that train alone leave nobody unseen."""
        return Role.VAL if self.facts.alone else Role.UNSEEN

    @property
    def has_supersample(self) -> bool:
        """Whether each place of a supersample had a loss, stored or not."""
        return self.facts.design.supersample and self.is_mean and self.role == Role.UNSEEN

    @property
    def has_records(self) -> bool:
        """Whether the runs hold each record's loss, and not only the clients' sums."""
        return all(run.clients is None for run in self.runs)

    @property
    def has_site_sums(self) -> bool:
        """Whether real nodes have summed up these very runs, and this is their last round."""
        is_final = bool(self.runs) and self.round == self.runs[0].rounds[-1]
        summed = np.asarray(self.site_sums.get("runs", ())).tolist()
        return is_final and [run.index for run in self.runs] == summed

    def extra(self, name: str) -> Floats | None:
        """Return one of `Scores.extra` as [run, client, ...], if every run has it."""
        stored = [run.sums.get(self.loss) for run in self.runs]
        if not all(sums and name in sums.extra for sums in stored):
            return None
        return np.array([run.sums[self.loss].extra[name][self._row(run)] for run in self.runs])

    @property
    def prefix(self) -> str:
        """What marks the loss as the shared model's, or nothing."""
        is_shared = self.loss in (SHARED + name for name in self.facts.losses)
        return SHARED if self.facts.scored != "shared" and is_shared else ""

    @property
    def name(self) -> str:
        """The loss's name, whichever model it is of."""
        return self.loss.removeprefix(self.prefix)

    @property
    def scored(self) -> str:
        """The model whose loss this is."""
        return "shared" if self.prefix else self.facts.scored

    @property
    def is_stored(self) -> bool:
        """Whether the ledger holds the loss itself, and not the predictions that give it."""
        return self.loss in self.facts.losses

    @property
    def is_users(self) -> bool:
        """Whether the user's code gave the loss. Then its name means nothing to us."""
        source = dig(self.study, "model.losses") or dig(self.study, "app.path")
        return self.is_stored and (bool(source) or self.name not in METRICS)

    @cached_property
    def metric(self) -> Metric:
        if not self.is_users:
            return METRICS[self.name]
        declared = dig(self.study, "evaluate.higher_is_better") or ()
        rises = self.name in (*declared, *self.facts.higher_is_better)
        return Metric(self.name, best="highest" if rises else "lowest")

    @property
    def has_undeclared_direction(self) -> bool:
        """Whether the loss is a user's, who has not said in which losses higher is better."""
        return self.is_users and dig(self.study, "evaluate.higher_is_better") is None

    @property
    def is_mean(self) -> bool:
        """Whether each record has a loss of its own, which AUC does not give it."""
        is_other = self.metric.sets_classes_apart or self.metric.of_squared
        return not (is_other or self.name in self.facts.not_means)

    @cached_property
    def squared(self) -> "tuple[Selection, Link] | None":
        """For RMSE and R², the selection of the squared error, and what makes them of its mean."""
        if not (function := self.metric.of_squared):
            return None
        variance = self.facts.trivial.get("squared", np.nan)
        return replace(self, loss="squared"), lambda mse: function(np.maximum(mse, 0), variance)

    @property
    def sign(self) -> int:
        """What makes a positive gap the worse one."""
        return -1 if self.metric.best == "highest" else 1

    @property
    def task(self) -> Task:
        """What the stored predictions are of."""
        if self.facts.classes:
            return "two classes" if len(self.facts.classes) == 2 else "classes"
        return "multi-label" if dig(self.study, "data.task") == "multi-label" else "regression"

    @property
    def declared_ends(self) -> Ends:
        """The lowest and highest that the loss is said to be, which may be infinite."""
        low, high = self.facts.losses.get(self.loss) or self.metric.ranges[self.task]
        return -np.inf if low is None else low, np.inf if high is None else high

    @property
    def ends(self) -> Ends:
        """The declared ends, with one that some loss passes taken as infinite."""
        (low, high), extent = self.declared_ends, self.extent
        return low if low <= extent.least else -np.inf, high if high >= extent.most else np.inf

    @property
    def why_unbounded(self) -> str:
        """Why the losses cannot be rescaled to [0, 1], if they cannot."""
        (low, high), extent = self.declared_ends, self.extent
        if np.isinf(high - low):
            key = "evaluate.ranges" if self.is_users else "evaluate.loss_range"
            return f"the loss `{self.loss}` has no finite range (see {key})"
        if self.ends != self.declared_ends:
            loss = extent.most if extent.most > high else extent.least
            return f"a loss of {loss:.7g} lies outside [{low:g}, {high:g}], and none is clipped"
        return ""

    @cached_property
    def extent(self) -> Extent:
        if self.has_records and self.is_mean:
            every = [self.losses(run) for run in self.runs]
            roles = (run.table.role for run in self.runs)
            held_out = [loss[role != Role.TRAIN] for loss, role in zip(every, roles, strict=True)]
            least, most = _least_and_most(held_out)
            span, is_binary = max(most - least, 0.0), all(map(is_zero_one, every))
            return Extent(*_least_and_most(every), span, is_binary)
        means, total = self.sums.loss, self.sums.total
        least, most = _least_and_most([means[~np.isnan(means)]])
        if not self.is_mean:  # such as a share of pairs, or of each class's records
            is_share = not (self.metric.of_groups or self.metric.of_squared)
            return Extent(least, most, 0.0, is_zero_one=is_share)
        low, high = self.declared_ends
        largest = float(np.nanmax(means[..., Role.VAL :], initial=least))
        if (low, high) == (0, 1) and np.allclose(total, total.round(), rtol=0, atol=1e-3):
            return Extent(least, most, float(largest > 0 and least < 1), is_zero_one=True)
        if (fourth := self.extra("fourth")) is not None:
            root = float(np.nanmax(fourth[..., Role.VAL :], initial=0)) ** 0.25
            largest = max(largest, min(root, high))
        floor = min(least, 0 if np.isinf(low) else low)
        return Extent(least, most, float(largest - floor), is_zero_one=False)

    @cached_property
    def sums(self) -> ClientSums:
        """Each client's sums, from its records where the runs have them."""
        if self.squared:
            return replace(self.squared[0].sums, link=self.squared[1])
        parts = list(map(self._sums_of, self.runs))
        seats = max((len(ids) for ids, *_ in parts), default=0)
        if self.whole_pool:
            seats = len(self.facts.pool or ())
        shape, strata = (len(parts), seats), parts[0][-1].shape[-1] if parts else 1
        client, size = np.tile(np.arange(seats), (len(parts), 1)), np.zeros(shape)
        records, total, weight = np.zeros((*shape, 3), int), *np.zeros((2, *shape, 3, strata))
        for row, (ids, *columns) in enumerate(parts):
            seat = ids if self.whole_pool else slice(None)
            for array, values in zip((client, size, records, total, weight), (ids, *columns)):  # noqa: B905
                array[row, seat] = values
        return ClientSums(client, size, records, total, weight, self.metric.by_class)

    def _sums_of(self, run: Run) -> tuple[NDArray[Any], ...]:
        """Return one run's row of each array of `ClientSums`."""
        if clients := run.clients:
            stored, shape = run.sums[self.loss], (len(clients.id), 3, -1)
            total, weight = (
                a[self._row(run)].reshape(shape) for a in (stored.total, stored.weight)
            )
            return clients.id, clients.size, clients.records, total, weight
        clients, cell = run.table.clients, run.table.cell
        if self.is_mean:
            total, weight = (
                np.bincount(cell, self.losses(run), clients.records.size),
                clients.records,
            )
        else:
            total, weight = self.tally(run).sums(cell, clients.records.size)
        # Adds the spare records to the unseen ones, or leaves them out.
        merge = np.vstack([np.eye(3, dtype=int), [0, 0, self._scores_spare_records]]).T
        total, weight = (merge @ a.reshape(len(clients.id), len(Role), -1) for a in (total, weight))
        return clients.id, clients.size, clients.records @ merge.T, total, weight

    @property
    def _scores_spare_records(self) -> bool:
        """Outside a supersample, all that an unseen client has not adapted on is held out."""
        return not (self.facts.design.supersample or self.facts.scored == "adapted")

    def _row(self, run: Run) -> int:
        return int(run.rounds.tolist().index(self.round))

    def roles(self, run: Run) -> NDArray[np.int8]:
        """Return the role in which each record is scored."""
        last = Role.UNSEEN if self._scores_spare_records else Role.SPARE
        return np.minimum(run.table.role, np.int8(last))

    def losses(self, run: Run) -> NDArray[Any]:
        return run.at(self.loss, self.round)

    def predictions(self, run: Run) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each record's scores and label, from a run that stores them."""
        assert run.scores is not None
        assert run.labels is not None
        return run.scores[self._row(run)], run.labels

    def tally(self, run: Run, rows: NDArray[np.bool_] | slice = slice(None)) -> Tally:
        """Return some records' part in the metric. They must be all of a client's in a role."""
        if self.metric.of_groups:
            values = self._pseudo_values[run.index][rows, None]
            return Tally(np.nan_to_num(values), ~np.isnan(values) * 1.0)
        if not self.metric.tally:
            return Tally(self.losses(run)[rows, None])
        scores, labels = self.predictions(run)
        group = run.table.client.astype(np.int64) * len(Role) + self.roles(run)
        return self.metric.tally(scores[rows], labels[rows], group[rows])

    @cached_property
    def _pseudo_values(self) -> dict[int, Floats]:
        """By run, each record's. A site's records in one role are one group in a draw or block."""
        assert self.metric.of_groups
        by_run: dict[int, Floats] = {}
        for unit in np.unique(self.unit):
            runs = list(compress(self.runs, self.unit == unit))
            scores, labels = map(np.concatenate, zip(*map(self.predictions, runs), strict=True))
            names = np.concatenate([run.table.names for run in runs])
            roles = np.concatenate(list(map(self.roles, runs)))
            _, group = np.unique((names >> 32) * len(Role) + roles, return_inverse=True)
            _, distinct = np.unique(names * len(Role) + roles, return_index=True)
            counts = [np.bincount(group[distinct], labels[distinct] == label) for label in (0, 1)]
            values = self.metric.of_groups(np.diff(scores.astype(float))[:, 0], labels, group)
            values[np.minimum(*counts)[group] < LEAST_OF_A_CLASS] = np.nan
            ends = np.cumsum([len(run.table.role) for run in runs])
            by_run |= dict(zip((run.index for run in runs), np.split(values, ends), strict=False))
        return by_run

    def groups(self) -> Iterator[tuple[str, str, "Selection"]]:
        """Yield each column of `data.groups` and each of its values, with those records alone.

        A group that nothing is known of has no runs.
        """
        every = [
            (name, *value)
            for name, values in self.facts.groups.items()
            for value in enumerate(values)
        ]
        for number, (column, code, value) in enumerate(every):
            if self.has_records:
                masks = [(run, run.groups[column] == code) for run in self.runs]
                part = replace(
                    self, runs=[run.of_records(rows) for run, rows in masks if rows.any()]
                )
            else:
                part = replace(self, site_sums=under(f"group {number}/", self.site_sums))
                part = part if part.has_site_sums else replace(part, runs=[])
            yield column, value, replace(part, facts=replace(self.facts, events=[]))

    def supersample(self) -> Supersample:
        return supersample(self.runs, self.study["population"]["clients"], self.loss, self.round)

    def training_loss(self) -> "Selection":
        """Return the selection of the loss that was trained on, for the same model."""
        return replace(self, loss=self.prefix + self.facts.training_loss)

    def mean_on_training_records(self) -> float:
        """Return the mean loss over all the runs' training records, or NaN if none was scored."""
        total, weight = (
            a[:, :, Role.TRAIN].sum((0, 1)) for a in (self.sums.total, self.sums.weight)
        )
        return float(of_sums(total, weight))


def _least_and_most(arrays: list[NDArray[Any]]) -> tuple[float, float]:
    ends = [float(end) for array in arrays if len(array) for end in (array.min(), array.max())]
    return min(ends, default=np.inf), max(ends, default=-np.inf)


def select(ledger: Ledger, point: int, loss: str | None, round_: int | None) -> Selection:
    """Read a point's runs, for a loss and a round. The defaults are the first and the last."""
    entry = ledger.manifest.points[point]
    facts, name = entry.facts, next(iter(entry.facts.losses)) if loss is None else loss
    if name not in facts.losses and facts.scored == "shared":
        name = name.removeprefix(SHARED)  # its shared model is its model
    chosen = Selection(
        entry.study, facts, name, 0, [], site_sums=under(f"{point}/", ledger.site_sums)
    )
    if not chosen.is_stored:
        _check_metric(ledger, chosen, loss or name)
    finished = [_prepared(ledger.run(point, index), chosen) for index in ledger.finished(point)]
    runs = [run for run in finished if not run.diverged]
    rounds = runs[0].rounds.tolist() if runs else [round_ or dig(entry.study, "train.rounds")]
    if runs and round_ is not None and round_ not in rounds:
        raise InputError(f"{ledger.path} has no losses at round {round_}. It has rounds {rounds}.")
    diverged, invalid = [run for run in finished if run.diverged], facts.invalid
    if name == "auc" and any(run.scores is not None and np.isinf(run.scores).any() for run in runs):
        invalid = "an earlier fedcmi stored probabilities that round to 0 or 1, and so tie"
    # Part of a pair or block would bring back the clients' own difficulty, which the rest cancels.
    whole, counts = facts.design.block or 2 * facts.design.paired, Counter(r.draw for r in runs)
    return replace(
        chosen,
        round=rounds[-1] if round_ is None else round_,
        runs=[] if diverged or invalid else [run for run in runs if whole in (0, counts[run.draw])],
        diverged=diverged,
        invalid=invalid,
        unfinished=max(entry.runs - len(finished), 0),
        warnings=[remark for run in finished for remark in run.warnings],
    )


def _check_metric(ledger: Ledger, chosen: Selection, asked: str) -> None:
    facts, name = chosen.facts, chosen.loss
    fitting = [key for key, metric in METRICS.items() if chosen.task in metric.ranges]
    if name in fitting and METRICS[name].of_squared and not dig(chosen.study, "model.losses"):
        if "squared" in facts.losses and (name == "rmse" or "squared" in facts.trivial):
            return
        raise InputError(f"{ledger.path} lacks the label's variance or squared error for {name}")
    if name in METRICS and METRICS[name].ranges and not facts.scores:
        raise InputError(
            f"{ledger.path} stores no scores, which {name} needs. Train with "
            "evaluate.scores = true, in a new ledger."
        )
    if name not in fitting:
        scored = f" Its scores give {', '.join(fitting)}." if facts.scores else ""
        raise InputError(
            f"{ledger.path} has no loss {asked!r}. It stores {', '.join(facts.losses)}.{scored}"
        )


def _prepared(run: Run, chosen: Selection) -> Run:
    """Return a run with the chosen loss, or else as diverged."""
    if reason := run.diverged or _why_diverged(run, chosen):
        return replace(run, diverged=reason, losses={})
    return with_loss(run, chosen)


def with_loss(run: Run, chosen: Selection) -> Run:
    """Return a run with the chosen loss, and without those that it is not judged by."""
    facts, losses, prefix = chosen.facts, dict(run.losses), chosen.prefix
    if run.clients and not (chosen.is_stored or chosen.squared):
        sums = under(f"{chosen.loss}/", chosen.site_sums)
        if run.index not in chosen.site_sums.get("runs", ()):
            raise InputError(f"the nodes have yet to send {chosen.loss}. Repeat `fedcmi run`.")
        row = chosen.site_sums["runs"].tolist().index(run.index)
        total, weight = (sums[part][row][:, run.clients.id] for part in ("total", "weight"))
        return replace(run, sums=run.sums | {chosen.loss: Scores(total, weight)})
    if not chosen.is_stored and (of_records := chosen.metric.of_records):
        assert run.scores is not None
        assert run.labels is not None
        values = np.array([of_records(scores, run.labels) for scores in run.scores])
        losses[chosen.loss] = values.clip(*chosen.declared_ends).astype(np.float32)  # of rounding
    judges = {prefix + name for name in (*facts.trivial, facts.training_loss)}
    kept = losses.keys() & {chosen.loss, SHARED + chosen.loss, *judges}
    scores = run.scores if chosen.metric.sets_classes_apart else None
    return replace(run, losses={name: losses[name] for name in kept}, scores=scores)


def _why_diverged(run: Run, chosen: Selection) -> str:
    """Return why a loss exploded without overflowing, which would pass for an enormous gap."""
    if not run.untrained:
        return ""
    name = chosen.facts.training_loss
    for loss in chosen.facts.losses.keys() & {name, SHARED + name}:  # adapting can hide it
        trained = replace(chosen, loss=loss, round=int(run.rounds[-1]), runs=[run])
        final = trained.mean_on_training_records()
        # As a rise, since a user's loss may be negative.
        allowed = (chosen.study["train"]["diverged_above"] - 1) * abs(run.untrained)
        if trained.sign > 0 and final - run.untrained > allowed:
            return f"its training loss rose from {run.untrained:.3g} to {final:.3g}"
    return ""
