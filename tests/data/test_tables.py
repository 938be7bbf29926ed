"""However a table was saved, it gives the same records, or a refusal that names the remedy."""

import gzip
import io
import json
from datetime import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlwt
from openpyxl import Workbook
from reading import asked, given, load

from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers import machine
from fedcmi_flwr.study.data_keys import DataKeys

NAMES = ["client", "age", "dose", "town", "smokes", "y"]
RECORDS = [
    ["007", 31.5, 0, "Zürich", True, "yes"],
    ["007", 40.1, 7, "Bern", False, "no"],
    [7, -2, 2, "Bern", False, "no"],
    ["B", 1200, 4, "Zürich", True, "yes"],
]
UNITS, TOTALS = ["", "years", "mg", "", "", ""], ["Total", 1269.6, 13, "", "", ""]
FRAME = pd.DataFrame(RECORDS, columns=NAMES).astype({"client": str})


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def workbook(*sheets, merged=()):
    book = Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(content := io.BytesIO())
    return content.getvalue()


def old_workbook():
    book = xlwt.Workbook()
    sheet = book.add_sheet("Patients")
    sheet.write_merge(1, 2, 0, 0, "007")
    for row, cells in enumerate([NAMES, *RECORDS]):
        for column, cell in enumerate(cells):
            if cell != "007":
                sheet.write(row, column, cell)
    book.save(content := io.BytesIO())
    return content.getvalue()


CLEAN = text([NAMES, *RECORDS])
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LINES = "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in RECORDS)
ROW_NAMES = text([NAMES, *([f'"{row}"', *record] for row, record in enumerate(RECORDS))])
TYPED = FRAME.astype({"age": np.float32, "dose": "Int8"}).set_axis([9, 3, 5, 1])
TYPED["town"] = pd.Categorical(TYPED.town, ["Zürich", "Chur", "Bern"])
XLSX = {"name": "t.xlsx"}


def test_a_clean_table():
    dataset = load(CLEAN)
    features = ("age", "dose", "town=Bern", "town=Zürich", "smokes=false", "smokes=true")
    assert dataset.features == features
    expected = [[31.5, 0, 0, 1], [40.1, 7, 1, 0], [-2, 2, 1, 0], [1200, 4, 0, 1]]
    np.testing.assert_array_equal(dataset.x[:, :4], np.float32(expected), strict=True)
    assert (dataset.classes, dataset.y.tolist()) == (("no", "yes"), [1, 0, 0, 1])
    assert dataset.client.tolist() == ["007", "007", "7", "B"]
    assert ["age", "feature", "number", "0", "-2", "to", "1200"] in map(str.split, dataset.summary)


