"""What is refused, and what is named, before an app's study trains."""

from pathlib import Path

import pytest
from flower_apps import EXAMPLES, measure, variant

from fedcmi_flwr import InputError, fit
from fedcmi_flwr.cli import main

SPLIT = "train, test = rows[8:], rows[:8]"
PARTITIONER = "class IidPartitioner: load_partition = None\niid = IidPartitioner()"
THREE = {"app.partitions": 3}
CACHED = {"def load_data": "import functools\n@functools.cache\ndef load_data"}


@pytest.mark.parametrize(
    "changes",
    [
        {"default_rng(0)": "default_rng()"},
        {"default_rng(0)": "default_rng()"} | CACHED,
        {SPLIT: "train, test = rows, rows[:8]"},
        {SPLIT: "train, test = rows, table[table[:, 0] == (clinic + 1) % 6, 1:][:8]"},
        {"_, rows = load_data": "rows, _ = load_data"},
    ],
    ids=[
        "unseeded",
        "unseeded and cached",
        "overlapping",
        "another client's",
        "evaluates the training half",
    ],
)
def test_an_app_that_tests_on_its_training_records_is_refused(changes):
    with pytest.raises(InputError, match="`load_data`"):
        measure(variant("clinics", changes))
    assert not Path("out").exists()


def test_one_test_set_for_all_clients_is_refused():
    app = variant("clinics", {SPLIT: "train, test = rows, np.eye(4)"})
    with pytest.raises(InputError, match="shared test set"):
        measure(app)


@pytest.mark.slow
def test_a_list_of_all_the_clients_is_not_taken_for_two_halves():
    changes = {
        "def load_data": "def load_data():\n    return [*map(own, range(3))]\ndef own",
        "(x[:30], y[:30]), (x[30:], y[30:])": "x, y",
        '*load_data(context.node_config["partition-id"])': "*split(load_data(), context)",
        "def client_fn": "def split(clients, context):\n"
        "    x, y = clients[context.node_config['partition-id']]\n"
        "    return (x[:30], y[:30]), (x[30:], y[30:])\n"
        "def client_fn",
    }
    point = measure(variant("legacy", changes), THREE)
    assert point.gap["out_of_sample"].value is None


def test_batches_as_examples_a_moving_metric_and_an_iid_partition_are_named():
    changes = {
        '"num-examples": len(rows),\n': '"num-examples": 1,\n',
        "wrong.max()": "wrong.max() + np.random.rand()",
        "def errors": f"{PARTITIONER}\ndef errors",
    }
    point = measure(variant("clinics", changes), THREE)
    assert {"num-examples", "moving-metric", "iid-partition"} <= point.codes


def test_without_the_data_function_one_gap_is_null_until_it_is_named():
    app = variant("legacy", {"load_data": "records_of"})
    point = measure(app, THREE)
    assert "no-training-half" in point.codes
    assert point.gap["out_of_sample"].value is None

    named = measure(app, THREE | {"app.data": "legacy/app.py:records_of"}, out="named")
    assert named.gap["out_of_sample"].value is not None
    assert named.gap["participation"].value == pytest.approx(point.gap["participation"].value)


def test_a_legacy_client_that_cannot_evaluate_is_refused():
    with pytest.raises(InputError, match="did not evaluate"):
        measure(variant("legacy", {"def evaluate": "def unused"}))


@pytest.mark.slow
def test_records_need_a_metric_that_adds_up():
    app = variant("legacy", {"np.mean(errors**2)": "np.std(errors)", ".mean())": ".max())"})
    with pytest.raises(InputError, match=r"population\.samples"):
        measure(app, {"population.samples": 5})


@pytest.mark.parametrize(("app", "key"), [("clinics", "min-nodes"), ("legacy", "min-clients")])
def test_a_minimum_of_nodes_that_cannot_be_met_is_an_error(app, key):
    with pytest.raises(InputError, match=r"app\.partitions"):
        measure(app, {f"app.config.{key}": 10})


def test_an_exception_comes_with_the_apps_traceback():
    app = variant("clinics", {SPLIT: "train, test = 1 / 0"})
    with pytest.raises(InputError, match=r"(?s)line 12, in load_data.*ZeroDivision") as error:
        measure(app)
    assert str(app / "clinics" / "task.py") in str(error.value)


@pytest.mark.parametrize(
    ("keys", "options", "named"),
    [
        ({"app.config.rate": 1}, {}, "app.config.rate"),
        ({"train.lr": 1}, {}, "train.lr"),
        ({"design.kind": "split", "design.holdout": 0.5}, {}, "design.holdout"),
        ({}, {"superlink": "far"}, "--superlink"),
        ({}, {"timeout": 5}, "--timeout"),
    ],
)
def test_what_has_no_effect_is_an_error(keys, options, named):
    with pytest.raises(InputError, match=named):
        measure("clinics", keys, **options)


@pytest.mark.slow
def test_fit_does_not_train_another_model_in_the_apps_name():
    with pytest.raises(InputError, match="flwr run"):
        fit(EXAMPLES / "clinics", "model.npz")


@pytest.mark.parametrize("command", [["federate"], ["run", "--superlink", "lab"]])
def test_an_app_is_not_sent_to_real_nodes(command):
    assert main([*command, str(EXAMPLES / "clinics")]) == 2
    assert not Path("ledgers").exists()
