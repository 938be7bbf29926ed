"""Where two readings would change the result, a study asks, and asks once."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from reading import asked, codes, given, load

RECORDS = 200
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=RECORDS)
NOISE = RNG.normal(size=RECORDS).round(2)
BASE = pd.DataFrame({"y": Y, "b": RNG.normal(size=RECORDS)})
DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(50, size=RECORDS) * 7, "D")
SPREAD = np.arange(RECORDS) * 7 % 300 + 120


def marked(values, code, count=6):
    return [code] * count + list(values[count:])


@pytest.mark.parametrize(
    ("values", "marks"),
    [
        (marked(NOISE, -999), [-999]),
        (marked(NOISE, -200), [-200]),
        (marked(NOISE, 9999.9, 1), [9999.9]),
        (marked(marked(NOISE, 999, 9), -999), [-999, 999]),
        (marked(marked(SPREAD, 9998, 9), 9999), [9999, 9998]),
        (marked(RNG.integers(18, 70, RECORDS), 99), [99]),
        (marked(RNG.integers(18, 70, RECORDS), -1), [-1]),
        (marked(RNG.integers(1, 6, RECORDS), 9), [9]),
        (marked(RNG.integers(9000, size=RECORDS), -99), [-99]),
        (marked(marked(SPREAD, -1, 9), -9), [-9, -1]),
        (marked(SPREAD, -99, 1), [-99]),
        (marked(120 + 15 * NOISE, 0), [0]),
    ],
)
def test_a_code_for_missing_values(values, marks):
    frame = BASE.assign(a=values)
    answer = asked(load, frame).suggestion
    assert answer == {"missing_values": {"a": marks}}
    np.testing.assert_array_equal(np.isnan(load(frame, **answer).x[:, 1]), frame.a.isin(marks))
    np.testing.assert_array_equal(load(frame, quantities=["a"]).unscaled["a"], values)


def test_a_placeholder_among_numbers_is_no_category():
    frame = BASE.assign(a=marked(RNG.integers(3, size=RECORDS), ".", 150))
    assert asked(load, frame).suggestion["missing_values"] == {"a": ["."]}


def test_an_answer_adds_its_mark_to_one_column_only():
    frame = BASE.assign(a=marked(RNG.integers(1, 6, RECORDS), 9), c=marked(SPREAD % 20, -99))
    keys = {"missing": "mean", "missing_values": [-99]}
    dataset = load(frame, **keys | asked(load, frame, **keys).suggestion)
    assert np.isnan(dataset.x).sum(axis=0).tolist() == [0, 6, 6]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", [f"{n:05}" for n in RNG.integers(40, size=RECORDS) * 700]),
        ("a", RNG.choice(900_000, RECORDS, replace=False) + 100_000),
        ("a", np.cumsum(RNG.integers(1, 4, RECORDS))),
        ("a", DAYS.strftime("%Y%m%d")),
        ("a", DAYS.strftime("%d/%m/%Y")),
        ("a", (DAYS - DAYS[0]).astype(str) + " 00:00:00"),
        ("a", [f"P{n}" for n in range(RECORDS)]),
        ("a", [None] * RECORDS),
        ("PatientID", RNG.integers(30, size=RECORDS)),
        ("zip_code", RNG.integers(30, size=RECORDS) + 10_000),
    ],
)
def test_ids_and_dates_are_not_taken_for_measurements(name, values):
    frame = BASE.assign(**{name: values})
    (question,) = asked(load, frame).questions
    assert question.answers[0] == {"ignore": [name]}
    for answer in question.answers[:2] if any(values) else ():
        assert load(frame, **answer).features[0] == "b"


@pytest.mark.parametrize("values", [np.arange(RECORDS), RNG.permutation(RECORDS) + 100])
def test_a_column_that_counts_the_rows_is_no_feature(values):
    frame = BASE.assign(n=values)
    assert load(frame).hash == load(BASE).hash
    assert ["n", "left", "out"] in [line.split()[:3] for line in load(frame).summary]
    assert load(frame, quantities=["n"]).features == ("b", "n")


@pytest.mark.parametrize(
    "columns",
    [
        {
            "a": np.array([["never", "seldom"], ["often", "always"]])[
                Y, RNG.integers(2, size=RECORDS)
            ]
        },
        {"a": np.array([[0, 2], [1, 3]])[Y, RNG.integers(2, size=RECORDS)]},
        {"a": marked(3 * Y, 3 - 3 * Y[0], 1)},
        {"a": NOISE, "y": NOISE > 0.3},
        {"a": 3 * NOISE + 1, "y": NOISE},
        {"a": np.exp(NOISE), "y": NOISE},
    ],
)
def test_a_feature_that_gives_the_label_away(columns):
    frame = BASE.assign(**columns)
    assert asked(load, frame).suggestion == {"ignore": ["a"]}
    assert codes(load(frame, features=["a", "b"])) == ["column-gives-label"]


def test_ordinary_columns_are_no_question():
    ordinary = BASE.assign(
        percent=RNG.integers(100, size=RECORDS),
        digit=RNG.integers(10, size=RECORDS),
        sign=RNG.integers(-1, 2, RECORDS),
        price=RNG.choice([4.99, 9.99, 7.5, 8.0], RECORDS),
        income=RNG.choice(200_000, RECORDS, replace=False) + 9000,
        paid=RNG.integers(30, size=RECORDS),
        gains=marked(RNG.integers(500, 9000, RECORDS), 0, 150),
        state=[f"{'abcde'[n % 5]}{'vwxyz'[n // 5]}" for n in RNG.integers(25, size=RECORDS)],
        celsius=np.arange(RECORDS) % 40 - 9,
        strong=3 * Y + NOISE,
    )
    assert load(ordinary).warnings == load(ordinary.sort_values("y")).warnings == ()


def test_all_doubts_are_asked_at_once_with_toml_that_settles_them():
    frame = BASE.assign(
        y=RNG.poisson(3, RECORDS),
        client=marked(RNG.choice(["north", "south"], RECORDS), "NA"),
        gaps=marked(NOISE, None),
        user_id=RNG.integers(50, size=RECORDS),
        unused=0,
        **{'dose "mg"': marked(NOISE[::-1], -999)},
    )
    frame = pd.concat([frame.assign(twice=2 * frame.y)] * 2)
    error = asked(load, frame, ignore=["unused"])
    assert len(error.questions) == 6
    lines = [line for line in str(error).splitlines() if line.startswith("data.")]
    dataset = load(frame, **tomllib.loads("\n".join(lines))["data"])
    assert (dataset.features, dataset.task) == (("b", "gaps", 'dose "mg"'), "regression")
    assert len(dataset.y) == RECORDS - 6


@pytest.mark.parametrize(
    ("names", "keys", "clients"),
    [
        (["1", "1.0", "2"], {}, 2),
        (["7", "007", "1.1", "1.10", "10"], {}, 5),
        (["north", "North", "NA"], {"missing_values": {"client": []}}, 2),
        (["north", "North"], {"text": "b"}, 1),
        (["all", "All", "1.0", *range(150)], {"text": "b"}, 152),
    ],
)
def test_which_names_are_one_client(names, keys, clients):
    dataset = load(BASE.assign(client=np.resize(names, RECORDS)), **keys)
    assert len(set(dataset.client)) == clients


def test_a_feature_that_only_names_the_client_gets_a_remark():
    site = RNG.integers(6, size=RECORDS)
    frame = BASE.assign(client=site, code=7 * site + 3, mean=NOISE[site])
    assert codes(load(frame)) == ["column-names-client"]


X, CLASSES = RNG.normal(size=(240, 5)).round(2), np.arange(240) % 3


def test_copies_are_a_question():
    images = RNG.integers(256, size=(240, 8, 8), dtype=np.uint8)
    images[::9] = 0
    frame = pd.DataFrame(X).assign(y=CLASSES, client=0)
    across_clients = pd.concat([frame, frame[:60].assign(client=1)])
    for data, records, distinct in (((images, CLASSES), 240, 214), (across_clients, 300, 240)):
        assert asked(given, data).suggestion == {"duplicates": "drop"}
        assert len(given(data, duplicates="drop").y) == distinct
        assert len(given(data, duplicates="keep").y) == records


def test_dropping_duplicates_keeps_each_first_record():
    rows, client = np.r_[:240, 7, 3, 3], np.arange(243) // 20
    dropped = given((X[rows], CLASSES[rows], client), duplicates="drop")
    assert dropped.hash == given((X, CLASSES, client[:240])).hash


def test_times_that_float32_would_merge_are_not_duplicates():
    frame = pd.DataFrame({"time": 1.7e9 + RNG.permutation(240) / 2, "y": CLASSES})
    assert len(load(frame, duplicates="drop").y) == 240


@pytest.mark.parametrize("columns", [1, 2, 4, 8, 12, 30])
@pytest.mark.parametrize("agreement", [0, 3])
@pytest.mark.parametrize("answers", [[0, 1], ["no", "yes"], [*"abcd"]])
def test_discrete_features_repeat_by_coincidence(columns, agreement, answers):
    rng = np.random.default_rng(columns)
    opinions = agreement * rng.normal(size=(2000, 1)) + rng.normal(size=(2000, columns))
    cuts = np.quantile(opinions, np.linspace(0, 1, len(answers) + 1)[1:-1])
    frame = pd.DataFrame(np.take(answers, np.digitize(opinions, cuts)))
    assert len(given(frame.assign(y=opinions.sum(axis=1) > 1)).y) == 2000
