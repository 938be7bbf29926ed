import numpy as np
import pandas as pd
import pytest

from fedcmi_flwr.data.labels import encode_labels
from fedcmi_flwr.data.tables import table as table_files
from fedcmi_flwr.data.tables.reader import read_table
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

CLEAN = """client,age,town,smokes,y
007,31.5,Zürich,True,yes
007,40.1,Bern,False,no
7,-2,Bern,False,no
B,1e2,Zürich,True,yes
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **keys):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path) if name.endswith(".parquet") else content.to_csv(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, DataKeys(**keys))

    return read


def test_a_clean_table(read):
    dataset = read(CLEAN)
    assert dataset.features == ("age", "town=Bern", "town=Zürich", "smokes=false", "smokes=true")
    expected = [[31.5, 0, 1, 0, 1], [40.1, 1, 0, 1, 0], [-2, 1, 0, 1, 0], [100, 0, 1, 0, 1]]
    np.testing.assert_array_equal(dataset.x, np.float32(expected), strict=True)
    assert (dataset.classes, dataset.y.tolist()) == (("no", "yes"), [1, 0, 0, 1])
    assert dataset.client.tolist() == ["007", "007", "7", "B"]
    assert dataset.warnings == ()


SAVED_OTHERWISE = {
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {"name": "TABLE.TSV"}),
    "bom and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "empty rows": ("\n,,,,\n" + CLEAN.replace("\n", "\n\n , ,,,\n"), {}),
    "spaces": (CLEAN.replace(",", " , "), {"name": "table.txt"}),
    "quotes": (CLEAN.replace("Bern", ' "Bern"'), {}),
    "trailing separators": (CLEAN.replace("\n", ",,\n"), {}),
    "letter case": (CLEAN.replace("client,age", "Client,AGE").replace(",y\n", ",Y\n"), {}),
    "spreadsheet booleans": (CLEAN.replace("True", "TRUE").replace("False", "FALSE"), {}),
    "combining accent": (CLEAN.replace("ü", "u\u0308", 1), {}),
    "decimal comma": (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
    "title": ("Survey, 2024\n\n" + CLEAN.replace(",", ";"), {"header_row": 3}),
    "windows-1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "blanks between": (CLEAN.replace(",", " "), {"separator": " "}),
}


@pytest.mark.parametrize(("content", "keys"), SAVED_OTHERWISE.values(), ids=SAVED_OTHERWISE)
def test_how_a_table_was_saved_does_not_matter(read, content, keys):
    assert read(content, **keys).hash == read(CLEAN).hash


@pytest.mark.parametrize("name", ["table.parquet", "table.csv"])
def test_a_saved_frame_equals_the_clean_table(read, name):
    columns = {
        "client": ["007", "007", "7", "B"],
        "age": np.float32([31.5, 40.1, -2, 100]),
        "town": pd.Categorical(["Zürich", "Bern", "Bern", "Zürich"], ["Zürich", "Chur", "Bern"]),
        "smokes": [True, False, False, True],
        "y": ["yes", "no", "no", "yes"],
    }
    assert read(pd.DataFrame(columns, index=[9, 3, 5, 1]), name).hash == read(CLEAN).hash


REFUSED = [
    (CLEAN.replace(",", "\t").replace(".", ","), {}, "row 2: '31,5'.*data.decimal = \",\""),
    (CLEAN, {"decimal": ","}, "row 2: '31.5'.*decimal point"),
    ("Survey,of,May,2024\n" + CLEAN, {}, "row 1 is a title, set data.header_row"),
    ("Survey,,,,\n" + CLEAN, {"label": "sick"}, "row 1 is a title, set data.header_row"),
    (CLEAN.replace("town", "Age"), {}, "2 columns named 'age'"),
    (CLEAN.replace("-2,", ""), {}, "row 4 has 4 cells.*data.separator"),
    (CLEAN.replace("-2,", "-2,5,"), {}, "row 4 has 6 cells"),
    (CLEAN.replace("Bern", '"Bern', 1), {}, "row 3.*quotes"),
    (CLEAN.encode("cp1252"), {}, "data.encoding"),
    (CLEAN.replace("ü", "u").encode("utf-16-le"), {}, "data.encoding"),
    (CLEAN, {"encoding": "klingon"}, "not a text encoding"),
    (CLEAN.replace(",", " "), {}, "data.separator"),
    (CLEAN.replace("\n7,-2", "\n\n7,two"), {}, "'age', row 5: 'two'.*data.categories"),
    (CLEAN.replace("-2", "inf"), {}, "'age', row 4: 'inf'"),
    (CLEAN.replace("-2", "1e39"), {}, "'age', row 4.*too large"),
    (CLEAN.replace("-2", ""), {}, "'age', row 4: the value is missing"),
    (CLEAN.replace("Bern", "NA"), {}, r"'town', row 3: the value is missing \(2 in"),
    (CLEAN.replace("\nB,", "\n,"), {}, "'client', row 5: the value is missing"),
    (CLEAN.replace(",no\n", ",\n", 1), {}, "'y', row 3: the value is missing.*data.label"),
    (CLEAN.replace(",no", ",yes"), {}, "constant.*data.label"),
    (CLEAN.replace(",y\n", ",sick\n"), {}, "data.label.*'sick'"),
    (CLEAN.replace("smokes", "label"), {}, "choose one with data.label"),
    (CLEAN, {"ignore": ["twon"]}, "'twon', which data.ignore names"),
    (CLEAN, {"features": ["y", "client"]}, "no feature left"),
    (CLEAN, {"categories": {"town": ["Bern"]}}, "'Zürich', which data.categories does not"),
    ("a,y\n5%,0\n7%,1\n", {}, "'5%' is not a plain"),
    ("a,y\n" + "".join(f"id{i},{i % 2}\n" for i in range(150)), {}, "150 distinct.*data.ignore"),
    ("a,y\n", {}, "no records"),
    ("", {}, "empty"),
    (CLEAN, {"name": "table.parquet"}, "not a Parquet file"),
]


@pytest.mark.parametrize(("content", "keys", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_refusal_names_the_cause(read, content, keys, message):
    with pytest.raises(InputError, match=message):
        read(content, **keys)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, np.nan], "row 2: the value is missing"),
        (pd.array([1, None]), "row 2: the value is missing"),
        (np.float32([1, np.inf]), "row 2"),
        (["a", None], "row 2: the value is missing"),
        ([None, None], "row 1: the value is missing"),
        ([[1], [2]], "holds list.*data.ignore"),
    ],
)
def test_a_bad_parquet_column_is_named(read, values, message):
    with pytest.raises(InputError, match=f"'a'.*{message}"):
        read(pd.DataFrame({"a": values, "y": [0, 1]}), "table.parquet")


def test_columns_are_chosen_by_name(read):
    dataset = read(CLEAN, label="AGE", client="Town", features=["y", "smokes", "age", "town"])
    assert dataset.features == ("y=no", "y=yes", "smokes=false", "smokes=true")
    assert (dataset.label, dataset.classes, dataset.y.shape) == ("age", None, (4, 1))
    assert dataset.client[0] == "Zürich"
    assert read("a,b,label\n1,,0\n2,,1\n", ignore=["B"]).client is None


def test_declared_categories_fix_the_columns(read):
    categories = {"Zone": [3, 2, 1], "land": ["NA", "ZA"]}
    dataset = read("zone,land,y\n1.0,NA,0\n3,NA,1\n", categories=categories)
    assert dataset.features == ("zone=3", "zone=2", "zone=1", "land=NA", "land=ZA")
    assert dataset.x.tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 1, 0]]


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_CELLS", 19)
    with pytest.raises(InputError, match=r"one-hot encoded.*25 cells"):
        read("a,y\np,0\nq,1\nr,0\ns,1\nt,0\n")
    with pytest.raises(InputError, match="25 cells"):
        read(CLEAN)
    with pytest.raises(InputError, match="20 cells"):
        read(pd.DataFrame({"a": range(10), "y": 1}), "table.parquet")
    monkeypatch.setattr(table_files, "MAX_BYTES", 50)
    with pytest.raises(InputError, match="bytes, past the limit"):
        read(CLEAN)


@pytest.mark.parametrize("regression", [False, True])
def test_suspect_columns_are_warned_of(read, regression):
    rng = np.random.default_rng(0)
    client, y = rng.integers(6, size=60), rng.normal(size=60) if regression else np.arange(60) % 3
    columns = {
        "client": client,
        "y": y,
        "honest": y + rng.normal(size=60),
        "client_mean": rng.normal(size=6)[client],
        "id": rng.permutation(60) + 100,
        "leak": 3 * y + 1,
        "site": [f"s{number}" for number in client],
        "sex": rng.choice(["f", "m", "M"], 60),
    }
    expected = ["no name", "'id' looks like a row", "'leak' looks like a copy of the label"]
    expected += ["'site' looks like a copy of the client", "both 'M' and 'm'"]
    for part, warning in zip(expected, read(pd.DataFrame(columns)).warnings, strict=True):
        assert part in warning


@pytest.mark.parametrize(
    ("values", "keys", "y", "classes"),
    [
        ([10.0, 2.0, 10.0], {}, [1, 0, 1], ("2", "10")),
        ([[True], [False]], {}, [1, 0], ("false", "true")),
        ([b"b", b"a"], {}, [1, 0], ("a", "b")),
        ([3, 3], {"classes": [5, 3]}, [1, 1], ("5", "3")),
        ([0.5, 1.0], {"task": "classes"}, [0, 1], ("0.5", "1")),
        ([0.5, 1.0], {}, [[0.5], [1]], None),
        ([1, 2], {"task": "regression"}, [[1], [2]], None),
        ([[1, 2], [3, 4]], {}, [[1, 2], [3, 4]], None),
        ([*range(100)] * 2, {}, [*range(100)] * 2, tuple(map(str, range(100)))),
    ],
)
def test_labels(values, keys, y, classes):
    encoded, found = encode_labels(np.array(values), DataKeys(**keys), "y")
    assert (encoded.tolist(), found) == (y, classes)
    assert encoded.dtype == (np.int64 if classes else np.float32)


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        ([1, 1], {}, "constant.*data.classes"),
        ([0.5, 0.5], {}, "constant.*data.label"),
        ([1, np.nan], {}, "missing.*index 1"),
        (["a", None], {}, "missing.*index 1"),
        ([1, 2], {"classes": [0, 1]}, "'2', which data.classes"),
        (["a", "b"], {"task": "regression"}, "needs numbers"),
        ([[1, 1], [1, 0]], {"task": "classes"}, "not one-hot"),
        (range(500), {}, "500 distinct.*data.task"),
        ([*range(18, 90)] * 9, {}, "72 distinct.*data.task"),
    ],
)
def test_unusable_labels(values, keys, message):
    with pytest.raises(InputError, match=f"here.*{message}"):
        encode_labels(np.array(values), DataKeys(**keys), "here")


def test_a_row_may_be_longer_than_one_cell_may(tmp_path):
    names = [f"a_rather_long_name_{column:05d}" for column in range(6000)]
    rows = [",".join([*names, "y"]), "1," * 6000 + "0", "2," * 6000 + "1"]
    (tmp_path / "wide.csv").write_text("\n".join(rows))
    assert read_table(tmp_path / "wide.csv", DataKeys()).x.shape == (2, 6000)


def test_labels_that_differ_only_in_case_get_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n4,Yes\n1,yes\n3,No\n")
    assert any(
        "'Yes' and 'yes'" in text for text in read_table(tmp_path / "t.csv", DataKeys()).warnings
    )
