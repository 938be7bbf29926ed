"""Draws for one's own training code, and the results of the losses that come back."""

import re
from pathlib import Path

import numpy as np
import pytest
from processes import ROOT
from studies import train, write_clients

from fedcmi_flwr.cli import main
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results import analyze
from fedcmi_flwr.sampling.draws import draws

SIZES = {f"c{number}": size for number, size in enumerate([30, 5, *range(14, 26)])}
KEYS = {"clients": 4, "samples": 6, "runs": 8}


def planted(found):
    """0 on what was trained on, 1/4 on its clients' other records, and 1 elsewhere, with noise."""
    rng = np.random.default_rng(0)

    def loss(run, name):
        rows = run.score[name]
        mean = 0.25 * ~np.isin(rows, run.train[name]) if name in run.train else 1
        return mean + rng.random(len(rows)) / 100

    return [{name: loss(run, name) for name in run.score} for run in found]


@pytest.mark.parametrize("design", ["mirror", "fresh"])
def test_the_draws_and_the_numbers_are_those_of_a_study(design):
    keys = {"population.clients": 4, "population.samples": 6, "design.runs": 8, "seed": 3}
    ledger = train(write_clients("d.npz", [*SIZES.values()]) | keys | {"design.kind": design})
    found, losses = draws(np.load("d.npz")["client"], **KEYS, design=design, seed=3), []
    for run, theirs in zip(found, ledger.runs(0), strict=True):
        trained = theirs.table.record[theirs.table.role == Role.TRAIN]
        assert sorted(np.concatenate([*run.train.values()])) == sorted(trained)
        by_row = dict(zip(theirs.table.record, theirs.losses["error"][-1], strict=True))
        losses.append(
            {name: [by_row[row] for row in run.score[name]] for name in sorted(run.score)}
        )
    ours, study = analyze(found.save("losses.npz", losses)), analyze(ledger.path)
    for name in ("risk", "gap", "gap_bound", "terms", "percentiles", "beyond_pool", "draws"):
        assert getattr(ours.points[0], name) == getattr(study.points[0], name)
    assert ours.clients().equals(study.clients())
    assert "clients-left-out" in ours.points[0].codes


def test_counts_give_the_same_draws_numbered_within_each_client():
    ids = np.repeat([*SIZES], [*SIZES.values()])
    for by_row, within in zip(draws(ids, **KEYS), draws(SIZES, **KEYS), strict=True):
        assert [*by_row.score] == [*within.score]
        for name, rows in by_row.train.items():
            assert (np.flatnonzero(ids == name)[within.train[name]] == rows).all()


def test_the_manuals_example_gives_a_report(capsys):
    text = (ROOT / "docs" / "studies.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    for command in re.findall(r"^fedcmi (\w+ \S+)", text, re.MULTILINE):
        assert main(command.split()) == 0
    assert "losses-report" in capsys.readouterr().out
    assert 'data-code="fixed-pool"' in Path("losses-report/report.html").read_text()
    assert "site-39" in Path("losses-report/clients.csv").read_text()
    assert analyze("losses.npz").points[0].gap["total"].low > 0
    for flags, message in ((["--data"], "holds no records"), (["--loss", "error"], "one loss")):
        assert main(["report", "losses.npz", *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ids", "keys", "message"),
    [
        (SIZES, {"clients": 7}, "13 of 14 have that many. These fit: clients = 6"),
        (SIZES, {"runs": 3}, "must be even"),
        (SIZES, {"samples": 0}, "samples"),
        (SIZES, {"design": "split"}, "mirror"),
        (dict.fromkeys(range(8), 10**12), {"samples": 10**8}, "at most"),
        *((ids, {}, "ids: give") for ids in ([], [[1]], [1, np.nan], ["a", None], {"a": 2.5}, 3)),
    ],
)
def test_draws_that_cannot_be_made_are_refused(ids, keys, message):
    with pytest.raises(InputError, match=message):
        draws(ids, **KEYS | keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda losses: losses[1:], "8 runs, and 7"),
        (lambda losses: losses[::-1], "in order"),
        (lambda losses: [dict.fromkeys(own, 0.5) for own in losses], "each of the 12 records"),
        (lambda losses: [dict.fromkeys(own, [np.nan] * 12) for own in losses], "NaN"),
    ],
)
def test_losses_that_do_not_fit_their_runs_are_not_saved(change, message):
    found = draws(SIZES, **KEYS)
    with pytest.raises(InputError, match=message):
        found.save("losses.npz", change(planted(found)))
    assert not Path("losses.npz").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pool", None, "both or neither"),
        ("pool", lambda pool: pool[[0] * len(pool)], "distinct"),
        ("client", lambda client: client[..., 0], r"\[R, K, 2\]"),
        ("client", lambda client: client + 13, "from 0 to 12"),
        ("client", np.zeros_like, "twice in run 0"),
        ("draw", np.zeros_like, "run 2 has other clients"),
    ],
)
def test_clients_that_cannot_be_are_refused(name, change, message):
    found = draws(SIZES, **KEYS)
    arrays = found.arrays(planted(found))
    old = arrays.pop(name)
    with pytest.raises(InputError, match=message):
        analyze(arrays | ({name: change(old)} if change else {}))


def test_a_flipped_bit_is_refused_and_a_missing_draw_is_recovered():
    found = draws(SIZES, **KEYS | {"samples": 8})
    arrays = found.arrays(planted(found))
    gap = analyze(arrays).points[0].gap
    assert [gap[name].value for name in gap] == pytest.approx([0.75, 0.25, 1], abs=0.002)
    for bits in "VU":
        with pytest.raises(InputError, match=f"`{bits}` must"):
            analyze(arrays | {bits: 1 - arrays[bits]})
    (unpaired,) = analyze(arrays | {"draw": np.arange(8)}).points
    assert (unpaired.draws, "draws-joined" in unpaired.codes) == (4, True)
    assert vars(unpaired.gap["total"]) == pytest.approx(vars(gap["total"]))
