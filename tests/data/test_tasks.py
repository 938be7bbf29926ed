"""A label's values as classes or targets, and when the task is in doubt."""

import numpy as np
import pandas as pd
import pytest
from reading import asked, codes, given, load

from fedcmi_flwr.data.labels import encode_labels
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(240, 5)).round(2), np.arange(240) % 3
LETTERS = [*"ABCDEFGHIJKLabcdefghijkl"]


@pytest.mark.parametrize(
    ("values", "keys", "y", "classes"),
    [
        ([10.0, 2.0, 10.0], {}, [1, 0, 1], ("2", "10")),
        ([[True], [False]], {}, [1, 0], ("false", "true")),
        ([b"b", b"a"], {}, [1, 0], ("a", "b")),
        (["Yes", "no", "yes", "Yes"], {}, [1, 0, 1, 1], ("no", "Yes")),
        (["Aa", "AA", "aa"], {"classes": ["aa", "Aa", "AA"]}, [1, 2, 0], ("aa", "Aa", "AA")),
        (LETTERS, {}, [*range(24)], tuple(LETTERS)),
        ([3, 3], {"classes": [5, 3]}, [1, 1], ("5", "3")),
        ([0.5, 1.0], {"task": "classes"}, [0, 1], ("0.5", "1")),
        ([0.5, 1.0], {}, [[0.5], [1]], None),
        ([1, 2], {"task": "regression"}, [[1], [2]], None),
        ([[1, 2], [3, 4]], {}, [[1, 2], [3, 4]], None),
    ],
)
def test_labels(values, keys, y, classes):
    encoded, names = encode_labels(np.array(values), DataKeys(**keys), "y")
    assert (encoded.tolist(), names) == (y, classes)
    assert encoded.dtype == (np.int64 if classes else np.float32)


@pytest.mark.parametrize(
    ("values", "keys", "key"),
    [
        ([1, 1], {}, "data.classes"),
        ([0.5, 0.5], {}, "data.label"),
        ([1, np.nan], {}, "index 1"),
        (["a", None], {}, "index 1"),
        ([1, 2], {"classes": [0, 1]}, "'2'.*data.classes"),
        (["a", "b"], {"task": "regression"}, "data.task"),
        ([[1, 1], [1, 0]], {"task": "classes"}, "data.task"),
    ],
)
def test_unusable_labels(values, keys, key):
    with pytest.raises(InputError, match=key):
        encode_labels(np.array(values), DataKeys(**keys), "y")


@pytest.mark.parametrize(
    ("y", "tasks"),
    [
        (np.eye(3)[Y], ["classes", "regression"]),
        (RNG.integers(2, size=(240, 4)), ["multi-label", "regression"]),
        (np.arange(240) % 46, ["regression", "classes"]),
        (np.arange(240) * 3, ["regression", "classes"]),
        (np.minimum(RNG.poisson(1.5, 240), 5), ["regression", "classes"]),
        (10 * Y + 5, ["regression", "classes"]),
        (np.array([f"n{n}" for n in range(240)]), ["classes"]),
    ],
)
def test_a_label_that_suits_two_tasks_is_a_question(y, tasks):
    for data in [(X, y), *([pd.DataFrame(X).assign(y=y)] if y.ndim == 1 else [])]:
        (question,) = asked(given, data).questions
        assert question.answers == tuple({"task": task} for task in tasks)
        assert [given(data, task=task).task for task in tasks] == tasks


@pytest.mark.parametrize(
    ("x", "y", "outputs"),
    [
        (X, np.arange(240) % 10, 10),
        (X, np.arange(240) % 5 + 1, 5),
        (X, np.arange(240) < 9, 2),
        (X, X[:, :2], 2),
        (RNG.integers(256, size=(240, 8, 8), dtype=np.uint8), np.arange(240) % 62, 62),
    ],
)
def test_ordinary_labels_are_no_question(x, y, outputs):
    assert given((x, y)).outputs == outputs


@pytest.mark.parametrize("kind", [int, float, bool])
def test_one_hot_rows_can_be_classes(kind):
    rows = np.eye(3, dtype=kind)[Y]
    np.testing.assert_array_equal(given((X, rows), task="classes").y, Y, strict=True)
    assert given((X, rows), classes=["c", "b", "a"]).classes == ("c", "b", "a")
    with pytest.raises(InputError, match=r"data\.classes"):
        given((X, rows), classes=["a", "b"])


def test_spellings_of_one_name_are_one_class_category_or_client():
    clean = "client,a,y\nnorth,ü,yes\n1,m,no\nnorth,m,yes\n1,ü,no\nnorth,m,yes\n1,ü,no\n"
    mixed = load(clean.replace("north,ü,yes\n1,m,no", "North,u\u0308,Yes\n1.0,M,NO."))
    assert (mixed.hash, set(codes(mixed))) == (load(clean).hash, {"merged-spellings"})


def test_a_tables_classes_reach_users_functions_as_written():
    assert load("a,y\n1,-1\n2,1\n").stored_label.values == (-1, 1)
