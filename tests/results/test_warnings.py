"""What a point must say before its numbers are believed."""

from dataclasses import replace

import numpy as np
import pytest
from ledgers import diverged, only, personalised, point, said, with_facts, with_keys, with_losses

import fedcmi_flwr
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import Ledger

PRIVATE = {"level": "record", "delta": 1e-5, "mu": 0.2}
NOTHING, MEMORISED = "Small gaps then mean nothing", "shows what it memorised"


def verdict(result):
    return [words for words in (NOTHING, MEMORISED) if said(result, words, warning=True)]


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
    assert said(result, "most common label (0-1 error 0.6)", warning=True) == bool(expected)


def test_a_model_no_better_than_the_mean_says_so(tmp_path):
    def make(run):
        return {"squared": np.full(run.losses["error"].shape, 3.99)}

    planted = with_losses(point(trivial={"squared": 4.0}), {"squared": [0.0, None]}, make)
    assert said(only(tmp_path, planted), "always giving the mean (squared error 4)", warning=True)


def test_learning_is_judged_at_the_chosen_round_and_by_either_loss(tmp_path):
    overconfident = point(trivial={"error": 0.5, "cross_entropy": 0.01})
    assert not verdict(only(tmp_path / "a", overconfident, loss="cross_entropy"))
    early = only(tmp_path / "a", overconfident, loss="cross_entropy", round=5)
    assert said(early, "The model of round 5 is no better", warning=True)
    ranks_well = point(rates=(0.2, 0.2, 0.2), trivial={"error": 0.2, "cross_entropy": 5.0})
    assert verdict(only(tmp_path / "b", ranks_well)) == [NOTHING]
    assert not verdict(only(tmp_path / "b", ranks_well, loss="cross_entropy"))


def test_the_shared_model_is_judged_apart_from_the_adapted_one(tmp_path):
    planted = personalised(point(rates=(0.6, 0.6, 0.6), trivial={"error": 0.6}))
    assert not verdict(only(tmp_path, planted))
    assert said(only(tmp_path, planted, loss="shared.error"), "The shared model is", warning=True)


def test_what_showed_in_training_is_said_once(tmp_path):
    entry, runs = point(warnings=["a"])
    runs = [replace(diverged(runs[0]), warnings=("c",))] + [
        replace(run, warnings=("a", "b")) for run in runs[1:]
    ]
    notes = only(tmp_path, (entry, runs)).notes
    assert sorted(note.text for note in notes if note.warning and len(note.text) == 1) == [*"abc"]


@pytest.mark.parametrize(
    ("gradients", "words"),
    [("wrong", "again, in a new ledger"), ("unchecked", "command checks the model")],
)
def test_doubtful_private_gradients_warn_and_have_no_limits(tmp_path, gradients, words):
    result = only(tmp_path, point(privacy=PRIVATE, gradients=gradients))
    assert said(result, words, warning=True)
    assert result.privacy is None


def test_only_a_loss_that_rose_can_be_counted_after_all(tmp_path):
    entry, runs = point(rates=(0.5, 0.5, 0.5))
    rose = entry, [replace(runs[0], untrained=0.1), *runs[1:]]
    result = only(tmp_path / "rose", rose)
    assert (result.runs, result.diverged) == (7, 1)
    assert said(result, "raise train.diverged_above", warning=True)
    assert only(tmp_path / "raised", with_keys(rose, {"train.diverged_above": 100})).runs == 8
    for reason in ("its weights overflowed", "its training loss rose from 1 to 99"):
        lost = replace(diverged(runs[0]), diverged=reason)  # stored without its losses
        (note, *_) = only(tmp_path / reason, (entry, [lost, *runs[1:]])).notes
        assert "lower train.lr" in note.text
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
    with pytest.raises(RunError, match=r"raise train\.diverged_above"):
        fedcmi_flwr.run(study, **options)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("ledger/runs/*/*.npz")}
    study["train"]["diverged_above"] = 1e9
    assert fedcmi_flwr.run(study, **options).points[0].runs == len(written) == 2
    assert {file: file.stat().st_mtime_ns for file in written} == written


def test_losses_that_are_not_needed_are_not_read(tmp_path, monkeypatch):
    read, run = set(), Ledger.run

    def noting(*position, loss):
        read.update((found := run(*position, loss=loss)).losses)
        return found

    monkeypatch.setattr(Ledger, "run", noting)
    only(tmp_path, with_facts(personalised(point()), trivial={"error": 0.5}))
    assert read == {"error", "shared.error"}
