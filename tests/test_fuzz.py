"""Any input gives a result or a refusal. FUZZ_TIMES=100 tries that many times more."""

import gzip
import inspect
import io
import json
import os
import re
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from rich.console import Console
from studies import SMALL, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.report.terminal import show
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.file import parse_override, read_study
from fedcmi_flwr.study.keys import KEYS, Study
from fedcmi_flwr.theory import calculators

pytestmark = pytest.mark.filterwarnings("ignore")
refusals = suppress(InputError)

# Each is either small or past the limits, so that what is accepted also ends soon.
WHOLE = [0, 1, 2, -1, 2**31, 2**63, 10**30, 10**400]
REAL = [5e-324, 1e-200, 1e-140, 1e-30, 1 - 2**-53, 1e30, 3e38, 1e200, 1.7e308, np.inf, np.nan]
WORDS = ["", " ", "~nobody/x", "\0", "\udcff", "a:b", ".py:", ":", ".", "é" * 200, "full", "none"]

numbers = st.sampled_from(WHOLE + REAL)
words = st.sampled_from(WORDS) | st.text(max_size=6)
names = st.sampled_from([*KEYS, *Study.model_fields, "sweep", "names"]) | words
values = st.recursive(
    numbers | words | st.booleans() | st.none() | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            names.map(lambda name: name.rpartition(".")[2]) | names, inner, max_size=3
        )
    ),
    max_leaves=5,
)


def examples(count):
    return settings(max_examples=count * int(os.environ.get("FUZZ_TIMES", "1")))


@examples(150)
@given(st.dictionaries(names, values, max_size=2), st.sampled_from(["study", "set", "sweep"]))
def test_keys_of_any_name_and_value(keys, place):
    with refusals:
        if place == "study":
            read_study(keys, {})
        else:
            read_study(SMALL, keys if place == "set" else {"sweep": [keys]})


TOML = [*"[]{}=,.\"'#\n -_+", "'''", "1e400", "nan", "0x1", "1979-05-27", "07:32:00", "\\ud800"]
toml = st.lists(st.sampled_from(TOML) | names | numbers.map(str), max_size=8).map("".join)


@examples(100)
@given(names, toml)
def test_any_text_after_set_or_in_a_file(name, text):
    with refusals:
        read_study(SMALL, dict([parse_override(f"{name}={text}")]))
    Path("study.toml").write_text(f"{name}={text}", errors="surrogateescape")
    with refusals:
        read_study("study.toml", {})


def takes(key, value):
    with suppress(InputError):
        return read_study(SMALL, {key: value})


# What makes the numeric keys apply.
SETTINGS = [
    {},
    {"population.partition": "dirichlet", "train.lr_decay": 0.5, "train.batch_size": 2},
    {"privacy.level": "record", "train.batch_size": 3},
    {"privacy.level": "client", "design.kind": "audit"},
    {"design": {"kind": "paper", "draws": 2, "repeats": 2}},
    {"data.source": "d.npz", "population.partition": "natural", "design.kind": "split"},
    {"data.source": "d.npz", "population.partition": "natural", "design": {"kind": "crossval"}},
    {"population.partition": "semantic", "population.pool": 8, "data.source": "d.npz"},
    {"design.margin": 0.1, "design.max_runs": 4},
]
FLAGS = ["nodes", "memory", "checkpoint_every"]


@cache
def extremes():
    """Every key with each extreme number that reading a study lets through."""
    forms = [*WHOLE, *REAL, *([item] for item in WHOLE), *([-item, item] for item in REAL)]
    return [(key, item) for key in KEYS for item in forms if takes(key, item)]


def run_with(keys, flags):
    """Return whether the study trained. It may be refused, but never for a crash of ours."""
    write_clients("d.npz", [30] * 8)
    try:
        ledger = train(keys, mkdtemp(dir="."), **flags)
    except InputError as refusal:
        if refusal.__cause__ is None or isinstance(refusal.__cause__, InputError):
            return False
        raise
    analysis = fedcmi_flwr.analyze(ledger.path)
    json.dumps(analysis.to_dict(), allow_nan=False)
    show(analysis, Console(file=io.StringIO()))
    return True


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_trains(setting):
    assert run_with(setting, {})


@pytest.mark.parametrize("setting", [{}, {"method.name": "sam"}], ids=["a round", "the preflight"])
def test_a_crash_in_training_is_no_refusal(monkeypatch, setting):
    monkeypatch.setattr(Worker, "train", lambda: None)  # a TypeError in every round
    with pytest.raises((RunError, InputError), match="TypeError"):
        run_with(setting, {})


@examples(20)
@given(
    st.sampled_from(SETTINGS),
    st.lists(st.deferred(lambda: st.sampled_from(extremes())), min_size=1, max_size=3),
    st.dictionaries(st.sampled_from(FLAGS), numbers, max_size=1),
)
def test_extreme_numbers_from_the_study_to_its_results(setting, changes, flags):
    run_with(setting | dict(changes), flags)


