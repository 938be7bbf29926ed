import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from fedcmi_flwr.data.memory import save
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.data.tables.reader import read_table
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.study.data_keys import DataKeys

X = np.arange(8, dtype=np.float32).reshape(4, 2)
Y = np.array([0, 1, 1, 0])
CLIENT = np.array([5, 5, 7, 7])
TENSORS = tuple(map(torch.tensor, (X, Y, CLIENT)))
BUFFER = torch.zeros(2)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), CLIENT.tolist(), strict=True)


def arrays(data, folder, seed=0, **keys):
    with np.load(save(data, folder, DataKeys(**keys), seed=seed), allow_pickle=False) as file:
        return dict(file)


def loaded(data, folder, **keys):
    return load_dataset(DataKeys(source=str(save(data, folder, DataKeys(**keys))), **keys))


class Items(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.item(index)


HOLDERS = {
    "tuple": (X, Y, CLIENT),
    "lists": (X.tolist(), Y.astype(object), pd.Series(CLIENT)),
    "mapping": {"x": X, "y": Y, "client": CLIENT, "other": object()},
    "tensors": (TENSORS[0].bfloat16().requires_grad_(), *TENSORS[1:]),
    "dataset": TensorDataset(*TENSORS),
    "dataset and ids": (TensorDataset(*TENSORS[:2]), CLIENT),
    "iterable dataset": Stream(),
    "dict items": Items(lambda i: {"x": X[i], "y": Y[i], "client": CLIENT[i], "path": None}),
    "one buffer": Items(lambda i: (BUFFER.copy_(TENSORS[0][i]), Y[i], CLIENT[i])),
}


@pytest.mark.parametrize("data", HOLDERS.values(), ids=HOLDERS)
def test_every_holder_gives_the_same_arrays(data, tmp_path):
    np.testing.assert_equal(arrays(data, tmp_path), {"x": X, "y": Y, "client": CLIENT})


def test_arrays_take_the_names_in_the_study(tmp_path):
    sites = pd.Series(["007", "007", "b", "b"])
    saved = arrays((X, Y, sites), tmp_path / "new", label="sick", client="site")
    np.testing.assert_equal(saved, {"x": X, "sick": Y, "site": np.array(sites.tolist())})
    assert list(arrays((X, Y), tmp_path)) == ["x", "y"]


def test_pictures_become_bytes(tmp_path):
    red = Image.new("RGB", (5, 4), (255, 0, 0))
    saved = arrays(Subset([(red, 0), (red.convert("P"), 1)], [0, 1]), tmp_path)
    np.testing.assert_array_equal(saved["x"], np.tile(np.uint8([255, 0, 0]), (2, 4, 5, 1)))
    assert saved["x"].dtype == np.uint8


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(X, index=[3, 9, 1, 0]).assign(y=Y, client=CLIENT),
        pd.DataFrame(X).assign(y=Y, client=CLIENT).set_index("client"),
        (pd.DataFrame(X, index=[3, 9, 1, 0]), pd.Series(Y), CLIENT),
    ],
)
def test_a_frame_becomes_a_table(data, tmp_path):
    dataset = read_table(save(data, tmp_path, DataKeys()), DataKeys())
    np.testing.assert_equal((dataset.x, dataset.y), (X, Y))
    assert (dataset.features, dataset.client.tolist()) == (("0", "1"), ["5", "5", "7", "7"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "ndarray, but must be a pandas DataFrame"),
        ((X,), "tuple of 1"),
        ((X, Y[:3]), "'x': 4, 'y': 3"),
        ((X, 1), "must be a dense array"),
        ((X, ["a", None, "b", "a"]), "None in record 1"),
        (([[1], [1, 2]], [0, 1]), "x cannot be made one array"),
        ({"x": X, "target": Y}, "no array 'y'.*data.label"),
        (TensorDataset(TENSORS[0]), r"\(x, y\)"),
        (Subset([(np.ones(2), 0), (np.ones(3), 1)], [0, 1]), r"\(3,\) in record 1"),
        (pd.DataFrame({"a": [1, "b"], "y": [0, 1]}), "column a"),
        (pd.DataFrame(X, columns=["a", "a"]), "distinct column names"),
    ],
)
def test_anything_else_is_refused(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        save(data, tmp_path, DataKeys())


def test_a_feature_is_not_overwritten_by_the_label(tmp_path):
    with pytest.raises(InputError, match="column 'y' of its own"):
        save((pd.DataFrame({"x": [1, 2], "y": [3, 4]}), [0, 1]), tmp_path, DataKeys())


DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_transform_follows_the_seed_and_leaves_the_generator_alone(draw, tmp_path):
    jittered = Items(lambda i: (X[i] + draw(), Y[i]))
    with seeded(5):
        expected = draw()
    with seeded(5):
        first = arrays(jittered, tmp_path)["x"]
        assert draw() == expected
    np.testing.assert_array_equal(arrays(jittered, tmp_path)["x"], first)
    assert (arrays(jittered, tmp_path, seed=2**40)["x"] != first).all()


def test_a_dataset_that_does_not_repeat_is_refused(tmp_path):
    own = np.random.default_rng(0)
    with pytest.raises(InputError, match=r"item 3 differs.*one of its own"):
        arrays(Items(lambda i: (X[i] + (i == 3) * own.random(), Y[i])), tmp_path)


def test_a_stream_that_can_be_read_only_once_is_accepted(tmp_path):
    class Once(IterableDataset):
        items = zip(X, Y, strict=True)

        def __iter__(self):
            return self.items

    np.testing.assert_equal(arrays(Once(), tmp_path), {"x": X, "y": Y})


@pytest.mark.parametrize(
    ("fail", "name"), [(lambda: sys.exit(0), "sys.exit"), (lambda: [][0], "IndexError")]
)
def test_a_failing_dataset_is_bad_input(fail, name, tmp_path):
    with pytest.raises(InputError, match=f"item 2: .*{name}"):
        arrays(Items(lambda i: fail() if i == 2 else (X[i], Y[i])), tmp_path)


def test_dict_items_are_named_through_the_batch(tmp_path):
    items = Items(lambda i: {"img": X[i], "label": Y[i], "weight": i / 2})
    dataset = loaded((items, CLIENT), tmp_path, batch={"img": "x", "label": "y", "w": "weight"})
    np.testing.assert_equal((dataset.x, dataset.y), (X, Y))
    assert dataset.more["weight"].tolist() == [0, 0.5, 1, 1.5]
    assert dataset.client.tolist() == [*"5577"]


def test_a_mapping_needs_no_x(tmp_path):
    dataset = loaded({"a": X, "b": -X, "y": Y}, tmp_path, batch={"first": "a", "second": "b"})
    np.testing.assert_equal((dataset.x, dataset.more), (X, {"b": -X}))


@pytest.mark.parametrize("data", [(X,), (X, None), {"x": X}, Items(X.__getitem__)])
def test_unlabelled_records(data, tmp_path):
    np.testing.assert_equal(arrays(data, tmp_path, task="unlabelled"), {"x": X})


TEXTS = ["ab", "b", "ba", "a"]


@pytest.mark.parametrize(
    "data",
    [
        (TEXTS, Y),
        {"review": TEXTS, "y": Y},
        pd.DataFrame({"review": TEXTS, "y": Y, "tags": [[1], [], [2, 3], None]}),
        Items(lambda i: (TEXTS[i], Y[i])),
    ],
)
def test_texts_from_python(data, tmp_path):
    dataset = loaded(data, tmp_path, text="review", length=2)
    np.testing.assert_equal((dataset.x, dataset.y), ([[1, 2], [2, 0], [2, 1], [1, 0]], Y))


@pytest.mark.parametrize(("dtype", "deep"), [("uint16", 4095), ("int32", -5), ("float32", 0.5)])
def test_an_image_is_never_clipped(tmp_path, dtype, deep):
    def images(value):
        return Items(lambda i: (Image.fromarray(np.full((2, 2), value, dtype)), Y[i]))

    assert (arrays(images(200), tmp_path)["x"] == np.full((4, 2, 2, 3), 200)).all()
    with pytest.raises(InputError, match="8-bit pixels cannot hold"):
        arrays(images(deep), tmp_path)


def test_a_mask_is_never_dropped(tmp_path):
    x, y = np.ma.masked_equal(X, 3), np.ma.masked_equal(Y, 0)
    for data in ((x, Y), (list(x), Y), (X, y), Items(lambda i: (x[i], Y[i]))):
        with pytest.raises(InputError, match="has masked values"):
            arrays(data, tmp_path)
    assert (arrays((np.ma.masked_equal(X, -1), Y), tmp_path)["x"] == X).all()


def test_a_sparse_frame_reads_as_the_dense_one(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "kind": list("uvvw"), "y": Y}, index=[0, 0, 1, 1])
    dense, sparse = (loaded(pd.get_dummies(frame, sparse=own), tmp_path) for own in (False, True))
    assert (sparse.hash, sparse.features) == (dense.hash, dense.features)


