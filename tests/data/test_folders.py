"""A folder reads as one table of all its files, and a real node reads its own."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import asked, load

from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import NodeCatalog
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import Study

RNG = np.random.default_rng(0)
SITE = np.repeat([*"pqrs"], 30)
FRAME = pd.DataFrame({"a": RNG.normal(size=120).round(2), "y": np.arange(120) % 3})
FRAME["town"] = np.where(SITE == "q", "Chur", RNG.choice(["Bern", "Zug"], 120))


def write(frame=FRAME, name="{}.csv"):
    for site, rows in frame.groupby(SITE):
        file = Path("sites", name.format(site))
        file.parent.mkdir(parents=True, exist_ok=True)
        rows.to_csv(file, index=False)


def read(**keys):
    return load_dataset(DataKeys(source="sites", **keys))


def whole():
    return load(FRAME.assign(client=SITE)).hash


@pytest.mark.parametrize("name", ["{}.csv", "{}.csv.gz", "{}/data.csv", "{}/2024/visits.txt"])
def test_a_file_or_its_subfolder_names_the_client(name):
    write(name=name)
    for other in ("README.txt", "notes.md", ".DS_Store", "~$p.xlsx"):
        Path("sites", other).write_text("Not records")
    assert read().hash == whole()


def test_files_may_differ_in_format_and_in_the_order_of_columns():
    Path("sites").mkdir()
    p, q, r, s = (rows for _, rows in FRAME.groupby(SITE))
    p.to_csv("sites/p.csv", sep=";", decimal=",")
    q.iloc[:, ::-1].rename(columns=str.upper).to_csv("sites/q.csv.gz")
    r.astype({"a": np.float32, "town": "category"}).to_parquet("sites/r.parquet")
    s.to_excel("sites/s.xlsx", index=False)
    assert read().hash == whole()


@pytest.mark.parametrize("name", ["codebook.csv", "late.zip", "p.xlsx", "t.npz"])
def test_no_file_is_left_out_unless_a_key_says_so(name):
    write()
    Path("sites", name).write_text("column,meaning\na,a score\n")
    assert name in asked(read).suggestion["skip_files"]
    assert read(skip_files=[name]).hash == whole()


def test_a_column_that_one_file_lacks_is_a_question():
    write()
    FRAME[SITE == "r"].assign(extra=1.5).to_csv("sites/r.csv", index=False)
    assert asked(read).suggestion == {"ignore": ["extra"]}
    assert read(ignore=["extra"]).hash == whole()


def test_doubts_are_about_all_files_together():
    write(FRAME.assign(a=FRAME.a.mask(SITE == "q", -999), row=np.arange(120) % 30))
    answer = {"missing_values": {"a": [-999]}, "missing": "mean", "ignore": ["row"]}
    assert asked(read).suggestion == answer
    assert read(**answer).missing == (("a", "q", 30),)


def test_a_client_column_that_groups_otherwise_is_a_question():
    frame = FRAME.assign(client=np.arange(120) // 20)
    write(frame)
    assert asked(read).suggestion == {"client": "client"}
    assert read(client="client").hash == load(frame).hash
    assert read(ignore=["client"]).hash == whole()


@pytest.mark.parametrize("keys", [{}, {"client": "client"}])
def test_files_keep_their_names_where_the_column_agrees(keys):
    write(FRAME.assign(client=np.arange(120) // 30))
    assert read(**keys).hash == whole()


@pytest.mark.parametrize("keys", [{"inputs": "raw"}, {"sheet": "A"}, {"skip_files": ["*.xls"]}])
def test_a_key_that_no_file_uses_is_refused(keys):
    write()
    with pytest.raises(InputError, match=f"data.{next(iter(keys))}"):
        read(**keys)


def node(frame, **keys):
    frame.to_csv("north.csv", index=False)
    study = Study.model_validate({"data": {"source": "north.csv", "standardize": False, **keys}})
    return NodeCatalog(Path("north.csv"), "north").population(study).pool_info


def test_a_node_is_one_client(capsys):
    frame = FRAME[["a", "y"]].assign(client=SITE)
    with pytest.raises(InputError):
        node(frame)
    assert "data.ignore" in capsys.readouterr().err
    assert node(frame, ignore=["client"]).sizes == (120,)


def test_what_quotes_values_stays_on_the_node(capsys):
    frame = FRAME[["y"]].assign(a=FRAME.a.clip(upper=0.987654))
    pool = node(frame.assign(y=np.resize(["ILL", "ill", "ill", "well"], 120)))
    assert [remark.code for remark in pool.warnings] == ["node-log"]
    log = capsys.readouterr().err
    with pytest.raises(InputError) as raised:
        node(frame.assign(a=frame.a.mask(SITE == "q", -999)))
    log += capsys.readouterr().err
    for value in ("0.987654", "ILL", "-999"):
        assert value in log
        assert value not in f"{pool} {raised.value}"