SAME = {
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {"name": "T.DAT"}),
    "blanks": (CLEAN.replace(",", " "), {"separator": " "}),
    "aligned": (CLEAN.replace(",", "   "), {"read": {"sep": r"\s+"}}),
    "comments": (CLEAN.replace("\nB", "\n# late, by post\nB"), {"read": {"comment": "#"}}),
    "single quotes": (CLEAN.replace("Bern", "'Bern'"), {"read": {"quotechar": "'"}}),
    "bom and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "cr": (CLEAN.replace("\n", "\r"), {}),
    "empty rows": ("\n,,,,\n" + CLEAN.replace("\n", "\n\n , ,,,\n"), {}),
    "spaces": (CLEAN.replace(",", " , "), {"name": "t.txt"}),
    "quotes": (CLEAN.replace("Bern", ' "Bern"'), {}),
    "trailing separators": (CLEAN.replace("\n", ",,\n"), {}),
    "letter case": (CLEAN.replace("client,age", "Client,AGE").replace(",y\n", ",Y\n"), {}),
    "spreadsheet booleans": (CLEAN.replace("True", "TRUE").replace("False", "FALSE"), {}),
    "exponent": (CLEAN.replace("1200", "1.2e3"), {}),
    "decimal commas": (SEMICOLONS, {}),
    "decimal commas between tabs": (SEMICOLONS.replace(";", "\t"), {}),
    "thousands by a comma": (CLEAN.replace("1200", '"1,200"'), {}),
    "thousands by a point": (SEMICOLONS.replace("1200", "1.200"), {}),
    "windows-1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"read": {"encoding": "utf-16"}}),
    ".csv.gz": (gzip.compress(CLEAN.encode()), {"name": "t.csv.gz"}),
    ".gz": (gzip.compress(CLEAN.encode()), {"name": "t.gz"}),
    ".jsonl": (LINES + "\n", {"name": "t.jsonl"}),
    ".jsonl.gz": (gzip.compress(LINES.encode()), {"name": "t.jsonl.gz"}),
    ".parquet": (TYPED, {"name": "t.parquet"}),
    "named index": (TYPED.set_index("client"), {"name": "t.parquet"}),
    "saved index": (TYPED.to_csv(), {}),
    ".xlsx": (workbook([["Survey"], [], NAMES, *RECORDS]), XLSX),
    "merged": (workbook([["Survey"], NAMES, *RECORDS], merged=["A1:F1", "A3:A4", "D4:D5"]), XLSX),
    ".xls": (old_workbook(), {"name": "t.xls"}),
    "sheet": (workbook([["Notes"]], [NAMES, *RECORDS]), XLSX | {"sheet": "Sheet2"}),
    "sep=": ("sep=:\r\n" + CLEAN.replace(",", ":"), {}),
    "sep= as row 1": ("sep=;\n" + SEMICOLONS, {"header_row": 2}),
    "title": ("Survey, 2024\nby post,,,,\n\n" + CLEAN, {}),
    "long title": ("A survey, by post, in May, of 2024, at home\n" + CLEAN, {"header_row": 2}),
    "no header": (text(RECORDS), {"columns": NAMES}),
    "other names": (text([list("abcdef"), *RECORDS]), {"columns": NAMES, "header_row": 1}),
    "names twice": (CLEAN, {"columns": NAMES}),
    "row names": (ROW_NAMES, {}),
    "row names and a footnote": (ROW_NAMES + "Source: post\n", {"skip_rows": [-1]}),
    "footnote": (CLEAN + "Source: post\n", {"skip_rows": [6]}),
    "two footnotes": (CLEAN + "Source: post\na,b,c,d,e,f,g\n\n", {"skip_rows": [-1, -2, -99]}),
}


@pytest.mark.parametrize(("content", "keys"), SAME.values(), ids=SAME)
def test_how_a_table_was_saved_does_not_matter(content, keys):
    dataset = load(content, **keys)
    assert (dataset.hash, dataset.warnings) == (load(CLEAN).hash, ())


def test_a_dataframe_gives_what_its_csv_gives_and_is_left_alone():
    frame = TYPED.assign(band=pd.cut(TYPED.age, [-5, 35, 2000]), day=pd.Timestamp("2024-01-02"))
    frame.insert(0, "rare", pd.arrays.SparseArray([0, 0, 1.5, 0], fill_value=0))
    before = frame.copy()
    dataset, saved = given(frame), load(frame)
    assert (dataset.hash, dataset.features) == (saved.hash, saved.features)
    assert dataset.features[-3:] == ("band=(-5, 35]", "band=(35, 2000]", "day=2024-01-02")
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.sav", pyreadstat.write_sav),
        ("t.dta", pyreadstat.write_dta),
        ("t.xpt", pyreadstat.write_xport),
    ],
)
def test_files_of_statistics_packages(name, write):
    write(FRAME.astype({"smokes": str}), name)
    assert load_dataset(DataKeys(source=name)).hash == load(CLEAN).hash


