import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from reading import codes, given
from studies import losses
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import fedcmi_flwr
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.global_state import seeded

X = np.arange(8, dtype=np.float32).reshape(4, 2)
Y = np.array([0, 1, 1, 0])
CLIENT = np.array([5, 5, 7, 7])
TENSORS = tuple(map(torch.tensor, (X, Y, CLIENT)))
BUFFER = torch.zeros(2)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), CLIENT.tolist(), strict=True)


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
def test_every_holder_gives_the_same_records(data):
    dataset = given(data)
    np.testing.assert_equal((dataset.x, dataset.y), (X, Y))
    assert (dataset.client.tolist(), codes(dataset)) == ([*"5577"], [])


def test_arrays_take_the_names_in_the_study():
    sites = pd.Series(["007", "007", "b", "b"])
    dataset = given((X, Y, sites), label="sick", client="site")
    assert (dataset.label, dataset.client.tolist()) == ("sick", sites.tolist())
    assert given((X, Y)).client is None


def test_pictures_become_bytes():
    red = Image.new("RGB", (5, 4), (255, 0, 0))
    pictures = [(red, 0), (red.convert("P"), 1), (Image.new("L", (5, 4), 9), 1)]
    dataset = given(Subset(pictures, [0, 1, 2]))
    assert (dataset.x.dtype, dataset.image_shape) == (np.uint8, (3, 4, 5))
    assert dataset.x[:, :, 0, 0].tolist() == [[255, 0, 0], [255, 0, 0], [9, 9, 9]]


def test_a_palette_gives_an_input_its_colours_and_a_mask_its_classes():
    pictures = [Image.frombytes("P", (2, 2), bytes([0, 1, 1, last])) for last in (0, 1)]
    for picture in pictures:
        picture.putpalette([10, 20, 30, 200, 0, 0])
    for data in ((pictures, pictures), Subset([(p, p) for p in pictures], [0, 1])):
        dataset = given(data)
        assert dataset.x[0, :, 0, 0].tolist() == [10, 20, 30]
        assert dataset.y.tolist() == [[[0, 1], [1, 0]], [[0, 1], [1, 1]]]


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(X, index=[3, 9, 1, 0]).assign(y=Y, client=CLIENT),
        pd.DataFrame(X).assign(y=Y, client=CLIENT).set_index("client"),
        (pd.DataFrame(X, index=[3, 9, 1, 0]), pd.Series(Y), CLIENT),
    ],
)
def test_a_frame_becomes_a_table(data):
    dataset = given(data, features=["0", "1"])
    np.testing.assert_equal((dataset.x, dataset.y), (X, Y))
    assert (dataset.features, dataset.client.tolist()) == (("0", "1"), [*"5577"])


def clinics():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(90, 2)).round(3), columns=["a", "b"])
    noisy = frame.a + rng.normal(size=90)
    return frame.assign(y=np.where(noisy > 0, "ill", "well"), client=np.repeat([*"pqr"], 30))


QUICK = {"model": {"name": "linear"}, "train": {"rounds": 2}, "evaluate": {"count": 1}}
LOCAL = {"engine": "local", "report": False, "quiet": True}


def test_crossval_gives_for_a_frame_what_its_csv_gives():
    frame, study = clinics(), QUICK | {"design": {"kind": "crossval"}}
    frame.to_csv("t.csv", index=False)
    fedcmi_flwr.run(study, set={"data.source": "t.csv"}, out="file", **LOCAL)
    fedcmi_flwr.run(study, data=frame, out="frame", **LOCAL)
    np.testing.assert_array_equal(losses("frame"), losses("file"))
    pd.testing.assert_frame_equal(frame, clinics())


def test_each_point_of_a_sweep_reads_the_data_by_its_keys():
    frame = clinics()
    arrays = {"x": frame[["a", "b"]].to_numpy(), "client": frame.client}
    arrays |= {"first": frame.y, "second": frame.b > 0}
    study = QUICK | {"design": {"kind": "crossval"}}
    sweep = {"sweep": [{"data.label": ["first", "second"]}]}
    fedcmi_flwr.run(study | sweep, data=arrays, out="both", **LOCAL)
    fedcmi_flwr.run(study, set={"data.label": "second"}, data=arrays, out="second", **LOCAL)
    np.testing.assert_array_equal(np.split(losses("both"), 2)[1], losses("second"))


