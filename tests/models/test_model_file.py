"""A trained model's file is enough to predict with."""

import json
from pathlib import Path

import numpy as np
import own_models
import pandas as pd
import pytest
from scipy.special import softmax
from studies import SMALL, losses, train, write_images

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.cli import main

TABLE = {"data.source": "t.csv", "population.partition": "natural", "model.name": "linear"}
TABLE |= {"data.missing": "mean", "data.missing_values": {"age": [-1]}}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"age": rng.normal(50, 9, 160).round(4), "Smoker": rng.choice(["no", "yes"], 160)}
    )
    rows["y"] = 1000.5 + 3 * rows.age + 40 * (rows.Smoker == "yes")
    rows["client"] = np.repeat(list("abcdefgh"), [13, 14, 15, 16, 17, 18, 19, 48])
    rows.loc[[3, 50], "age"] = np.nan, -1
    rows.to_csv("t.csv", index=False)
    return rows


@pytest.mark.parametrize("task", ["regression", "classes"])
@pytest.mark.parametrize("standardize", [True, False])
def test_a_runs_model_predicts_that_runs_scores_from_raw_rows(frame, task, standardize):
    if task == "classes":
        frame.assign(y=np.where(frame.y > 1170, "high", "low")).to_csv("t.csv", index=False)
    keys = {"evaluate.scores": True, "evaluate.weights": "first", "data.standardize": standardize}
    ledger = train(TABLE | keys | {"train.lr": 1e-4})
    run, model = ledger.run(0, 0), fedcmi_flwr.load_model(ledger.model_file(0, 0))
    rows = frame.iloc[run.table.record]
    expected = softmax(run.scores[-1], axis=1) if task == "classes" else run.scores[-1]
    np.testing.assert_allclose(model.predict(rows), expected, rtol=1e-4, atol=1e-5)
    if task == "regression":
        np.testing.assert_allclose(run.labels[:, 0], rows.y, rtol=1e-6)
    assert not ledger.model_file(0, 1).exists()


def test_fit_uses_every_record_and_finds_the_rule(frame, capsys):
    keys = TABLE | {"train.rounds": 150, "train.epochs": 1, "train.lr": 0.2}
    model = fedcmi_flwr.load_model(fedcmi_flwr.fit(SMALL, "model.npz", set=keys))
    assert "trained on 160 records of 8 clients" in capsys.readouterr().err
    new = pd.DataFrame({"smoker": ["no", "yes"], "AGE": [40, 60]})
    assert model.predict(new)[:, 0] == pytest.approx([1120.5, 1220.5], abs=1)
    for rows, message in [
        (new.assign(smoker="often"), "'often'"),
        (new[["AGE"]], "'Smoker'"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(rows)


@pytest.fixture
def untidy(frame):
    """Rows as people type them, and a model fitted to them."""
    rows = frame.assign(
        Smoker=np.resize(["Yes", " no", "yes", None, "NO"], 160),
        land=np.resize(["NA", "ZA"], 160),
        **{"dose=mg": np.resize(["1,5", "2", "?"], 160)},
    )
    rows.to_csv("t.csv", index=False, sep=";", decimal=",")
    keys = TABLE | {"data.categories": {"land": ["NA", "ZA"]}, "train.lr": 1e-2}
    return rows, train(keys | {"evaluate.scores": True, "evaluate.weights": "first"})


def test_predict_takes_every_row_that_training_took(untidy):
    rows, ledger = untidy
    run, model = ledger.run(0, 0), fedcmi_flwr.load_model(ledger.model_file(0, 0))
    predicted = model.predict(rows.iloc[run.table.record])
    np.testing.assert_allclose(predicted, run.scores[-1], rtol=1e-5)


def test_a_model_file_of_format_1_predicts_the_same(untidy):
    rows, ledger = untidy
    arrays = dict(np.load(ledger.model_file(0, 0)))
    description = json.loads(str(arrays["description"])) | {"format": 1}
    del description["columns"], description["decimal"], description["stored_label"]
    np.savez("old.npz", **arrays | {"description": json.dumps(description)})
    old, new = map(fedcmi_flwr.load_model, ("old.npz", ledger.model_file(0, 0)))
    np.testing.assert_array_equal(old.predict(rows), new.predict(rows))


def test_a_model_of_characters_takes_its_texts(frame):
    words = ["".join(row) for row in np.random.default_rng(0).choice([*"abcé"], (160, 9))]
    rows = frame.assign(note=words)
    rows.to_csv("t.csv", index=False)
    keys = {"data.source": "t.csv", "data.text": "note", "data.length": 6, "data.alphabet": "abé"}
    keys |= {"population.partition": "natural", "model.name": "char-lstm", "train.rounds": 1}
    ledger = train(keys | {"evaluate.scores": True, "evaluate.weights": "first"})
    run, model = ledger.run(0, 0), fedcmi_flwr.load_model(ledger.model_file(0, 0))
    predicted = model.predict(rows.iloc[run.table.record])
    np.testing.assert_allclose(predicted, run.scores[-1], rtol=1e-6)


def test_an_own_models_file_runs_no_code_and_takes_pixels():
    keys = {"data.source": write_images("d.npz")}
    file = fedcmi_flwr.fit(SMALL, "model.npz", set=keys, model=own_models.plain)
    with pytest.raises(InputError, match="`model`"):
        fedcmi_flwr.load_model(file)
    model, x = fedcmi_flwr.load_model(file, own_models.plain((144,), 4)), np.load("d.npz")["x"]
    assert model.predict(x).sum(axis=1) == pytest.approx(np.ones(200))
    with pytest.raises(InputError, match="uint8"):
        model.predict(x / 255)


def test_weights_can_be_asked_of_a_finished_ledger():
    before = losses(train())
    ledger = train({"evaluate.weights": "first"})
    np.testing.assert_allclose(losses(ledger), before, atol=1e-5)
    assert fedcmi_flwr.load_model(ledger.model_file(0, 0)).classes == list("0123456789")


def test_fit_refuses_what_would_mislead(frame, capsys):
    assert main(["fit", "quickstart", "model.npz"]) == 2
    assert "--point:\n  0: K = 5" in capsys.readouterr().err
    assert main(["fit", "privacy", "model.npz", "--point", "0"]) == 2
    with pytest.raises(RunError, match="diverged"):
        fedcmi_flwr.fit(SMALL, "model.npz", set=TABLE | {"train.lr": 3.0})
    assert not Path("model.npz").exists()
