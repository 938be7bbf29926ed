from pathlib import Path

import numpy as np
import pytest

from fedcmi_flwr.data.questions import AmbiguousDataError
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import KEYS, Study

X, Y = np.arange(36).reshape(6, 2, 3), np.arange(6) % 2


def arrays(keys, **given):
    np.savez("d.npz", **given)
    return load_dataset(DataKeys(source="d.npz", **keys))


def table(text, **keys):
    Path("t.csv").write_text(text)
    return load_dataset(DataKeys(source="t.csv", **keys))


@pytest.mark.parametrize(
    ("stored", "read"),
    [("u1", "u1"), ("?", "?"), ("i1", "i8"), ("u2", "i8"), (">i4", "i8"), ("f8", "f4")],
)
def test_raw_inputs_keep_their_shape_and_values(stored, read):
    dataset = arrays({"inputs": "raw"}, x=X.astype(stored), y=Y)
    np.testing.assert_array_equal(dataset.x, X.astype(read), strict=True)
    assert not dataset.pixels


@pytest.mark.parametrize(("shape", "read"), [((2, 3), (1, 2, 3)), ((784,), (784,))])
def test_uint8_images_are_pixels(shape, read):
    x = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    dataset = arrays({}, x=x, y=Y)
    assert (dataset.pixels, dataset.x.shape[1:]) == (True, read)


@pytest.mark.parametrize(
    "x", [X.astype(np.uint8), (7 * X).reshape(6, 6).astype(np.uint8), X + 10**9]
)
def test_integers_that_conversion_may_spoil_are_a_question(x):
    with pytest.raises(AmbiguousDataError) as asked:
        arrays({}, x=x, y=Y)
    np.testing.assert_array_equal(arrays(asked.value.suggestion, x=x, y=Y).x, x, strict=True)


def test_only_the_first_input_is_pixels():
    x = (7 * X).astype(np.uint8)
    dataset = arrays({"batch": {"left": "x", "right": "other"}}, x=x, other=x, y=Y)
    assert [remark.code for remark in dataset.warnings] == ["raw-inputs"]
    np.testing.assert_array_equal(dataset.more["other"], x, strict=True)


def test_a_batch_names_several_inputs():
    batch = {"labels": "target", "input_ids": "ids", "attention_mask": "seen"}
    keys = {"inputs": "raw", "label": "target", "batch": batch}
    dataset = arrays(keys, ids=X, seen=X > 3, target=Y)
    assert dataset.batch == (("labels", "y"), ("input_ids", "x"), ("attention_mask", "seen"))
    np.testing.assert_equal((dataset.x, dataset.more, dataset.y), (X, {"seen": X > 3}, Y))
    assert list(arrays(keys, x=X, ids=X, seen=X > 3, target=Y).more) == ["ids", "seen"]


def test_a_batch_on_built_in_sources_and_tables():
    batch = {"img": "x", "label": "y"}
    assert load_dataset(DataKeys(batch=batch)).batch == tuple(batch.items())
    sick = table("a,sick\n1,0\n2,1\n", label="sick", batch={"label": "sick"})
    assert sick.batch == (("label", "y"),)
    with pytest.raises(InputError, match=r"data\.batch\.img is 'image', but .* only 'x', 'y'"):
        load_dataset(DataKeys(batch={"img": "image"}))


@pytest.mark.parametrize(
    ("keys", "more", "message"),
    [
        ({"batch": {"m": "mask"}}, {}, "no array mask"),
        ({"batch": {"m": "mask"}}, {"mask": X[:2]}, "x has 6 records, but mask"),
        ({"batch": {"m": "mask"}}, {"mask": X.astype(str)}, "mask must be numbers"),
        ({"batch": {"m": "mask"}}, {"mask": X * np.nan}, "mask has NaN"),
        ({"batch": {"label": "y"}, "task": "unlabelled"}, {}, "is the label, which"),
        ({"inputs": "pixels"}, {}, "is for uint8"),
        ({"inputs": "raw"}, {"x": np.full((6, 1), 2**63, np.uint64)}, "too large for int64"),
        ({"task": "multi-label"}, {"y": X[:, 0]}, "other than 0 and 1"),
        ({"task": "multi-label", "label": ["a", "b"]}, {}, "columns of a table"),
        ({"task": "next-token", "text": "x"}, {}, "needs a table"),
    ],
)
def test_what_cannot_be_read_is_named(keys, more, message):
    with pytest.raises(InputError, match=message):
        arrays(keys, **{"x": X, "y": Y, **more})