@pytest.mark.parametrize("mark", [float("nan"), "None", "<NA>", "NA"])
def test_a_name_that_stands_for_a_missing_value_is_warned_of(tmp_path, mark):
    names = ["a", "b", mark, "a"]
    (label,) = loaded((X, names), tmp_path).warnings
    (client,) = loaded((X, Y, names), tmp_path).warnings
    assert label.startswith(f"'{mark}' counts as a class")
    assert client.startswith(f"'{mark}' counts as one client")
    assert loaded((X, names), tmp_path, classes=["a", "b", str(mark)]).warnings == ()


def test_odd_clients_in_arrays(tmp_path):
    empty, twins = loaded((X, Y, ["1", "1.0", "", "2"]), tmp_path).warnings
    assert empty.startswith("'' counts as one client")
    assert "'1' and '1.0' count as two clients" in twins


def test_categories_that_are_numbers_are_warned_of(tmp_path):
    plain = pd.DataFrame({"zone": [1, 2, 7, 2], "sex": [0, 0, 1, 1], "y": Y})
    frame = plain.astype("category")
    own = loaded(frame, tmp_path)
    assert own.hash == loaded(plain, tmp_path).hash
    assert [text.split(",")[0] for text in own.warnings] == [
        "Column 'zone' is stored as categories"
    ]
    assert loaded(frame, tmp_path, categories={"zone": [1, 2, 7]}).warnings == ()
    assert loaded(frame, tmp_path, quantities=["zone"]).warnings == ()
