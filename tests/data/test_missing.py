import numpy as np
import pandas as pd
import pytest
from reading import asked, codes

from fedcmi_flwr.data.scaling import standardize
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import Study

TABLE = """client,age,chol,town,y
p,10,200,Bern,0
p,30,0.0,Chur,1
p,?,100,Chur,1
q,50,300,NA,0
q,20,400,Bern,1
q,70,500,Bern,
,80,600,Chur,1
"""
MARKS = {"missing_values": {"Chol": [0]}}


@pytest.fixture
def load(tmp_path):
    def load(content=TABLE, **keys):
        (tmp_path / "t.csv").write_text(content)
        return load_dataset(DataKeys(source=str(tmp_path / "t.csv"), **keys))

    return load


@pytest.mark.parametrize("values", [[1.0, np.nan], pd.array([1, None]), ["a", None], ["a", "?"]])
def test_a_missing_value_is_a_question_if_the_study_says_so(values):
    pd.DataFrame({"a": values, "y": [0, 1]}).to_parquet("t.parquet")
    (question,) = asked(load_dataset, DataKeys(source="t.parquet", missing="refuse")).questions
    assert question.answers == ({"missing": "mean"}, {"missing": "drop"})


def test_dropping_equals_a_file_without_those_rows(load):
    dropped = load(missing="drop", **MARKS)
    assert dropped.hash == load("client,age,chol,town,y\np,10,200,Bern,0\nq,20,400,Bern,1\n").hash
    assert codes(dropped) == ["records-dropped"]
    assert set(dropped.missing) == {
        ("y", "q", 1), ("client", "", 1), ("age", "p", 1), ("chol", "p", 1), ("town", "q", 1),
    }  # fmt: skip


@pytest.mark.parametrize("categories", [{}, {"town": ["Bern", "Chur"]}])
def test_the_mean_comes_from_the_known_values_of_the_fitted_rows(load, categories):
    table = load(missing="mean", categories=categories, **MARKS)
    scaled = standardize(table, DataKeys(), np.arange(3))
    assert scaled.scaling == {"age": (20, 10), "chol": (150, 50)}
    expected = [[-1, 1, 1, 0], [1, 0, 0, 1], [0, -1, 0, 1], [3, 3, 0, 0], [0, 5, 1, 0]]
    assert scaled.x.tolist() == expected
    filled = standardize(table, DataKeys(standardize=False), np.arange(3))
    assert filled.x[:3, :2].tolist() == [[10, 200], [30, 150], [20, 100]]
    assert filled.scaling == {"age": (0, 1, 20), "chol": (0, 1, 150)}


def test_question_marks_among_numbers_are_never_a_category(load):
    table = "a,y\n?,0\n?,1\n?,0\n0,1\n0.0,0\n"
    assert load(table).features == ("a", "a is missing")
    assert load(table, missing="mean").features == ("a",)


def test_a_question_mark_among_words_is_missing_unless_it_is_declared(load):
    table = "a,y\n?,0\nu,1\nv,0\n"
    assert load(table, missing="mean").x.tolist() == [[0, 0], [1, 0], [0, 1]]
    assert load(table, categories={"a": ["?", "u", "v"]}).x[0].tolist() == [1, 0, 0]


def test_a_list_of_marks_spares_the_clients(load):
    table = "client,a,y\n9,9,0\n9,gone,1\n9,2,9\n9,3,0\n9,4,1\n"
    assert load(table, missing="drop", missing_values=[9, "Gone"]).x.tolist() == [[3], [4]]


def test_what_cannot_be_mended_is_refused(load):
    with pytest.raises(InputError, match=r"data\.ignore"):
        load("a,y\n,0\n?,1\n", missing="drop", features=["a"])
    empty = load("a,y\n,0\n?,1\n", missing="mean", features=["a"])
    with pytest.raises(InputError, match=r"data\.scaling"):
        standardize(empty, DataKeys(), np.arange(2))
    with pytest.raises(InputError, match=r"'hcol', which data\.missing_values"):
        load(missing_values={"hcol": [0]})


def test_a_folder_counts_by_file_and_one_file_may_lack_a_column(tmp_path):
    (tmp_path / "p.csv").write_text("a,y\n?,0\n?,1\n")
    pd.DataFrame({"a": [1, None, 3], "y": [0, 1, 1]}).to_parquet(tmp_path / "q.parquet")
    table = load_dataset(DataKeys(source=str(tmp_path), missing="mean"))
    assert table.missing == (("a", "p", 2), ("a", "q", 1))
    assert codes(table) == ["mostly-filled-in"]


def study(tmp_path, records, known=0.8, **keys):
    rng = np.random.default_rng(0)
    a = np.where(rng.random(records) < known, rng.normal(100, 9, records), np.nan)
    frame = pd.DataFrame({"a": a, "y": np.arange(records) % 2, "client": np.arange(records) % 4})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": str(tmp_path / "t.csv"), "missing": "mean", "standardize": False, **keys}
    population = {"partition": "natural", "clients": 2, "samples": 5}
    return Study.model_validate({"data": data, "population": population})


@pytest.mark.parametrize(
    ("records", "known", "keys", "fact"),
    [
        (400, 0.8, {}, "set-aside"),
        (400, 0.05, {}, "whole-file"),
        (60, 0.8, {}, "whole-file"),
        (400, 0.8, {"scaling": {"a": [100.0, 9.0]}}, "declared"),
        (400, 1, {}, "none"),
    ],
)
def test_the_scaling_fact_covers_filling_in(tmp_path, records, known, keys, fact):
    population = Catalog().population(study(tmp_path, records, known, **keys))
    assert population.pool_info.scaling == fact
    assert population.dataset.x.min() > 50