def test_fit_gives_for_a_frame_what_its_csv_gives():
    frame = clinics()
    frame.to_csv("t.csv", index=False)
    fedcmi_flwr.fit(QUICK, "file.npz", set={"data.source": "t.csv"}, quiet=True)
    fedcmi_flwr.fit(QUICK, "frame.npz", data=frame, quiet=True)
    first, second = (fedcmi_flwr.load_model(name) for name in ("file.npz", "frame.npz"))
    np.testing.assert_array_equal(first.predict(frame), second.predict(frame))


def test_real_nodes_refuse_data_from_python():
    with pytest.raises(InputError, match=r"data.*superlink"):
        fedcmi_flwr.run(QUICK, data=clinics(), superlink="consortium", out="/ledger")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (X, "ndarray"),
        ((X,), r"\(x, y\)"),
        ((X, Y[:3]), r"\(3,\)"),
        ((X, 1), "dense array"),
        ((X, ["a", None, "b", "a"]), "record 1"),
        (([[1], [1, 2]], [0, 1]), "^x "),
        ({"x": X, "target": Y}, "data.label"),
        (TensorDataset(TENSORS[0]), r"\(x, y\)"),
        (Subset([(np.ones(2), 0), (np.ones(3), 1)], [0, 1]), "record 1"),
        (pd.DataFrame(X, columns=["a", "a"]), "'a'"),
        ((pd.DataFrame({"x": [1, 2], "y": [3, 4]}), [0, 1]), "data.label"),
        ((X, [[0], [1, 2], [], [2]]), "data.task"),
    ],
)
def test_anything_else_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        given(data)


DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_transform_follows_the_seed_and_leaves_the_generator_alone(draw):
    jittered = Items(lambda i: (X[i] + draw(), Y[i]))
    with seeded(5):
        expected = draw()
    with seeded(5):
        first = given(jittered)
        assert draw() == expected
    np.testing.assert_array_equal(given(jittered).x, first.x)
    assert (given(jittered, seed=2**40).x != first.x).all()
    assert codes(first) == ["random-transform"]


def test_a_dataset_that_does_not_repeat_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="item 3"):
        given(Items(lambda i: (X[i] + (i == 3) * rng.random(), Y[i])))


def test_a_stream_that_can_be_read_only_once_is_accepted():
    class Once(IterableDataset):
        items = zip(X, Y, strict=True)

        def __iter__(self):
            return self.items

    np.testing.assert_equal(given(Once()).x, X)


@pytest.mark.parametrize(
    ("fail", "name"), [(lambda: sys.exit(0), "sys.exit"), (lambda: [][0], "IndexError")]
)
def test_a_failing_dataset_is_bad_input(fail, name):
    with pytest.raises(InputError, match=f"item 2: .*{name}"):
        given(Items(lambda i: fail() if i == 2 else (X[i], Y[i])))


def test_dict_items_are_named_through_the_batch():
    items = Items(lambda i: {"img": X[i], "label": Y[i], "weight": i / 2})
    dataset = given((items, CLIENT), batch={"img": "x", "label": "y", "w": "weight"})
    np.testing.assert_equal((dataset.x, dataset.y), (X, Y))
    assert dataset.more["weight"].tolist() == [0, 0.5, 1, 1.5]
    assert dataset.client.tolist() == [*"5577"]


def test_a_mapping_needs_no_x():
    dataset = given({"a": X, "b": -X, "y": Y}, batch={"first": "a", "second": "b"})
    np.testing.assert_equal((dataset.x, dataset.more), (X, {"b": -X}))


@pytest.mark.parametrize("data", [(X,), (X, None), {"x": X}, Items(X.__getitem__)])
def test_unlabelled_records(data):
    np.testing.assert_equal(given(data, task="unlabelled").x, X)


