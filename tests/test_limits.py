"""Absurd sizes exit with 2 and name their key or file, under a cap on memory and time."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook
from studies import own, train

import fedcmi_flwr

MODELS = """
def wide():
    return nn.Linear(10**6, 10**6)

def deep():
    model = nn.Module()
    for number in range(10**9):
        model.register_parameter(f"p{number}", nn.Parameter(torch.zeros(1)))

def heavy():
    return nn.Sequential(nn.Linear(64, 10**5), nn.Linear(10**5, 10))
"""


def run(*changes, flags=()):
    sets = [part for change in ("sweep=[]", *changes) for part in ("--set", change)]
    return ["run", "--engine", "local", *sets, *flags]


def reading(file):
    return run(f"data.source={file}", "population.partition=iid")


FEW = ["--set", "population.clients=1", "--set", "population.samples=1"]
# Each command, with the key or file that its refusal names.
CASES = [
    (run("model.hidden=[1000000000]"), "model.hidden"),
    (run("model.hidden=[10000000, 10000000]"), "model.hidden"),
    (run("model.hidden=[1000000]", flags=["--memory", "1"]), "--memory"),
    (run("model.name=own.py:wide"), "model.name"),
    (run("model.name=own.py:deep"), "model.name"),
    (run("model.name=own.py:heavy", flags=["--memory", "0.1"]), "--memory"),
    (run("train.epochs=1000000000"), "train.epochs"),
    (run("evaluate.adapt=1000000000"), "evaluate.adapt"),
    (run("train.rounds=1000000000000"), "train.rounds"),
    (run(f"population.clients={10**20}"), "population.clients"),
    (run(f"population.samples={10**20}"), "population.samples"),
    (run("population.clients=500", "design.runs=100000"), "population.clients"),
    (run("population.partition=dirichlet", "population.alpha=1e308"), "population.alpha"),
    (run("train.lr=1e308"), "train.lr"),
    (run("train.lr=inf"), "train.lr"),
    (run("privacy={level='record', noise=5e-324}"), "privacy.noise"),
    (run("seed=" + "9" * 400), "seed"),
    (run("seed=" + "9" * 5000), "seed"),
    (run("design={kind='paper', draws=1000, repeats=1000}"), "design.draws"),
    (run("design.margin=0.1", "design.max_runs=1000000000"), "design.max_runs"),
    (run(f"sweep=[{{seed={[*range(101)]}}}]", "design.runs=100000"), "sweep"),
    (run(f"sweep=[{f'{{seed={[*range(1000)]}}},' * 101}]"), "sweep"),
    (run("model.options.a=" + "[" * 600 + "]" * 600), "model.options.a"),
    (run("model.options" + ".a" * 600 + "=1"), "model.options.a"),
    (run("data.source=" + "a" * 300), "data.source"),
    (run(flags=["--out", "a" * 300]), "--out"),
    (run(flags=["--nodes", "1000000000"]), "--nodes"),
    (run(flags=["--engine", "flower", "--nodes", "1000000"]), "--nodes"),
    (run(flags=["--memory", "nan"]), "--memory"),
    (run(flags=["--gpus-per-client", "5e-324"]), "--gpus-per-client"),
    (["run", "lists.toml"], "lists.toml"),
    (["run", "tables.toml"], "model.options.a"),
    (["run", "dots.toml"], "dots.toml"),
    (reading("declares.npz"), "declares.npz"),
    (reading("hollow.npz"), "hollow.npz"),
    (reading("bomb.npz"), "bomb.npz"),
    (reading("roomy.npz"), "roomy.npz"),
    ([*reading("images.npz"), *FEW, "--set", "model.name=mnist-cnn"], "model.name"),
    (reading("bomb.xlsx"), "bomb.xlsx"),
    (reading("far.xlsx"), "far.xlsx"),
    (reading("deep.jsonl"), "deep.jsonl"),
    (["analyze", "declares.npz"], "declares.npz"),
    (["analyze", "a" * 300], "a" * 50),
    (["analyze", "declares.npz", "--failure", "nan"], "failure"),
    (["exact", "deep.jsonl"], "deep.jsonl"),
]


def write_arrays(name, shape, dtype="<f8", claims=None):
    """An .npz whose arrays have only a header. The archive may claim that many bytes for each."""
    header = io.BytesIO()
    keys = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, keys)
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for array in ("x.npy", "loss.npy"):
            archive.writestr(array, header.getvalue())
            archive.getinfo(array).file_size = claims or len(header.getvalue())


def write_workbook(name, claims):
    book, plain = Workbook(), io.BytesIO()
    book.active.append(["a", "y"])
    book.active.append([1, 0])
    book.save(plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(name, "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
        new.infolist()[0].file_size += claims


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_what_is_too_large_is_refused_under_a_cap_on_memory_and_time():
    own(MODELS)
    Path("lists.toml").write_text("a = " + "[" * 600 + "]" * 600)
    Path("tables.toml").write_text("[model]\noptions = " + "{a = " * 150 + "1" + "}" * 150)
    Path("dots.toml").write_text("a." * 10**5 + "a = 1")
    write_arrays("declares.npz", (2 * 10**6, 10**6))
    write_arrays("hollow.npz", (10**15, 1), "<U0")
    write_arrays("bomb.npz", (2 * 10**6, 10**6), claims=16 * 10**12)
    write_arrays("roomy.npz", (10**6, 900), claims=7 * 2**30)
    np.savez_compressed("images.npz", x=np.full((4, 3000, 3000), 200, np.uint8), y=[0, 1, 0, 1])
    write_workbook("bomb.xlsx", claims=2**42)
    Path("deep.jsonl").write_text('{"a": ' * 10**5 + "1" + "}" * 10**5)
    Path("cases.json").write_text(json.dumps([arguments for arguments, _ in CASES]))

    command = [sys.executable, Path(__file__).with_name("capped.py"), "cases.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    outcomes = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, f"{CASES[len(outcomes)]!s:.300}\n{done.stderr}"
    assert not [
        (named, status, message)
        for (_, named), (status, message) in zip(CASES, outcomes, strict=True)
        if status != 2 or named not in message
    ]
    assert not Path("ledgers").exists()


def test_large_values_that_do_no_harm_still_run():
    huge = {"seed": 2**256, "train.batch_size": 10**18, "evaluate.count": 10**18}
    huge |= {"train.lr_decay": 0.5, "train.lr_decay_every": 10**20, "train.clip": 1e308}
    assert fedcmi_flwr.analyze(train(huge, memory=1e308, nodes=5000).path).points[0].runs == 2