@pytest.mark.parametrize("name", ["t.sav", "t.dta"])
def test_numbers_are_categories_only_where_all_have_a_label(name):
    frame = pd.DataFrame({"sex": [1, 2, 9, 1], "mood": [1, 3, 5, 4], "y": [0, 1, 0, 1]})
    labels = {"sex": {1: "f", 2: "m", 9: "refused"}, "mood": {1: "low", 5: "high"}}
    write = pyreadstat.write_sav if name == "t.sav" else pyreadstat.write_dta
    write(frame, name, variable_value_labels=labels)
    dataset = load_dataset(DataKeys(source=name, missing="mean", missing_values={"sex": [9]}))
    assert dataset.features == ("sex=f", "sex=m", "mood")
    assert dataset.x.tolist() == [[1, 0, 1], [0, 1, 3], [0, 0, 5], [1, 0, 4]]


DOUBTFUL = {
    "units and totals": (text([NAMES, UNITS, *RECORDS, TOTALS]), {}, {"skip_rows": [2, -1]}),
    "sheets": (workbook([NAMES, *RECORDS], [["a"], [1]]), XLSX, {"sheet": "Sheet1"}),
    "quoted commas": (
        CLEAN.replace("31.5", '"31,5"').replace("40.1", '"40,1"'),
        {},
        {"decimal": ","},
    ),
    "unnamed": (
        CLEAN.replace("\n", ",1.5\n").replace("y,1.5", "y,"),
        {},
        {"ignore": ["Unnamed: 6"]},
    ),
}


