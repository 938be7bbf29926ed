"""A key or flag that has no effect is an error, and names match in any letter case."""

from pathlib import Path

import pytest
from studies import SMALL, own

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.study.file import read_study


def run(study, changes=None, **options):
    return fedcmi_flwr.run(study, set=changes, engine="local", report=False, quiet=True, **options)


def study_of(keys):
    return read_study(keys, {}).points[0].study


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"privacy": {"noise": 4.0}}, "privacy.level"),
        ({"sweep": [{"privacy.noise": [1, 16]}]}, "privacy.level"),
        ({"data": {"label": "ill", "client": "site"}}, "data.source"),
        ({"population": {"alpha": 0.1}}, "population.partition"),
        ({"design": {"kind": "paper", "runs": 4}}, "design.runs"),
        ({"model": {"name": "linear", "hidden": [4]}}, "model.hidden"),
        ({"train": {"lr_decay_every": 5}}, "train.lr_decay"),
        ({"names": {"FedPorx": "Ours"}, "sweep": [{"train.lr": [0.1, 0.2]}]}, "FedPorx"),
        ({"privacy": {"level": "record"}, "evaluate": {"weights": "first"}}, "evaluate.weights"),
    ],
)
@pytest.mark.parametrize("changes", [None, {"seed": 1}])
def test_a_key_without_effect_is_refused_before_training(keys, named, changes):
    with pytest.raises(InputError, match=named):
        run(keys, changes)
    assert not Path("ledgers").exists()


def test_an_empty_study_and_a_flag_without_effect_are_refused():
    with pytest.raises(InputError, match=r"data\.source"):
        run({})
    with pytest.raises(InputError, match="--timeout"):
        run(SMALL, timeout=5)


def test_an_override_may_supersede_a_files_key_but_not_its_own_or_a_swept_one():
    assert run(SMALL, {"model.name": "linear"}).points[0].runs == 2
    with pytest.raises(InputError, match=r"model\.hidden"):
        run(SMALL, {"model.name": "linear", "model.hidden": [4]})
    with pytest.raises(InputError, match=r"model\.hidden"):
        run(SMALL | {"sweep": [{"model.hidden": [[4], [8]]}]}, {"model.name": "linear"})


def test_a_key_needs_an_effect_at_only_one_of_its_points():
    assert len(run(SMALL | {"sweep": [{"model.name": ["linear", "mlp"]}]}).points) == 2


def test_names_match_in_any_letter_case():
    def keys(spell):
        return {
            "data": {"source": spell("digits")},
            "population": {"partition": spell("iid")},
            "design": {"kind": spell("mirror")},
            "model": {"name": spell("linear")},
            "optimizer": {"name": spell("sgd")},
            "method": {"name": spell("sgd")},
            "strategy": {"name": spell("fedavg")},
            "train": {"batch_size": spell("full")},
            "privacy": {"level": spell("client")},
        }

    assert study_of(keys(str.upper)) == study_of(keys(str.title)) == study_of(keys(str.lower))
    assert study_of(keys(str.lower)).optimizer == study_of({}).optimizer


def test_a_study_knows_which_keys_were_given_for_a_users_function():
    method = {"name": f"{own('def train(model, loader): ...')}:train"}
    study = study_of({"method": method, "train": {"lr": 0.1}})
    assert study.gives("train.lr")
    assert not study.gives("train.epochs")


def test_an_apps_folder_is_a_study_whose_run_config_can_be_swept():
    Path("mine").mkdir()
    Path("mine/pyproject.toml").write_text("[tool.flwr.app]")
    file = read_study("mine", {"sweep": [{"app.config.lr": [0.1, 0.2]}]})
    assert (file.name, file.idle_keys()) == ("mine", [])
    assert [point.study.app.config for point in file.points] == [{"lr": 0.1}, {"lr": 0.2}]
    study = file.points[0].study
    assert (study.app.path, study.design.kind) == (str(Path("mine").absolute()), "crossval")


def test_an_app_takes_sizes_but_no_keys_of_training():
    study = study_of({"app": {"path": "."}, "population": {"clients": 2}})
    assert study.design.kind == "mirror"
    assert study.gives("population.clients")
    assert not study.gives("population.samples")
    with pytest.raises(InputError, match=r"train\.lr"):
        study_of({"app": {"path": "."}, "train": {"lr": 0.1}})
