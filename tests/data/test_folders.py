"""A folder reads as one table of all its files, and a real node reads its own."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import asked, load

from fedcmi_flwr.clients.real.catalog import read_own_file
from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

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
    answer = {"missing_values": {"a": [-999]}, "ignore": ["row"]}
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


def test_a_node_is_one_client(capsys):
    FRAME[["a", "y"]].assign(client=SITE).to_csv("north.csv", index=False)

    def records(ignore=(), **config):
        site = Site.of({"data": "north.csv", **config})
        return len(read_own_file(site, DataKeys(source="north.csv", ignore=[*ignore])).y)

    with pytest.raises(InputError, match=r"data\.ignore"):
        records()
    assert (records(["client"]), records(client="q")) == (120, (SITE == "q").sum())
