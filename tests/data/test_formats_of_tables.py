import gzip
import io
import json
from datetime import datetime

import pytest
from openpyxl import Workbook

from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.data.tables import json_lines, table
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

NAMES = ["client", "age", "dose", "town", "y"]
RECORDS = [
    ["007", 31.5, 1, "Zürich", "yes"],
    ["007", 40.1, 7, "Bern", "no"],
    [7, -2, 2, "Bern", "no"],
    ["B", 100, 4, "Zürich", "yes"],
]


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def workbook(*sheets):
    book = Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


CLEAN = text([NAMES, *RECORDS])
SEMICOLONS = text([NAMES, *RECORDS], ";").replace(".", ",")
LINES = "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in RECORDS)
UNITS, TOTALS = ["", "years", "mg", "", ""], ["Total", 169.6, 14, "", ""]


@pytest.fixture
def load(tmp_path):
    def load(content, name="t.csv", **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(DataKeys(source=str(tmp_path / name), **keys))

    return load


SAME = {
    ".data": (CLEAN, {"name": "t.data"}),
    ".dat": (text([NAMES, *RECORDS], "\t"), {"name": "t.DAT"}),
    ".csv.gz": (gzip.compress(CLEAN.encode()), {"name": "t.csv.gz"}),
    ".gz": (gzip.compress(CLEAN.encode()), {"name": "t.gz"}),
    ".jsonl": (LINES + "\n", {"name": "t.jsonl"}),
    ".jsonl.gz": (gzip.compress(LINES.encode()), {"name": "t.jsonl.gz"}),
    ".xlsx": (workbook([["Survey"], [], NAMES, *RECORDS]), {"name": "t.xlsx"}),
    "sheet": (workbook([["Notes"]], [NAMES, *RECORDS]), {"name": "t.xlsx", "sheet": "Sheet2"}),
    "sep=": ("sep=:\r\n" + text([NAMES, *RECORDS], ":"), {}),
    "sep= as row 1": ("sep=;\n" + SEMICOLONS, {"header_row": 2}),
    "decimal commas": (SEMICOLONS, {}),
    "title": ("Survey, 2024\nby post,,,,\n\n" + CLEAN, {}),
    "no header": (text(RECORDS), {"columns": NAMES}),
    "other names": (text([list("abcde"), *RECORDS]), {"columns": NAMES, "header_row": 1}),
    "names twice": (CLEAN, {"columns": NAMES}),
    "units and totals": (text([NAMES, UNITS, *RECORDS, TOTALS]), {"skip_rows": [2, -1]}),
    "footnote": (CLEAN + "Source: post\n", {"skip_rows": [6]}),
    "last footnote": (CLEAN + "Source: post\n\n", {"skip_rows": [-1]}),
    "two footnotes": (CLEAN + "Source: post\na,b,c,d,e,f\n", {"skip_rows": [-1, -2, -99]}),
}


@pytest.mark.parametrize(("content", "keys"), SAME.values(), ids=SAME)
def test_it_loads_as_the_clean_table_does(load, content, keys):
    own = load(content, **keys)
    assert (own.hash, own.warnings) == (load(CLEAN).hash, ())


@pytest.mark.parametrize(("end", "keys"), [("", {}), ("Source: post\n", {"skip_rows": [-1]})])
def test_row_names_are_left_out(load, end, keys):
    rows = [NAMES, *([f'"{row}"', *record] for row, record in enumerate(RECORDS))]
    own = load(text(rows) + end, **keys)
    assert own.hash == load(CLEAN).hash
    assert ["R's row names" in warning for warning in own.warnings] == [True]


REFUSED = [
    (text([NAMES, UNITS, *RECORDS]), {}, r"row 2 looks like a row of units.*skip_rows = \[2\]"),
    (text([NAMES, *RECORDS, TOTALS]), {"missing": "mean"}, "row 6 looks like a row of totals"),
    (text([["a", "y"], *([n, n % 2] for n in range(12)), [66, 1]]), {}, "holds the sum"),
    (text([NAMES, *RECORDS, ["Mean", 42, "", "", ""]]), {}, "totals: it says 'Mean'"),
    (text([NAMES, *([*record, 1] for record in RECORDS)]), {}, "ragged: row 2"),
    ("a,y\n0.25,1,3\n0.75,0,4\n", {}, "ragged: row 2"),
    ("a,b,sick\n1,2,n\n3,4,y\n5,6,n\n", {}, "no column 'y'"),
    (CLEAN + "a\nb\n", {"skip_rows": [-1]}, "ragged: row 6"),
    (CLEAN + "a\n" + text(RECORDS), {"skip_rows": [-1]}, "row 6 has 1 cells"),
    (text(RECORDS), {}, "data.columns for a file without names"),
    (text(RECORDS), {"columns": NAMES[1:]}, "row 1 has 5 cells, but data.columns has 4"),
    ("a;y\n1,234;0\n12,500;1\n", {}, "'1,234'.*data.decimal"),
    ("a;b;y\n1,5;1.234;0\n2,5;7;1\n", {}, "'1,5'.*data.decimal"),
    (CLEAN, {"name": "t.csv.gz"}, "not an intact gzip"),
    (gzip.compress(CLEAN.encode())[:-9], {"name": "t.csv.gz"}, "not an intact gzip"),
    (CLEAN, {"name": "t.tar.gz"}, "none of"),
    (CLEAN, {"name": "t.xlsx"}, "not a workbook"),
    (workbook([NAMES]), {"name": "t.xlsx", "sheet": "Data"}, "data.sheet is 'Data'"),
    (workbook([NAMES, RECORDS[0][:4]]), {"name": "t.xlsx"}, "'y', row 2: the value is missing"),
    (LINES + "[1]\n", {"name": "t.jsonl"}, "line 5"),
    (LINES.replace("31.5", "[31.5]"), {"name": "t.jsonl"}, "'age' holds list"),
    ("", {"name": "t.jsonl"}, "no records"),
]


@pytest.mark.parametrize(("content", "keys", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_refusal_names_the_cause(load, content, keys, message):
    with pytest.raises(InputError, match=message):
        load(content, **keys)


def test_a_comma_outside_the_columns_of_numbers_is_no_decimal_mark(load):
    own = load("a;answers;y\n1.5;1,2;0\n2;1,3;1\n", categories={"answers": ["1,2", "1,3"]})
    assert own.x.tolist() == [[1.5, 1, 0], [2, 0, 1]]


def test_a_last_record_that_only_says_total_is_kept(load):
    content = "a,loss,y\n1,none,0\n5,part,1\n2,total,1\n"
    assert "row of totals" in load(content).warnings[0]
    assert load(content, skip_rows=[]).warnings == ()


def test_a_workbook_with_several_sheets_says_which_is_read(load):
    rows = [["day", "y"], [datetime(2024, 1, 2), 0], [datetime(2024, 1, 3), 1]]
    own = load(workbook(rows, [["Notes"]]), "t.xlsx")
    assert own.features == ("day=2024-01-02", "day=2024-01-03")
    assert "data.sheet" in own.warnings[0]


def test_a_key_that_only_later_lines_have_is_missing_before(load, monkeypatch):
    monkeypatch.setattr(json_lines, "BATCH_CELLS", 1)
    lines = '{"y": 0, "more": {}}\n{"a": 4, "y": 1}\n{"a": "?", "y": 1}\n{"y": 0, "a": 2.5}\n'
    assert load(lines, "t.jsonl", missing="drop", ignore=["more"]).x.tolist() == [[4], [2.5]]


@pytest.mark.parametrize(("limit", "size"), [("MAX_BYTES", 15_000), ("MAX_CELLS", 1000)])
def test_the_limits_hold_for_what_is_unpacked(load, monkeypatch, limit, size):
    monkeypatch.setattr(table, limit, size)
    packed = {
        "t.csv.gz": gzip.compress(text([NAMES, *RECORDS * 400]).encode()),
        "t.jsonl.gz": gzip.compress(LINES.encode() * 400),
        "t.xlsx": workbook([NAMES, *RECORDS * 60]),
    }
    for name, content in packed.items():
        assert len(content) < 15_000
        with pytest.raises(InputError, match="past the limit"):
            load(content, name)


def test_a_folder_of_compressed_files_has_the_same_clients(tmp_path):
    for folder, suffix, pack in (("plain", "csv", bytes), ("packed", "csv.gz", gzip.compress)):
        (tmp_path / folder).mkdir()
        for site in "pq":
            (tmp_path / folder / f"{site}.{suffix}").write_bytes(pack(CLEAN.encode()))
    plain, packed = (load_dataset(DataKeys(source=str(tmp_path / n))) for n in ("plain", "packed"))
    assert (packed.hash, set(packed.client)) == (plain.hash, {"p", "q"})


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("last", [3, 8])
@pytest.mark.parametrize("order", [1, -1])
def test_a_stray_quote_that_merges_rows_is_named(load, separator, last, order):
    rows = [["t", "y"], *([f"text {n}", n % 2] for n in range(12))]
    rows[2][0], rows[last][0] = '"Great film', 'a fine end"'
    (warning,) = load(text([row[::order] for row in rows], separator), text="t").warnings
    assert "row 3 has a cell that seems to hold further rows" in warning


def test_a_text_of_several_lines_holds_no_rows(load):
    content = 'y,t\n0,"Speak,\nspeak, I say"\n1,"Ay,--\n\'Go,\' he said"\n0,"1,000"\n'
    assert load(content, text="t").warnings == ()


def test_a_point_that_may_part_thousands_is_warned_of(load):
    content = "a;y\n2.587;0\n413;1\n12.000;1\n0;0\n"
    (warning,) = load(content).warnings
    assert "'a' has whole numbers under 1000" in warning
    assert load(content, quantities=["a"]).warnings == (warning,)
    assert load(content, decimal=".").warnings == ()
    assert load(content.replace("a;y", "y;a"), task="regression").warnings
    for plain in ("0.587;1\n", "2.5;1\n", "1413;1\n"):
        assert load(content + plain).warnings == ()
    assert load(content.replace("413", "0")).warnings == ()
    assert load(content.replace(";", ",")).warnings == ()
