"""What a point must say before its numbers are believed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ledgers import (
    diverged,
    informed,
    only,
    personalised,
    point,
    pool_point,
    scored_point,
    with_facts,
    with_keys,
    with_losses,
    write,
)

import fedcmi_flwr
from fedcmi_flwr.cli import main
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.remarks import Remark

PRIVATE = {"level": "record", "delta": 1e-5, "mu": 0.2}
NOTHING, MEMORISED = "not-learned", "memorized"


def verdict(result):
    return sorted(result.codes & {NOTHING, MEMORISED})


@pytest.mark.parametrize("runs", [1, 2, 16])
@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((0.6, 0.6, 0.6), [NOTHING]),
        ((0.9, 0.9, 0.9), [NOTHING]),
        ((0.0, 0.6, 0.6), [MEMORISED]),
        ((0.05, 0.1, 0.1), []),
        ((0.05, 0.1, 0.9), []),  # a real participation gap
    ],
)
def test_a_model_no_better_than_the_most_common_label_says_so(tmp_path, rates, runs, expected):
    result = only(tmp_path, point(rates=rates, runs=runs, trivial={"error": 0.6}))
    assert verdict(result) == expected


def test_a_model_no_better_than_the_mean_says_so(tmp_path):
    def make(run):
        return {"squared": np.full(run.losses["error"].shape, 3.99)}

    planted = with_losses(point(trivial={"squared": 4.0}), {"squared": [0.0, None]}, make)
    assert "not-learned" in only(tmp_path, planted).codes


def test_learning_is_judged_at_the_chosen_round_and_by_either_loss(tmp_path):
    overconfident = point(trivial={"error": 0.5, "cross_entropy": 0.01})
    assert not verdict(only(tmp_path / "a", overconfident, loss="cross_entropy"))
    early = only(tmp_path / "a", overconfident, loss="cross_entropy", round=5)
    assert "not-learned" in early.codes
    ranks_well = point(rates=(0.2, 0.2, 0.2), trivial={"error": 0.2, "cross_entropy": 5.0})
    assert not verdict(only(tmp_path / "b", ranks_well))
    assert not verdict(only(tmp_path / "b", ranks_well, loss="cross_entropy"))


def test_the_shared_model_is_judged_apart_from_the_adapted_one(tmp_path):
    planted = personalised(point(rates=(0.6, 0.6, 0.6), trivial={"error": 0.6}))
    assert not verdict(only(tmp_path, planted))
    assert "not-learned" in only(tmp_path, planted, loss="shared.error").codes


def test_only_a_loss_that_rose_can_be_counted_after_all(tmp_path):
    entry, runs = point(rates=(0.5, 0.5, 0.5))
    rose = entry, [replace(runs[0], untrained=0.1), *runs[1:]]
    result = only(tmp_path / "rose", rose)
    assert (result.runs, result.diverged) == (0, 1)
    assert "train.diverged_above" in result.notes[0].text
    assert only(tmp_path / "raised", with_keys(rose, {"train.diverged_above": 100})).runs == 8
    for reason in ("its weights overflowed", "its training loss rose from 1 to 99"):
        lost = replace(diverged(runs[0]), diverged=reason)  # stored without its losses
        (note, *_) = only(tmp_path / reason, (entry, [lost, *runs[1:]])).notes
        assert "train.lr" in note.text
        assert "diverged_above" not in note.text


@pytest.mark.parametrize(("final", "count"), [(-50.0, 0), (1.0, 0), (50.0, 8)])
def test_a_negative_loss_diverges_only_upward(tmp_path, final, count):
    def make(run):
        return {"elbo": np.full(run.losses["error"].shape, final)}

    entry, runs = with_losses(point(), {"elbo": [None, None]}, make)
    planted = entry, [replace(run, untrained=-2.0) for run in runs]
    assert only(tmp_path, planted).diverged == count


def test_following_the_advice_on_divergence_trains_nothing_again(tmp_path):
    study = {
        "population": {"clients": 3, "samples": 4},
        "design": {"runs": 2},
        "model": {"name": "linear"},
        "train": {"rounds": 1, "epochs": 1, "lr": 5000.0},
    }
    options = {"out": tmp_path / "ledger", "engine": "local", "report": False, "quiet": True}
    with pytest.raises(RunError, match=r"train\.diverged_above"):
        fedcmi_flwr.run(study, **options)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("ledger/runs/*/*.npz")}
    study["train"]["diverged_above"] = 1e9
    assert fedcmi_flwr.run(study, **options).points[0].runs == len(written) == 2
    assert {file: file.stat().st_mtime_ns for file in written} == written


def test_what_showed_in_training_is_said_once(tmp_path):
    a, b = Remark("a", "First."), Remark("b", "Second.")
    entry, runs = point(warnings=[a])
    notes = only(tmp_path, (entry, [replace(run, warnings=(a, b)) for run in runs])).notes
    assert [(note.code, note.text) for note in notes[:2]] == [a, b]
    assert len({note.code for note in notes}) == len(notes)


def floats_in(value):
    if isinstance(value, dict):
        return floats_in(list(value.values()))
    if isinstance(value, list):
        return [number for item in value for number in floats_in(item)]
    return [value] if isinstance(value, float) else []


DESIGNS = {
    "fresh": lambda: point(sampling="independent", privacy=PRIVATE, runs=16),
    "audit": lambda: point(kind="audit", runs=16),
    "split": lambda: pool_point([10] * 12, lambda rng, client, role: rng.random(len(role))),
    "crossval": lambda: scored_point(
        [30] * 3, informed(2, 1, 1), design={"kind": "crossval", "blocks": 2}
    ),
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("code", "status"), [("diverged", 1), ("invalid", 0)])
def test_a_doubted_point_has_no_number_anywhere(tmp_path, capsys, design, code, status):
    entry, runs = DESIGNS[design]()
    if code == "diverged":
        write(tmp_path, (entry, [*runs[:-1], diverged(runs[-1])]))
    else:
        write(tmp_path, with_facts((entry, runs), invalid="its gradients were wrong"))
    assert main(["analyze", str(tmp_path), "--json"]) == status
    (result,) = json.loads(capsys.readouterr().out)["points"]
    assert [note["code"] for note in result["notes"]] == [code]
    assert floats_in(result) == []
    analysis = fedcmi_flwr.analyze(tmp_path)
    assert analysis.to_frame().value.isna().all()
    assert analysis.clients().empty
    with pytest.raises(InputError):
        fedcmi_flwr.export(tmp_path, "out.npz")


def with_accuracy(declared):
    def make(run):
        wrong = run.losses["error"]
        return {"entropy": run.losses["cross_entropy"], "right": 1 - wrong, "wrong": wrong}

    keys = {"model.losses": "a.py:f", "evaluate.higher_is_better": declared}
    ranges = {"entropy": [0, None], "right": [0, 1], "wrong": [0, 1]}
    entry, runs = with_losses(with_keys(point(), keys), ranges, make)
    return entry, [replace(run, untrained=2.0) for run in runs]


def test_a_declared_score_has_the_gaps_and_bounds_of_its_error(tmp_path):
    planted = with_accuracy(["right"])
    score, error = (only(tmp_path, planted, loss=name) for name in ("right", "wrong"))
    assert score.risk["unseen"].value == pytest.approx(1 - error.risk["unseen"].value)
    for ours, theirs in ((score.gap, error.gap), (score.gap_bound, error.gap_bound)):
        for name, estimate in theirs.items():
            assert estimate.value > 0
            assert vars(ours[name]) == pytest.approx(vars(estimate))


def test_a_loss_that_opposes_the_training_loss_must_be_declared(tmp_path):
    assert only(tmp_path / "open", with_accuracy(None), loss="wrong").runs == 8
    with pytest.raises(InputError, match=r"evaluate\.higher_is_better"):
        only(tmp_path / "open", with_accuracy(None), loss="right")
    assert only(tmp_path / "lower", with_accuracy([]), loss="right").gap["total"].value < 0


def train_in_place(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(10):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


@pytest.mark.parametrize(("name", "is_trained"), [("accuracy", False), ("share", True)])
def test_an_accuracy_is_refused_until_it_is_declared(name, is_trained):
    def losses(model, batch):
        return {name: (model(batch[0]).argmax(1) == batch[1]).float()}

    study = {"population": {"clients": 3, "samples": 10, "partition": "iid"}}
    study |= {"design": {"runs": 2}, "model": {"name": "linear"}, "train": {"rounds": 2}}
    options = {"out": "L", "engine": "local", "report": False, "quiet": True, "losses": losses}
    with pytest.raises(InputError, match=r"evaluate\.higher_is_better"):
        fedcmi_flwr.run(study, method=train_in_place, **options)
    assert any(Path().glob("L/runs/*/*.npz")) == is_trained
    declared = {"evaluate.higher_is_better": [name]}
    (result,) = fedcmi_flwr.run(study, set=declared, method=train_in_place, **options).points
    assert result.gap["total"].value > 0.1
