"""Ledgers with planted gaps, for the tests of the analyzer and the report."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from fedcmi_flwr.clients.real.sums import sums_of
from fedcmi_flwr.ledger import (
    Clients,
    Facts,
    LedgerWriter,
    Manifest,
    PointEntry,
    Role,
    Run,
    Scores,
    Table,
)
from fedcmi_flwr.results import analyze
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.study.keys import Study

ROUNDS = np.array([5, 10])
LOSSES = {"error": [0.0, 1.0], "cross_entropy": [0.0, None]}


def planted_run(index, study, rates, pool):
    """Errors are coins with one rate for each role at the last round, and fair coins before it."""
    clients, samples, kind = study.population.clients, study.population.samples, study.design.kind
    per_draw = {"mirror": 2, "paper": study.design.repeats, "audit": study.design.runs}
    draw = index // per_draw.get(kind, 1)
    by_draw, by_run = np.random.default_rng([0, draw]), np.random.default_rng([1, index])
    V = (by_run if kind == "audit" else by_draw).integers(2, size=clients)
    V ^= index % 2 if kind == "mirror" else 0
    U = (by_draw if kind == "mirror" else by_run).integers(2, size=(clients, 2, samples))
    place = by_run.permutation(4 * clients * samples)
    pair, side, sample, column = np.unravel_index(place, (clients, 2, samples, 2))
    chosen = U[pair, side, sample] == column
    role = np.where(
        V[pair] == side,
        np.where(chosen, Role.TRAIN, Role.VAL),
        np.where(chosen, Role.SPARE, Role.UNSEEN),
    )
    seats = np.random.default_rng([2, draw]).permutation(len(pool)) if pool else range(2 * clients)
    client = np.array(seats)[2 * pair + side]
    rate = np.array([*rates, rates[-1]])[role]
    error = by_run.random((2, len(place))) < [np.full(len(place), 0.5), rate]
    entropy = (3 * error + 0.1) * by_run.exponential(size=error.shape)
    table = Table(place, client, role.astype(np.int8), np.full(len(place), 2, np.float32), place)
    losses = {"error": error.astype(np.uint8), "cross_entropy": entropy.astype(np.float32)}
    return Run(index, draw, table, ROUNDS, losses)


def point(settings=None, *, rates=(0.05, 0.15, 0.4), kind="fresh", runs=8, **facts):
    """A point's entry and its runs. `settings` are dotted keys."""
    keys = {
        "population": {"clients": 6, "samples": 10},
        "design": {"kind": kind, "runs": runs},
        "train": {"rounds": 10},
    }
    for key, value in (settings or {}).items():
        section, name = key.split(".")
        keys.setdefault(section, {})[name] = value
    study = Study.model_validate(keys)
    usual = {"data_hash": "h", "losses": LOSSES, "training_loss": "cross_entropy"}
    facts = Facts(**usual | {"sampling": "dependent", "design": design_of(study).facts} | facts)
    entry = PointEntry(settings or {}, study.model_dump(), {}, design_of(study).runs(None), facts)
    return entry, [planted_run(index, study, rates, facts.pool) for index in range(entry.runs)]


def with_keys(planted, keys, *, swept=False):
    """The point with further dotted keys or tables in its study, as they are given."""
    entry, runs = planted
    study = dict(entry.study)
    for key, value in keys.items():
        section, _, name = key.partition(".")
        study[section] = study.get(section, {}) | ({name: value} if name else value)
    return replace(entry, study=study, settings=entry.settings | (keys if swept else {})), runs


def with_facts(planted, **facts):
    entry, runs = planted
    return replace(entry, facts=replace(entry.facts, **facts)), runs


def with_losses(planted, ranges, make):
    """The point with other losses, of which the first is trained on: `make(run)` gives them."""
    entry, runs = with_facts(planted, losses=ranges, training_loss=next(iter(ranges)))
    return entry, [replace(run, losses=make(run)) for run in runs]


def personalised(planted, scored="adapted"):
    """The point's model becomes the shared one, and the scored one has half its losses."""
    entry, runs = planted

    def twins(losses):
        return {f"shared.{name}": values for name, values in losses.items()}

    ranges = entry.facts.losses
    entry, _ = with_facts(planted, scored=scored, losses=ranges | twins(ranges))
    halves = [{name: values / 2 for name, values in run.losses.items()} for run in runs]
    return entry, [
        replace(run, losses=own | twins(run.losses)) for run, own in zip(runs, halves, strict=True)
    ]