TEXTS = ["ab", "b", "ba", "a"]
IDS = [[1, 2], [2, 0], [2, 1], [1, 0]]


@pytest.mark.parametrize(
    "data",
    [
        (TEXTS, Y),
        {"review": TEXTS, "y": Y},
        pd.DataFrame({"review": TEXTS, "y": Y, "tags": [[1], [], [2, 3], None]}),
        Items(lambda i: (TEXTS[i], Y[i])),
    ],
)
def test_texts_from_python(data):
    dataset = given(data, text="review", length=2)
    np.testing.assert_equal((dataset.x, dataset.y), (IDS, Y))


FLAGS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 0]])
TAGS = [["a", "c"], [], ["b"], ["a", "b"]]


@pytest.mark.parametrize(
    "data",
    [
        (TEXTS, FLAGS),
        (TEXTS, FLAGS.tolist()),
        (TEXTS, torch.tensor(FLAGS)),
        (TEXTS, [[0, 2], [], [1], [0, 1]]),
        pd.DataFrame({"review": TEXTS, "y": TAGS}),
        Items(lambda i: (TEXTS[i], FLAGS[i])),
    ],
)
def test_texts_with_several_labels(data):
    dataset = given(data, text="review", length=2, task="multi-label")
    np.testing.assert_equal((dataset.x, dataset.y), (IDS, FLAGS))


def test_a_label_that_is_cut_into_intervals_holds_classes():
    dataset = given((X, pd.cut(pd.Series([1, 7, 8, 2]), [0, 5, 9])))
    assert (dataset.classes, dataset.y.tolist()) == (("(0, 5]", "(5, 9]"), Y.tolist())


@pytest.mark.parametrize(("dtype", "deep"), [("int32", -5), ("float32", 0.5)])
def test_an_image_is_never_clipped(dtype, deep):
    def images(value):
        return Items(lambda i: (Image.fromarray(np.full((2, 2), value, dtype)), Y[i]))

    np.testing.assert_array_equal(given(images(200)).x, np.full((4, 3, 2, 2), 200))
    with pytest.raises(InputError, match="8-bit"):
        given(images(deep))


def test_a_mask_is_never_dropped():
    x, y = np.ma.masked_equal(X, 3), np.ma.masked_equal(Y, 0)
    for data in ((x, Y), (list(x), Y), (X, y), Items(lambda i: (x[i], Y[i]))):
        with pytest.raises(InputError, match="masked"):
            given(data)
    assert (given((np.ma.masked_equal(X, -1), Y)).x == X).all()


def test_a_sparse_frame_reads_as_the_dense_one():
    frame = pd.DataFrame({"a": [3, 1, 4, 1.5], "kind": list("uvvw"), "y": Y}, index=[0, 0, 1, 1])
    dense, sparse = (given(pd.get_dummies(frame, sparse=flag)) for flag in (False, True))
    assert (sparse.hash, sparse.features) == (dense.hash, dense.features)


@pytest.mark.parametrize("mark", [float("nan"), "None", "<NA>"])
def test_a_missing_value_becomes_neither_a_class_nor_a_client(mark):
    names = ["a", "b", mark, "a"]
    with pytest.raises(InputError, match=r"data\.classes"):
        given((X, names))
    with pytest.raises(InputError, match=r"client .* record 2"):
        given((X, Y, names))
    assert given((X, names), classes=["a", "b", str(mark)]).y.tolist() == [0, 1, 2, 0]


class Zeros(Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return np.zeros(1), 0


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield np.zeros(10**5), 0


@pytest.mark.parametrize(
    "data", [Zeros(), Endless(), (np.broadcast_to(0.0, (10, 10**10)), np.arange(10))]
)
def test_data_too_large_for_memory_is_refused_before_it_fills_it(data, monkeypatch):
    monkeypatch.setattr("fedcmi_flwr.helpers.machine.usable_memory", lambda: 2**27)
    with pytest.raises(InputError, match="memory"):
        given(data)
