import numpy as np
import pandas as pd
import pytest

from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.data.tables.reader import read_table
from fedcmi_flwr.study.data_keys import DataKeys

N = 200
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=N)
NOISE = RNG.normal(size=N).round(2)
DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(50, size=N) * 7, "D")


def marked(values, code, count=6):
    return [code] * count + list(values[count:])


@pytest.fixture
def warnings(tmp_path):
    def warnings(columns, **keys):
        pd.DataFrame({"y": Y, **columns}).to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", DataKeys(**keys)).warnings

    return warnings


SUSPECT = [
    ("a", marked(NOISE, -999), "-999 in 6 rows"),
    ("a", marked(NOISE, 9999.9, 1), "9999.9 in 1 rows"),
    ("a", marked(marked(NOISE, 999, 9), -999), "-999 in 6 rows"),
    ("a", marked(RNG.integers(18, 70, N), 99), "99 in 6 rows"),
    ("a", marked(RNG.integers(18, 70, N), -1), "-1 in 6 rows"),
    ("a", marked(RNG.integers(1, 6, N), 9), "9 in 6 rows"),
    ("a", marked(RNG.integers(9000, size=N), -99), "-99 in 6 rows"),
    ("a", marked(np.arange(N) * 7 % 300 + 120, -9), "-9 in 6 rows"),
    ("a", marked(marked(np.arange(N) * 7 % 300 + 120, -1, 9), -9), "-9 in 6 rows"),
    ("a", marked(np.arange(N) * 7 % 300 + 120, -99, 1), "-99 in 1 rows"),
    ("a", [f"{n:05}" for n in RNG.integers(40, size=N) * 700], "leading zeros"),
    ("a", RNG.choice(900_000, N, replace=False) + 100_000, "as an id has"),
    ("a", DAYS.strftime("%Y%m%d"), "dates written as"),
    ("PatientID", RNG.integers(30, size=N), "named like an id"),
    ("zip_code", RNG.integers(30, size=N) + 10_000, "named like an id"),
]


@pytest.mark.parametrize(("name", "values", "part"), SUSPECT, ids=[s[2] for s in SUSPECT])
def test_a_code_among_quantities_is_warned_of_until_a_key_settles_it(warnings, name, values, part):
    (warning,) = warnings({name: values})
    assert part in warning
    assert warnings({name: values}, quantities=[name]) == ()


def test_a_declared_mark_is_no_longer_a_suspect(warnings):
    assert warnings({"a": marked(NOISE, -999)}, missing="mean", missing_values=[-999]) == ()
    assert "'y' has -999" in warnings({"a": NOISE[::-1], "y": marked(NOISE, -999)})[0]


@pytest.mark.parametrize(
    ("values", "part"),
    [
        (DAYS.strftime("%d/%m/%Y"), "looks like dates"),
        ([f"SW{n} 2AB" for n in RNG.integers(50, size=N)], "ids or postcodes"),
        (marked(RNG.integers(3, size=N), ".", 150), "holds numbers and '.'"),
    ],
)
def test_codes_as_categories(warnings, values, part):
    (warning,) = warnings({"a": values})
    assert part in warning
    assert warnings({"a": values}, categories={"a": sorted(set(map(str, values)))}) == ()


@pytest.mark.parametrize(
    "columns",
    [
        {"a": np.array([["never", "seldom"], ["often", "always"]])[Y, RNG.integers(2, size=N)]},
        {"a": np.array([[0, 2], [1, 3]])[Y, RNG.integers(2, size=N)]},
        {"a": NOISE, "y": NOISE > 0.3},
    ],
)
def test_a_feature_that_determines_the_label(warnings, columns):
    (warning,) = warnings(columns)
    assert "'a' by itself determines the label" in warning


def test_a_client_spelled_in_two_ways(warnings):
    clients = marked(RNG.choice(["north", "south"], N), "North")
    (warning,) = warnings({"a": NOISE, "client": clients})
    assert "'North' and 'north' count as two clients" in warning


@pytest.mark.parametrize(
    ("names", "keys", "warns"),
    [
        (["1", "1.0"], {}, True),
        (["7", "007", "1.1", "1.10", "10"], {}, False),
        (["north", "North"], {"text": "a"}, True),
        (["all", "All", *range(150)], {"text": "a"}, False),
        (["1.0", *range(150)], {"text": "a"}, True),
    ],
)
def test_which_clients_are_twins(warnings, names, keys, warns):
    found = warnings({"a": NOISE, "client": np.resize(names, N)}, **keys)
    assert ["count as two clients" in warning for warning in found] == [True] * warns


def test_honest_columns_get_no_warning(warnings):
    honest = {
        "percent": RNG.integers(100, size=N),
        "digit": RNG.integers(10, size=N),
        "sign": RNG.integers(-1, 2, N),
        "price": RNG.choice([4.99, 9.99, 7.5, 8.0], N),
        "income": RNG.choice(200_000, N, replace=False) + 9000,
        "paid": RNG.integers(30, size=N),
        "state": [f"{'abcde'[n % 5]}{'vwxyz'[n // 5]}" for n in RNG.integers(25, size=N)],
        "celsius": np.arange(N) % 40 - 9,
        "strong": 3 * Y + NOISE,
    }
    assert warnings(honest) == ()
    assert (
        warnings({"a": np.tile(NOISE[:50] + np.arange(50) % 7, 4), "y": np.tile(Y[:50], 4)}) == ()
    )


SITE = np.arange(N) // 50


@pytest.fixture
def in_folder(tmp_path):
    def in_folder(columns, site=SITE, **keys):
        (folder := tmp_path / "sites").mkdir(exist_ok=True)
        for name, rows in pd.DataFrame({"y": Y, **columns}).groupby(site):
            rows.to_csv(folder / f"{name:02}.csv", index=False, sep=keys.get("separator", ","))
        return load_dataset(DataKeys(source=str(folder), **keys)).warnings

    return in_folder


@pytest.mark.parametrize(
    ("values", "site", "part"),
    [
        (SITE * 7 + 3, SITE, "a copy of the client column"),
        (np.where(SITE == 1, -999, NOISE), SITE, "-999 in 50 rows"),
        (np.where(np.arange(N) % 50 <= SITE, -999, NOISE), SITE, "-999 in 10 rows"),
        (3 * Y, np.arange(N) // 7, "a copy of the label"),
    ],
)
def test_a_folder_warns_as_one_table_does(warnings, in_folder, values, site, part):
    columns, keys = {"a": values, "b": NOISE[::-1]}, {"classes": [0, 1]}
    (warning,) = in_folder(columns, site, **keys)
    assert part in warning
    assert (warning,) == warnings({**columns, "client": site}, **keys)
    assert bool(in_folder(columns, site, quantities=["a"], **keys)) == ("copy" in part)


def test_what_only_a_file_shows_is_said_once(in_folder):
    (warning,) = in_folder({"a": np.arange(N) % 50, "b": NOISE})
    assert warning.startswith("In 00.csv: Column 'a' looks like a row number")


def test_a_client_spelled_otherwise_in_another_file(in_folder):
    clients = np.array(["1", "1.0", "2", "2"])[SITE]
    (warning,) = in_folder({"a": NOISE, "client": clients}, client="client")
    assert "'1' and '1.0' count as two clients" in warning


def test_thousands_in_one_file_and_hundreds_in_another(in_folder):
    sizes = np.arange(N) * 37 % 800 + 100
    values = [f"2.{size}" if site else str(size) for size, site in zip(sizes, SITE, strict=True)]
    (warning,) = in_folder({"a": values}, separator=";")
    assert "If that point parts thousands" in warning