def pool_point(sizes, loss, settings=None, *, runs=16, **facts):
    """A `split` of one pool. `loss(rng, client, role)` gives a run's losses, at both rounds."""
    pool = [f"site {number}" for number in range(len(sizes))]
    facts = {"sampling": "pool", "pool": pool, "losses": {"error": [0.0, 1.0]}} | facts
    entry, _ = with_facts(point(settings, kind="split", runs=1), training_loss="error", **facts)
    client = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    record, sizes, planted = np.arange(len(client)), np.array(sizes), []
    held_out = np.maximum(sizes // 5, 1)
    for index in range(runs):
        rng = np.random.default_rng([3, index])
        takes_part = rng.permutation(len(sizes)) >= max(len(sizes) // 5, 1)
        rank = np.lexsort([rng.random(len(client)), client]) - (sizes.cumsum() - sizes)[client]
        chosen = rank >= held_out[client]
        role = Role.of(takes_part[client], chosen)
        weight = sizes[client] / np.where(chosen, (sizes - held_out)[client], held_out[client])
        table = Table(record, client, role, weight.astype(np.float32), np.full(len(role), -1))
        losses = {"error": np.stack([loss(rng, client, role)] * 2)}
        planted.append(Run(index, index, table, ROUNDS, losses))
    return replace(entry, runs=runs), planted


def steady(settings=None, rates=(0.0, 0.1, 0.4), **options):
    """Each role's loss is its rate, give or take a little that cancels over two runs."""

    def make(run):
        noise = np.random.default_rng(run.index // 2).normal(0, 0.002, 4) * (-1) ** run.index
        return {"error": (np.array([*rates, rates[-1]]) + noise)[[run.table.role] * 2]}

    planted = with_keys(point(**{"trivial": {"error": 0.9}} | options), settings or {}, swept=True)
    return with_losses(planted, {"error": [-1.0, 1.0]}, make)


def only(path, planted, **options):
    return analyze(write(path, planted), **options).points[0]


def diverged(run):
    return Run(run.index, run.draw, run.table, ROUNDS[:0], {}, "the loss is NaN in round 3")


def split_run(index, unseen=(0.5, 1.0)):
    """Two clients take part and two do not. In each pair one has three times the other's size."""
    client = np.array([0, 0, 1, 1, 1, 2, 3, 3])
    role = np.array([0, 1, 0, 0, 1, 2, 2, 2], np.int8)
    weight = np.array([1, 1, 1.5, 1.5, 3, 1, 1.5, 1.5], np.float32)
    loss = np.array([0, 0.5, 0.25, 0.25, 0.25, unseen[0], unseen[1], unseen[1]])
    table = Table(np.arange(8), client, role, weight, np.full(8, -1))
    return Run(index, index, table, ROUNDS, {"error": np.stack([loss, loss])})


def write(path, *points, panels=None):
    entries = [entry for entry, _ in points]
    if panels is None:
        keys = list(entries[0].settings)
        panels = [{"keys": keys, "points": list(range(len(points)))}] if len(points) > 1 else []
    manifest = Manifest("planted", entries, panels, {"numpy": "2"})
    with LedgerWriter.open(path, manifest, lambda old: manifest) as ledger:
        for at, (_, runs) in enumerate(points):
            for run in runs:
                ledger.save_run(at, run)
    return path


def scored_point(sizes, chance, settings=None, *, design=None, names=None, **facts):
    """A pool's runs as the product's sampler lays them out, with two classes and stored scores.

    `chance(rng, client, role, label)` is the second class's. Records are numbered within their
    client, as on real nodes. Nine in ten of site 0's labels are 1, and half of the others'.
    """
    keys = {"population.partition": "natural", "population.clients": 1, "population.samples": 10}
    keys |= {f"design.{key}": value for key, value in (design or {"kind": "crossval"}).items()}
    study = Study.model_validate({"train": {"rounds": 10}} | _nested(keys))
    pool = SimpleNamespace(
        names=names or [f"site {at}" for at in range(len(sizes))], sizes=sizes, minimums=()
    )
    plan, starts, alone = design_of(study), np.cumsum([0, *sizes]), facts.get("alone", False)
    truth = np.random.default_rng(0).random(sum(sizes)) < np.repeat(
        [0.9] + [0.5] * (len(sizes) - 1), sizes
    )
    runs = []
    for index in range(plan.runs(pool)):
        seats = plan.assign(pool, index)
        seat = np.repeat(range(len(seats)), seats.sizes)
        own = [plan.records(sizes[c], seats.draw, at) for at, c in enumerate(seats.clients)]
        chosen = np.concatenate(
            [plan.split(study.seed, index, at, len(r)) for at, r in enumerate(own)]
        )
        weight = seats.sizes[seat] / np.where(
            chosen, seats.trained[seat], (seats.sizes - seats.trained)[seat]
        )
        role = Role.of(seats.takes_part[seat], chosen)
        place = (
            np.arange(len(seat)) if plan.facts.supersample and not alone else np.full(len(seat), -1)
        )
        rows = seats.takes_part[seat] | (not alone)
        columns = np.concatenate(own), seats.clients[seat].astype(np.int32), role, weight, place
        table = Table(*(column[rows] for column in columns))
        labels = truth[starts[table.client] + table.record].astype(np.int64)
        second = chance(np.random.default_rng([4, index]), table.client, table.role, labels)
        scores = np.log(np.stack([1 - second, second], axis=1).clip(1e-6), dtype=np.float32)[None]
        losses = {"error": (scores.argmax(axis=2) != labels).astype(np.uint8)}
        runs.append(Run(index, seats.draw, table, ROUNDS[1:], losses, scores=scores, labels=labels))
    known = {"pool": pool.names, "classes": ["no", "yes"], "scores": True} | facts
    facts = Facts("h", {"error": [0.0, 1.0]}, "error", "pool", plan.facts_for(pool), **known)
    entry = PointEntry({}, study.model_dump(), {}, len(runs), facts)
    return with_keys((entry, runs), settings or {}, swept=True)


def _nested(dotted):
    keys = {}
    for key, value in dotted.items():
        section, name = key.split(".")
        keys.setdefault(section, {})[name] = value
    return keys


def informed(*strength):
    """A model that sees the label through noise, as strongly as each role's number says."""

    def chance(rng, client, role, label):
        signal = np.array([*strength, strength[-1]])[role] * (2 * label - 1)
        return np.round(1 / (1 + np.exp(-signal - rng.normal(size=len(role)))), 2)  # with ties

    return chance


def with_twins(sizes, federated, alone, **options):
    """A federated point, and its twin that trains alone."""
    return (
        scored_point(sizes, federated, {"train.alone": False}, **options),
        scored_point(sizes, alone, {"train.alone": True}, alone=True, **options),
    )


def as_sums(planted, grid=None, *, roles=(0, 1, 2)):
    """The point as nodes would send it: sums in `roles`, and with a `grid` tables of "error"."""
    entry, runs = planted
    is_supersample, reduced = entry.facts.design.supersample, []
    for run in runs:
        table = run.table
        ids = np.unique(table.client)[::-1]  # any order will do
        role = table.role if is_supersample else np.minimum(table.role, 2)
        member = (table.client == ids[:, None, None]) & (role == np.arange(3)[:, None])
        member &= np.isin(range(3), roles)[:, None]
        sizes, counts = (table.client == ids[:, None]).sum(axis=1), member.sum(axis=2)
        sums = {}
        for name, losses in run.losses.items():
            total, fourth = (np.einsum("crn,tn->tcr", member, losses**p * 1.0) for p in (1, 4))
            sums[name] = Scores(total, counts + 0 * total, {"fourth": fourth})
        if grid is not None:
            tables = [[pair_table(run, c, at, grid) for c in ids] for at in range(len(run.rounds))]
            sums["error"].extra.update(table=np.array(tables), grid=np.array(grid))
        clients = Clients(ids, sizes, counts)
        reduced.append(Run.of_sums(run.index, run.draw, run.rounds, clients, sums))
    return entry, reduced


def pair_table(run, client, round_index, grid):
    """Counts of (selected, held-out) losses, as a node makes them."""
    rows = np.flatnonzero(run.table.client == client)
    rows = rows[np.argsort(run.table.place[rows])]
    losses, is_selected = run.losses["error"][round_index, rows], run.table.role[rows] % 3 == 0
    sums = sums_of({"": losses}, is_selected, {"": np.array(grid)}, np.random.default_rng(client))
    return sums["table."][0]