@pytest.mark.parametrize(("content", "keys", "answer"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_the_suggested_answer_gives_the_clean_table(content, keys, answer):
    assert asked(load, content, **keys).suggestion == answer
    assert load(content, **keys, **answer).hash == load(CLEAN).hash


REFUSED = [
    (CLEAN, {"decimal": ","}, "row 2.*'31.5'.*data.decimal"),
    ("Survey,of,May,2024,by post\n" + CLEAN, {}, "data.header_row"),
    ("Survey,,,,\n" + CLEAN, {"label": "sick"}, "data.header_row"),
    (CLEAN.replace("town", "Age"), {}, "'age'.*data.columns"),
    (CLEAN.replace("-2,", ""), {"missing": "mean"}, "row 4.*data.separator"),
    (CLEAN.replace("-2,", ""), {"missing": "mean", "read": {"comment": "#"}}, "3.*data.skip_rows"),
    (CLEAN.replace("-2,", "-2,5,"), {}, "row 4.*data.skip_rows"),
    (CLEAN.replace("31.5", "31,5"), {"read": {"comment": "#"}}, "data.read"),
    (text([NAMES, *([*record, 1] for record in RECORDS)]), {}, "row 2.*data.skip_rows"),
    ("a,y\n0.25,1,3\n0.75,0,4\n", {}, "row 2.*data.skip_rows"),
    (CLEAN + "a\nb\n", {"skip_rows": [-1]}, "row 6.*data.skip_rows"),
    (text(RECORDS), {}, "data.columns"),
    (text(RECORDS), {"columns": NAMES[1:]}, "row 1.*data.columns"),
    (CLEAN.replace("Bern", '"Bern', 1), {}, "row 3.*quoting = 3"),
    (CLEAN.encode("cp1252"), {}, "data.encoding"),
    (CLEAN.replace("ü", "u").encode("utf-16-le"), {}, "data.encoding"),
    (CLEAN, {"encoding": "klingon"}, "data.encoding"),
    (CLEAN, {"read": {"quotng": 3}}, "data.read.*quotng"),
    (CLEAN.replace(",", " "), {}, "data.separator"),
    (CLEAN.replace("\n7,-2", "\n\n7,two"), {}, "(?s)row 5.*'age'.*'two'.*data.categories"),
    (CLEAN.replace("-2", "inf"), {}, "row 4.*'age'.*'inf'"),
    (CLEAN.replace("-2", "1e39"), {}, "row 4.*'age'.*'1e39'"),
    ("a,b,y\n5%,1,0\n7%,2,1\n", {}, "row 2.*'5%'"),
    ("a;b;y\n1,5;1.25;0\n2,5;7;1\n", {}, "row 2.*'1,5'"),
    (CLEAN.replace(",no", ",yes"), {}, "data.label.*data.classes"),
    ("a,b,sick\n1,2,n\n3,4,y\n5,6,n\n", {}, "data.label.*'sick'"),
    (CLEAN.replace("smokes", "label"), {}, "data.label"),
    (CLEAN, {"ignore": ["twon"]}, "'twon'.*data.ignore"),
    (CLEAN, {"features": ["y", "client"]}, "data.features"),
    (CLEAN, {"categories": {"town": ["Bern"]}}, "'Zürich'.*data.categories"),
    (CLEAN, {"label": ["town"], "task": "multi-label"}, "'Bern'.*data.label"),
    ("a,y\n", {}, "t.csv"),
    ("", {}, "t.csv"),
    ("", {"name": "t.jsonl"}, "t.jsonl"),
    (LINES + "[1]\n", {"name": "t.jsonl"}, "t.jsonl"),
    (LINES.replace("31.5", "[31.5]"), {"name": "t.jsonl"}, "'age'.*data.ignore"),
    (FRAME.assign(age=[[1]] * 4), {"name": "t.parquet"}, "'age'.*data.ignore"),
    (FRAME.assign(age=np.float32([1, np.inf, 2, 3])), {"name": "t.parquet"}, "row 2.*'age'"),
    (gzip.compress(CLEAN.encode())[:-9], {"name": "t.csv.gz"}, "t.csv.gz"),
    (workbook([NAMES]), XLSX | {"sheet": "Data"}, "data.sheet"),
    *((CLEAN, {"name": f"t.{end}"}, "data.source") for end in ("csv.gz", "tar.gz", "xlsx", "xls")),
    *(
        (CLEAN, {"name": f"t.{end}"}, "data.source")
        for end in ("parquet", "sav", "dta", "sas7bdat")
    ),
]


@pytest.mark.parametrize(("content", "keys", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_refusal_names_the_place_and_the_key(content, keys, message):
    with pytest.raises(InputError, match=message):
        load(content, **keys)


@pytest.mark.parametrize(
    ("content", "by_point", "by_comma"),
    [
        ('a,y\n"8,192",0\n950,1\n', [8192, 950], [8.192, 950]),
        ("a;y\n8,192;0\n12,500;1\n", [8192, 12500], [8.192, 12.5]),
        ("a;y\n2.587;0\n413;1\n", [2.587, 413], [2587, 413]),
    ],
)
def test_a_mark_that_may_part_thousands_is_a_question(content, by_point, by_comma):
    assert "decimal" in asked(load, content).suggestion
    assert load(content, decimal=".").unscaled["a"].tolist() == by_point
    assert load(content, read={"thousands": ","}).unscaled["a"].tolist() == by_point
    assert load(content, decimal=",").unscaled["a"].tolist() == by_comma


def test_categories_keep_their_spelling_beside_decimal_commas():
    dataset = load("a;b;y\n0,5;1 200;0\n1,5;low;1\n2;high;1\n")
    assert dataset.features == ("a", "b=1 200", "b=high", "b=low")


def test_other_numbers_show_which_mark_is_decimal():
    assert load("a;b;y\n2.587;0.5;0\n413;1;1\n").unscaled["a"].tolist() == [2.587, 413]
    assert load("a,y\n2.587,0\n413,1\n").unscaled["a"].tolist() == [2.587, 413]
    assert load("a;b;y\n2,587;0,5;0\n4,130;1;1\n").unscaled["a"].tolist() == [2.587, 4.13]
    assert "decimal" in asked(load, "a;b;y\n8,192;0,5;0\n950;1;1\n").suggestion
    answers = load("a;answers;y\n1.5;1,2;0\n2;1,3;1\n", categories={"answers": ["1,2", "1,3"]})
    assert answers.x.tolist() == [[1.5, 1, 0], [2, 0, 1]]


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("last", [3, 8])
@pytest.mark.parametrize("order", [1, -1])
def test_a_quote_that_swallows_rows_is_a_question(separator, last, order):
    rows = [["t", "y"], *([f"text {n}", n % 2] for n in range(12))]
    rows[2][0], rows[last][0] = '"Great film', 'a fine end"'
    content = text([row[::order] for row in rows], separator)
    assert len(load(content, text="t", **asked(load, content, text="t").suggestion).y) == 12


def test_a_text_of_several_lines_is_one_record():
    content = 'y,t\n0,"Speak,\nspeak, I say"\n1,"Ay,--\n\'Go,\' he said"\n0,"1,000"\n'
    assert load(content, text="t").y.tolist() == [0, 1, 0]


def test_a_last_row_that_may_be_a_total():
    sums = text([["a", "y"], *([n, n % 2] for n in range(12)), [66, 1]])
    for content, records in ((sums, 13), ("a,loss,y\n1,none,0\n5,part,1\n2,total,1\n", 3)):
        assert asked(load, content).suggestion == {"skip_rows": [-1]}
        assert len(load(content, skip_rows=[]).y) == records


def test_a_workbooks_dates_read_as_in_a_csv():
    rows = [["day", "y"], [datetime(2024, 1, 2), 0], [datetime(2024, 1, 3), 1]]
    assert load(workbook(rows), **XLSX).features == ("day=2024-01-02", "day=2024-01-03")


def test_a_key_that_only_later_lines_have_is_missing_before():
    lines = '{"y": 0, "more": {}}\n{"a": 4, "y": 1}\n{"a": "?", "y": 1}\n{"y": 0, "a": 2.5}\n'
    assert load(lines, "t.jsonl", missing="drop", ignore=["more"]).x.tolist() == [[4], [2.5]]


def test_columns_are_chosen_by_name():
    dataset = load(CLEAN, label="AGE", client="Town", features=["y", "smokes", "age", "town"])
    assert dataset.features == ("y=no", "y=yes", "smokes=false", "smokes=true")
    assert (dataset.label, dataset.classes, dataset.y.shape) == ("age", None, (4, 1))
    assert dataset.client[0] == "Zürich"
    assert load("a,b,label\n1,,0\n2,,1\n", ignore=["B"]).client is None


def test_declared_categories_fix_the_columns():
    categories = {"Zone": [3, 2, 1], "land": ["NA", "ZA"]}
    dataset = load("zone,land,y\n1.0,NA,0\n03,NA,1\n", categories=categories)
    assert dataset.features == ("zone=3", "zone=2", "zone=1", "land=NA", "land=ZA")
    assert dataset.x.tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 1, 0]]


def test_a_categorical_holds_categories():
    frame = pd.DataFrame({"zone": [10, 2, 3], "y": [5, 20, 7]}).astype("category")
    for dataset in (given(frame), load(frame, "t.parquet")):
        assert dataset.features == ("zone=2", "zone=3", "zone=10")
        assert dataset.classes == ("5", "7", "20")
    assert given(frame, quantities=["zone"]).x.tolist() == [[10], [2], [3]]


def test_a_text_may_have_several_labels():
    frame = pd.DataFrame({"t": ["ab", "b"], "rude": [True, False], "spam": ["Yes", "yes"]})
    keys = {"text": "t", "label": ["rude", "spam"], "task": "multi-label"}
    assert given(frame, **keys).y.tolist() == load(frame, **keys).y.tolist() == [[1, 1], [0, 1]]


def test_a_row_may_be_longer_than_one_cell_may():
    names = [f"{column:03}".ljust(700, "a") for column in range(200)]
    assert load(text([[*names, "y"], [1] * 200 + [0], [2] * 200 + [1]])).x.shape == (2, 200)


def test_the_only_limit_is_memory(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 2**27)
    content = gzip.compress(b"a,y\n" + b"1,0\n2,1\n" * 2**21)
    with pytest.raises(InputError, match="memory"):
        load(content, "t.csv.gz")