def test_multi_label_targets_from_arrays_and_from_columns():
    expected = np.float32([[1, 1], [0, 1], [0, 0]])
    for dataset in (
        arrays({"task": "multi-label"}, x=X[:3], y=expected.astype(bool)),
        table("a,p,q\n4,1,True\n5,0,true\n6,0,FALSE\n", task="multi-label", label=["p", "q"]),
    ):
        np.testing.assert_array_equal(dataset.y, expected, strict=True)
        assert (dataset.task, dataset.classes, dataset.outputs) == ("multi-label", None, 2)
    assert dataset.features == ("a",)


def test_unlabelled_data_needs_no_label():
    for dataset in (
        arrays({"task": "unlabelled"}, x=X),
        table("a,b\n1,2\n3,5\n", task="unlabelled"),
        load_dataset(DataKeys(task="unlabelled")),
    ):
        np.testing.assert_array_equal(dataset.y, np.zeros(len(dataset.x), np.int64), strict=True)
        assert (dataset.task, dataset.outputs, dataset.warnings) == ("unlabelled", 1, ())


def test_an_unlabelled_table_asks_about_y():
    points = "x,y\n1,2\n3,5\n"
    with pytest.raises(InputError, match=r"data\.features"):
        table(points, task="unlabelled")
    both = table(points, task="unlabelled", features=["x", "y"])
    assert (both.features, both.warnings) == (("x", "y"), ())
    assert table(points, task="unlabelled", ignore=["y"]).warnings == ()


@pytest.mark.parametrize("task", ["multi-label", "unlabelled"])
def test_scaling_leaves_other_targets_alone(task):
    rows = (f"{row / 4},{row % 2}" for row in range(200))
    data = {"task": task, "label": "y"}
    raw = table("\n".join(["a,y", *rows]), **data)
    keys = {"data": {"source": "t.csv", **data}, "population": {"partition": "iid"}}
    scaled = Catalog().population(Study.model_validate(keys)).dataset
    assert scaled.x.std() == pytest.approx(1)
    np.testing.assert_array_equal(scaled.y, raw.y, strict=True)


@pytest.mark.parametrize("partition", ["shards", "classes", "dirichlet", "semantic"])
def test_partitions_by_label_refuse_a_task_without_one(partition):
    keys = {"data": {"task": "unlabelled"}, "population": {"partition": partition}}
    with pytest.raises(InputError, match=f"{partition} needs classes, not unlabelled"):
        Catalog().population(Study.model_validate(keys))


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        ({"inputs": "raw", "task": "unlabelled"}, {"inputs"}),
        ({"source": "mnist", "inputs": "raw", "task": "regression"}, {"task"}),
        ({"source": "t.csv", "length": 9, "inputs": "raw"}, {"length", "inputs"}),
        ({"source": "t.csv", "text": "t", "features": ["a"], "alphabet": "a"}, {"features"}),
        ({"source": "t.csv", "text": "t", "tokenizer": "gpt2", "alphabet": "a"}, {"alphabet"}),
        ({"source": "t.csv", "text": "t", "task": "next-token", "label": "y"}, {"label"}),
        ({"source": "d.npz", "text": "t", "task": "unlabelled", "label": "y"}, {"text", "label"}),
    ],
)
def test_keys_know_where_they_apply(keys, idle):
    study = Study.model_validate({"data": keys})
    assert {name for name in keys if not KEYS[f"data.{name}"].applies(study)} == idle
