from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import NodeCatalog
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import Study

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(240, 5)).round(2), np.arange(240) % 3


def arrays(keys=None, **given):
    np.savez("d.npz", **{"x": X, "y": Y, **given})
    return load_dataset(DataKeys(source="d.npz", **keys or {}))


def table(frame, **keys):
    frame.to_csv("t.csv", index=False)
    return load_dataset(DataKeys(source="t.csv", **keys))


def noise(high, *shape):
    return np.random.default_rng(1).integers(high, size=(240, *shape), dtype=np.uint8)


@pytest.mark.parametrize(
    ("given", "key", "values"),
    [
        ({"y": np.eye(3)[Y]}, "task", ["classes", "regression"]),
        ({"y": noise(2, 4)}, "task", ["multi-label", "regression"]),
        ({"y": np.arange(240) % 46}, "task", ["regression", "classes"]),
        ({"y": np.minimum(RNG.poisson(1.5, 240), 5)}, "task", ["regression", "classes"]),
        ({"y": 10 * Y + 5}, "task", ["regression", "classes"]),
        ({"x": X[:48].repeat(5, 0), "y": Y[:48].repeat(5)}, "duplicates", ["drop", "keep"]),
    ],
)
def test_a_doubtful_reading_names_the_key_that_settles_it(given, key, values):
    (warning,) = arrays(**given).warnings
    assert f'data.{key} = "{values[0]}"' in warning
    for value in values:
        assert arrays({key: value}, **given).warnings == ()


@pytest.mark.parametrize(
    "given",
    [
        {"x": noise(256, 8, 8)},
        {"x": noise(256, 784)},
        {"y": np.arange(240) % 10},
        {"y": np.arange(240) % 5 + 1},
        {"y": np.arange(240) < 9},
        {"y": X[:, :2]},
    ],
)
def test_plain_arrays_get_no_warning(given):
    assert arrays(**given).warnings == ()


@pytest.mark.parametrize("kind", [int, float, bool])
def test_one_hot_rows_can_be_classes(kind):
    rows = np.eye(3, dtype=kind)[Y]
    np.testing.assert_array_equal(arrays({"task": "classes"}, y=rows).y, Y, strict=True)
    assert arrays({"classes": ["c", "b", "a"]}, y=rows).classes == ("c", "b", "a")
    with pytest.raises(InputError, match="3 one-hot columns"):
        arrays({"classes": ["a", "b"]}, y=rows)


def test_dropping_duplicates_keeps_each_first_record():
    rows = np.r_[:240, 7, 3, 3]
    dropped = arrays({"duplicates": "drop"}, x=X[rows], y=Y[rows], client=np.arange(243) // 20)
    assert dropped.hash == arrays(client=np.arange(240) // 20).hash


def test_copies_in_a_table_are_counted_across_clients():
    frame = pd.DataFrame(X[:, :3]).assign(y=Y, town=np.where(X[:, 3] > 0, "a", "b"), client=0)
    (warning,) = table(pd.concat([frame, frame[:60].assign(client=1)])).warnings
    assert "60 of 300 records repeat" in warning


def test_a_placeholder_image_counts_as_copies():
    images = noise(256, 8, 8)
    images[::9] = 0
    (warning,) = arrays(x=images).warnings
    assert "26 of 240 records repeat" in warning


def test_times_that_float32_would_merge_are_not_duplicates():
    frame = pd.DataFrame({"time": 1.7e9 + X[:, 0] + np.arange(240), "y": Y})
    assert len(table(frame, duplicates="drop").y) == 240


@pytest.mark.parametrize("columns", [1, 2, 4, 8, 12, 30])
@pytest.mark.parametrize("agreement", [0, 3])
@pytest.mark.parametrize("answers", [[0, 1], ["no", "yes"], [*"abcd"]])
def test_discrete_features_repeat_by_chance(columns, agreement, answers):
    rng = np.random.default_rng(columns)
    opinions = agreement * rng.normal(size=(2000, 1)) + rng.normal(size=(2000, columns))
    cuts = np.quantile(opinions, np.linspace(0, 1, len(answers) + 1)[1:-1])
    frame = pd.DataFrame(np.take(answers, np.digitize(opinions, cuts)))
    warnings = table(frame.assign(y=opinions.sum(axis=1) > 1)).warnings
    assert not [text for text in warnings if "repeat" in text]


FRAME = pd.DataFrame(X).assign(y=Y, client=np.arange(240) // 20)


def folder(groups, frame=FRAME, **keys):
    Path("parts").mkdir(exist_ok=True)
    for name, part in frame.groupby(groups):
        part.to_csv(f"parts/part-{name:02d}.csv", index=False)
    return load_dataset(DataKeys(source="parts", **keys))


def test_a_folder_follows_an_explicit_client_column():
    parts = folder(np.arange(240) // 30, client="client")
    assert (parts.hash, parts.warnings) == (table(FRAME).hash, ())


@pytest.mark.parametrize("size", [10, 30])
def test_a_folder_warns_of_a_client_column_that_it_does_not_follow(size):
    groups = np.arange(240) // size
    (warning,) = folder(groups).warnings
    assert 'data.client = "client"' in warning
    settled = folder(groups, ignore=["client"])
    assert (settled.warnings, settled.client[-1]) == ((), f"part-{groups[-1]:02d}")


@pytest.mark.parametrize("keys", [{}, {"client": "client"}])
def test_files_keep_their_names_where_the_column_agrees(keys):
    parts = folder(FRAME.client, **keys)
    assert (parts.warnings, parts.client[0]) == ((), "part-00")


def test_a_folder_says_what_it_leaves_out():
    Path("parts").mkdir()
    Path("parts/late.xlsx").touch()
    idle, unread = folder(FRAME.client, inputs="raw").warnings
    assert idle == "data.inputs has no effect on .csv files."
    assert "late.xlsx" in unread


def node(frame, **keys):
    frame.to_csv("own.csv", index=False)
    study = Study.model_validate({"data": {"source": "own.csv", "standardize": False, **keys}})
    return NodeCatalog(Path("own.csv"), "north").population(study).pool_info


def test_a_node_says_that_it_is_one_client():
    (warning,) = node(FRAME).warnings
    assert "data.ignore" in warning.text
    assert node(FRAME, ignore=["client"]).warnings == node(FRAME[:20]).warnings == ()


def test_warnings_that_quote_values_stay_on_the_node(capsys):
    frame = pd.DataFrame(X).assign(y=np.take(["Secret", "secret", "other"], Y))
    (warning,) = node(frame).warnings
    assert warning.code == "node-log"
    assert "secret" not in warning.text.lower()
    assert "'Secret' and 'secret'" in capsys.readouterr().err
