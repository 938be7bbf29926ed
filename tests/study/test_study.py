from pathlib import Path

import pytest

from fedcmi_flwr import InputError
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.study.file import parse_override, read_study, ready_studies
from fedcmi_flwr.study.keys import KEYS, Study, TrainKeys


def study(**keys):
    return read_study(keys, {}).points[0].study


@pytest.mark.parametrize("name", ready_studies())
def test_every_ready_study_is_valid(name):
    assert read_study(name, {}).name == name


@pytest.mark.parametrize(("name", "points"), [("paper-mnist", 7), ("paper-cifar10", 7)])
def test_the_papers_grid_trains_a_shared_point_once(name, points):
    study_file = read_study(name, {})
    assert len(study_file.points) == points
    by_n, by_k = (
        [study_file.points[i].study.population for i in p.points] for p in study_file.panels
    )
    assert [(p.clients, p.samples) for p in by_n] == [(50, 10), (50, 50), (50, 100), (50, 250)]
    assert [p.clients for p in by_k] == [10, 20, 30, 50]
    train = study_file.points[0].study.train
    assert design_of(study_file.points[0].study).runs(None) == 45
    assert train.rate(300) == pytest.approx(0.0747, abs=1e-4)


def test_the_rate_decays_in_steps():
    train = TrainKeys(lr=1.0, lr_decay=0.5, lr_decay_every=2)
    assert [train.rate(round_) for round_ in range(1, 6)] == [1, 1, 0.5, 0.5, 0.25]


def test_a_sweep_table_is_a_grid_and_scalars_hold_for_it():
    sweep = {"train": {"lr": [0.1, 0.2], "epochs": 1}, "model.hidden": [[4], [8, 8]]}
    study_file = read_study({"sweep": [sweep]}, {})
    values = [
        (p.study.train.lr, p.study.model.hidden, p.study.train.epochs) for p in study_file.points
    ]
    assert values == [(0.1, [4], 1), (0.1, [8, 8], 1), (0.2, [4], 1), (0.2, [8, 8], 1)]
    assert study_file.panels[0].keys == ["train.lr", "model.hidden"]


def test_setting_a_swept_key_fixes_it():
    study_file = read_study("quickstart", {"population.clients": 7})
    assert [p.study.population.clients for p in study_file.points] == [7, 7, 7]
    assert len(read_study("quickstart", {"sweep": []}).points) == 1


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=1", 1), ("a = 0.5", 0.5), ("a=iid", "iid"), ('a="3"', "3"), ("a=[8, 8]", [8, 8])],
)
def test_set_takes_toml_or_bare_text(text, value):
    assert parse_override(text) == ("a", value)


def test_paths_follow_the_file_that_names_them(tmp_path):
    (tmp_path / "in").mkdir()
    Path("in/s.toml").write_text('\ufeff[data]\nsource="d.csv"\n[model]\nname="m.py:build"\n')
    read = read_study("in/s.toml", {}).points[0].study
    assert (read.data.source, read.model.name) == (
        f"{tmp_path}/in/d.csv",
        f"{tmp_path}/in/m.py:build",
    )
    typed = read_study("in/s.toml", {"data.source": "e.csv"}).points[0].study
    assert typed.data.source == f"{tmp_path}/e.csv"


def test_defaults_follow_the_data():
    assert (study().population.partition, study().design.kind) == ("shards", "fresh")
    read = study(data={"source": "mine.csv"})
    assert (read.population.partition, read.design.kind) == ("natural", "crossval")
    assert study(data={"source": "mine.csv"}, population={"clients": 3}).design.kind == "mirror"
    assert study(design={"kind": "audit"}).design.runs == 128


def test_evaluated_rounds_are_spread_and_end_with_the_last():
    assert study(train={"rounds": 10}, evaluate={"count": 3}).evaluated_rounds == [3, 6, 10]
    assert study(train={"rounds": 2}).evaluated_rounds == [1, 2]


def test_a_stored_study_validates_to_itself():
    read = study(data={"source": "mine.csv"})
    assert Study.model_validate(read.model_dump()) == read


def test_a_stored_study_is_not_held_to_the_limits():
    assert Study.model_validate({"train": {"rounds": 10**9}}).train.rounds == 10**9
    with pytest.raises(InputError, match=r"train\.rounds"):
        study(train={"rounds": 10**9})


def test_every_key_is_described():
    assert [name for name, key in KEYS.items() if not key.description.endswith(".")] == []


def test_a_table_that_is_set_fixes_only_the_swept_keys_that_it_holds():
    sweep = {"strategy.options": [{"proximal_mu": 1}, {"proximal_mu": 2}]}
    table = {"name": "FedProx"}
    assert len(read_study({"sweep": [sweep]}, {"strategy": table}).points) == 2
    table["options"] = {"proximal_mu": 3}
    (point,) = read_study({"sweep": [sweep]}, {"strategy": table}).points
    assert point.study.strategy.options == {"proximal_mu": 3}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"train": {"round": 3}}, "train.round:.*train.rounds"),
        ({"train": {"clients": 3}}, "population.clients"),
        ({"Train": {}}, "Train.*train"),
        ({"train": {"lr": "fast"}}, "train.lr"),
        ({"train": {"lr": float("nan")}}, "train.lr"),
        ({"train": {"rounds": True}}, "train.rounds"),
        ({"train": {"batch_size": 0}}, "train.batch_size"),
        ({"population": 3}, "population"),
        ({"design": {"kind": "mirror", "runs": 3}}, "design.runs"),
        ({"sweep": {"seed": [1]}}, r"\[\[sweep\]\]"),
        ({"sweep": [{"train.lrr": [1]}]}, "train.lrr.*train.lr"),
        ({"sweep": [{"seed": []}]}, "seed"),
        ({"sweep": [{"design.runs": [2, 4]}]}, "design.runs"),
        ({"sweep": [{"seed": [*range(9999)], "train.epochs": [*range(1, 9999)]}]}, "sweep"),
    ],
)
def test_a_mistake_is_named(keys, named):
    with pytest.raises(InputError, match=named):
        read_study(keys, {})
