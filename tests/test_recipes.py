"""Recipes as users write them, from the manual and from their papers."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import ROOT
from studies import losses, train, weights

import fedcmi_flwr
from fedcmi_flwr.cli import main
from fedcmi_flwr.study.file import read_study

RECIPES = Path(__file__).with_name("recipes")
PLAINLY = {"engine": "local", "report": False, "quiet": True}


def write_files(page):
    """Write the files that a page of the manual lists, and give its text."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for name, body in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(body)
    return text


def point(ledger, **selection):
    return fedcmi_flwr.analyze(ledger, **selection).points[0]


def test_the_how_to_measures_an_unchanged_app():
    text = write_files("flower-app")
    shutil.copytree(ROOT / "tests/apps/examples", "tests/apps/examples")
    assert len(read_study("rates.toml", {}).points) == 2
    app = re.search(r"^fedcmi run (\S+)$", text, re.MULTILINE)[1]
    (result,) = fedcmi_flwr.run(app, report=False, quiet=True).points
    assert f"gap is {result.beyond_pool.gap['participation'].value:.3f}" in text


def test_a_quickstarts_training_function_trains_as_the_same_keys_do():
    task = RECIPES / "pytorchexample" / "task.py"
    load_data = runpy.run_path(str(task))["load_data"]
    rows = [(r["img"], r["label"], c) for c in range(8) for r in load_data(c, 8, 32)[0].dataset]
    x, y, client = zip(*rows, strict=True)
    np.savez("app.npz", x=np.stack(x), y=y, client=client)
    study = {
        "data": {"source": "app.npz", "batch": {"img": "x", "label": "y"}},
        "model": {"name": f"{task}:Net"},
        "population": {"clients": 4, "samples": 100},
        "train": {"rounds": 4, "epochs": 2, "batch_size": 32, "lr": 0.05},
        "design": {"runs": 2},
    }
    fedcmi_flwr.run(study, set={"method.name": f"{task}:train"}, out="function", **PLAINLY)
    assert point("function").risk["unseen"].value < 0.5  # guessing has 0.9
    fedcmi_flwr.run(study, set={"optimizer.options": {"momentum": 0.9}}, out="keys", **PLAINLY)
    np.testing.assert_allclose(losses("function"), losses("keys"), atol=1e-4)


def test_ditto_leaves_the_shared_model_to_fedavg_and_serves_each_client_better():
    sizes = {"population.samples": 20, "train.rounds": 6, "train.epochs": 5}
    ditto = {
        "method": {"name": f"{RECIPES}/ditto.py:train", "options": {"pull": 0.1}},
        "evaluate.adapt": f"{RECIPES}/ditto.py:adapt",
    }
    train(sizes | ditto, "ditto")
    train(sizes, "fedavg")
    shared, plain = (
        point("ditto", loss="shared.cross_entropy"),
        point("fedavg", loss="cross_entropy"),
    )
    own = point("ditto", loss="cross_entropy")
    assert own.scored == "adapted"
    for role, risk in plain.risk.items():
        assert shared.risk[role].value == pytest.approx(risk.value, abs=1e-4)
        assert own.risk[role].value < risk.value
    # Only participants have trained a model of their own in every round.
    assert own.risk["val"].value < 0.75 * own.risk["unseen"].value


def test_moon_departs_from_fedavg_once_a_client_has_a_last_model():
    def after(rounds, **options):
        method = {"name": f"{RECIPES}/moon.py:train", "options": options} if options else {}
        return weights(
            {"model": {"name": f"{RECIPES}/moon.py:Net"}, "method": method}, rounds=rounds
        )

    np.testing.assert_allclose(after(3, mu=0), after(3), atol=1e-5)
    np.testing.assert_allclose(after(1, mu=5), after(1), atol=1e-5)
    assert np.abs(after(2, mu=5) - after(2)).max() > 1e-3


def test_a_vae_learns_without_labels_and_each_of_its_losses_can_be_analyzed():
    keys = {
        "data.task": "unlabelled",
        "population.partition": "iid",
        "model": {"name": f"{RECIPES}/vae.py:VAE", "losses": f"{RECIPES}/vae.py:losses"},
        "optimizer.name": "Adam",
        "train": {"rounds": 10, "epochs": 5, "lr": 0.01},
        "evaluate.ranges": {"pixel_error": [0, 1]},
    }
    train(keys, "vae")
    elbo, pixels = point("vae"), point("vae", loss="pixel_error")
    assert elbo.risk["unseen"].value < 0.75 * 64 * np.log(2)  # of guessing a half for each pixel
    assert elbo.gap["out_of_sample"].value > 0
    assert 0 < point("vae", loss="divergence").risk["train"].value < elbo.risk["train"].value
    assert elbo.gap_bound["sqrt"].value is None
    assert pixels.gap_bound["sqrt"].value > 0


def test_the_manuals_table_of_speeches_feeds_the_ready_study():
    write_files("validation")
    speeches = (f"ROLE {at % 4}:\nSay: {at} it is,\nand so I do.\n\n" for at in range(16))
    Path("input.txt").write_text("".join(speeches) + "MUTE:\n\n")
    runpy.run_path("speeches.py")
    assert Path("speeches.csv").read_text().splitlines()[1] == 'ROLE 0,"Say: 0 it is, and so I do."'
    keys = {"data.source": "speeches.csv", "population": {"clients": 2, "samples": 2}}
    keys |= {"design.runs": 2, "train.rounds": 20}
    result = fedcmi_flwr.run("shakespeare", set=keys, **PLAINLY)
    assert result.points[0].risk["unseen"].value < 0.5


def test_shakespeare_without_its_data_says_how_to_give_it(capsys):
    assert main(["run", "shakespeare", "--engine=local"]) == 2
    assert "--set data.source=FILE" in capsys.readouterr().err


def test_the_manuals_own_losses_are_bounded_where_they_have_a_range():
    write_files("training")
    result = fedcmi_flwr.run(
        "smooth.toml", set={"design.runs": 2, "train.rounds": 5, "train.lr": 0.5}, **PLAINLY
    )
    assert result.points[0].loss == "smoothed"
    assert result.points[0].gap_bound["sqrt"].value is None
    top2 = point(result.ledger, loss="top2")
    assert 0 < top2.risk["train"].value < 0.8  # which guessing has
    assert top2.gap_bound["sqrt"].value > 0


def test_adams_moments_last_from_round_to_round_in_state():
    write_files("training")
    lasting = {"method.name": "lasting.py:train", "train.lr": 0.003}
    anew = {"optimizer.name": "Adam", "train.lr": 0.003}
    np.testing.assert_allclose(weights(lasting), weights(anew), atol=1e-5)
    assert np.abs(weights(lasting, rounds=2) - weights(anew, rounds=2)).max() > 1e-4
    # With the old rate loaded from the state, round 2 would move as far as round 1 did.
    decayed = lasting | {"train.lr_decay": 1e-6}
    np.testing.assert_allclose(weights(decayed, rounds=2), weights(lasting), atol=1e-6)