@cache
def sample(suffix):
    frame = pd.DataFrame({"a": np.arange(6) / 4, "b": [*"uvuvuv"], "y": [0, 1] * 3, "client": 7})
    file = io.BytesIO()
    {
        "csv": lambda: frame.to_csv(file, index=False),
        "csv.gz": lambda: file.write(gzip.compress(sample("csv"), mtime=0)),
        "jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(file),
        "xlsx": lambda: frame.to_excel(file, index=False),
        "npz": lambda: np.savez_compressed(file, x=frame[["a"]], y=frame.y, client=frame.client),
    }[suffix]()
    return repacked(file.getvalue()) if suffix == "xlsx" else file.getvalue()


def repacked(archive, place=0, changes=()):
    """With one member edited, and without the time of day, so that examples repeat."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file, "w") as new:
        chosen = old.namelist()[place % len(old.namelist())]
        for name in old.namelist():
            content = re.sub(rb"\d{4}-[\d-]+T[\d:]+", b"2000-01-01T00:00:00", old.read(name))
            content = edited(content, changes if name == chosen else ())
            new.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


PIECES = [b"", b"\xff" * 4, b"9" * 30, b"1e999", b"\\ud800", *(bytes([c]) for c in b'\0\n",;[{(-9')]
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), st.sampled_from(PIECES) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)


def edited(content, changes):
    for place, length, piece in changes:
        start = int(place * len(content))
        content = content[:start] + piece + content[start + (length or len(piece)) :]
    return content


def read(suffix, content, keys=None):
    Path(f"data.{suffix}").write_bytes(content)
    with refusals:
        load_dataset(
            read_study({"data": {"source": f"data.{suffix}"}}, keys or {}).points[0].study.data
        )


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "parquet", "xlsx", "npz"])
@examples(30)
@given(edits)
def test_damaged_files(suffix, changes):
    read(suffix, edited(sample(suffix), changes))


@pytest.mark.parametrize("suffix", ["xlsx", "npz"])
@examples(30)
@given(st.integers(0, 20), edits)
def test_damage_inside_an_intact_archive(suffix, place, changes):
    read(suffix, repacked(sample(suffix), place, changes))


cells = st.sampled_from([*"ab", "y", "client", "utf-16", "idna", "hex", "mean", "raw"]) | words
settings_of_data = st.dictionaries(
    st.sampled_from(
        [f"data.{name}" for name in DataKeys.model_fields if name != "tokenizer"]
    ).filter(lambda name: name != "data.source"),
    numbers
    | cells
    | st.lists(cells, max_size=3)
    | st.lists(numbers, max_size=2)
    | st.dictionaries(cells, cells | st.lists(numbers, max_size=2), max_size=1),
    min_size=1,
    max_size=2,
)


@examples(100)
@given(st.sampled_from(["csv", "jsonl", "parquet", "xlsx", "npz"]), settings_of_data)
def test_any_way_to_read_an_intact_file(suffix, keys):
    read(suffix, sample(suffix), keys)


any_array = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=2).map(lambda shape: (4, *shape))
    | st.just(()),
)


@examples(60)
@given(st.sampled_from(["x", "y", "client"]), any_array, st.sampled_from([None, "raw"]))
def test_arrays_of_any_type_and_shape(name, array, inputs):
    file = io.BytesIO()
    np.savez(file, **{"x": np.eye(4), "y": [0, 1, 0, 1], name: array})
    read("npz", file.getvalue(), {"data.inputs": inputs})


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return train({"design.runs": 4}, tmp_path_factory.mktemp("fuzz") / "ledger").path


@examples(30)
@given(st.sampled_from(WHOLE), st.sampled_from(REAL))
def test_the_numbers_that_reading_a_ledger_takes(ledger, whole, real):
    for choice in ({"round": whole}, {"failure": real}):
        with refusals:
            json.dumps(fedcmi_flwr.analyze(ledger, **choice).to_dict(), allow_nan=False)
    with refusals:
        fedcmi_flwr.export(ledger, "out.npz", point=whole)


TOY = {"name": "", "K": 2, "n": 2, "meta_probs": [1.0], "client_probs": [[0.5, 0.5]]}
TOY |= {"loss_table": [[0, 1], [1, 0]], "learner": {"type": "erm"}}
toy_values = (
    values
    | numbers.map(lambda beta: {"type": "gibbs", "beta": beta})
    | st.sampled_from(REAL).map(lambda small: [[small, 1 - small]])
)


@examples(60)
@given(st.dictionaries(st.sampled_from([*TOY, "failure"]), toy_values, max_size=2))
def test_any_problem_to_enumerate(keys):
    with refusals:
        json.dumps(fedcmi_flwr.exact({"toys": [TOY | keys]}).to_dict(), allow_nan=False)


CALCULATORS = [
    item
    for name, item in vars(calculators).items()
    if name.startswith(("thm", "cor", "gau", "com"))
]


@examples(150)
@given(st.sampled_from(CALCULATORS), st.lists(numbers, min_size=2, max_size=2), st.randoms())
def test_a_calculator_gives_a_number_for_any_constants(calculator, extreme, random):
    constants = {
        name: 2 if item.annotation is int else 0.5
        for name, item in inspect.signature(calculator).parameters.items()
    }
    constants |= zip(random.sample(list(constants), 2), extreme, strict=True)
    with refusals:
        assert not any(item != item for item in vars(calculator(**constants)).values())  # NaN
