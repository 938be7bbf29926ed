"""Absurd sizes exit with 2 under a cap on memory and time, and docs/limits.md states each limit."""

import io
import json
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from openpyxl import Workbook
from processes import ROOT
from studies import job, own, train, write_clients

from fedcmi_flwr import InputError
from fedcmi_flwr.engines import federation, submit
from fedcmi_flwr.helpers import limits
from fedcmi_flwr.models import size
from fedcmi_flwr.study import job as jobs
from fedcmi_flwr.study import limits as of_studies
from fedcmi_flwr.theory import calculators, toys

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
CASES = [
    (run("model.hidden=[1000000000]"), "model.hidden: at most 100,000,000 units"),
    (run("model.hidden=[10000000, 10000000]"), "model.hidden"),
    (run("model.hidden=[1000000]", flags=["--memory", "1"]), "--memory: one run needs at least"),
    (run(f"model.hidden={[1] * 10_001}"), "at most 10,000 layers"),
    (run("model.name=own.py:wide"), "model.name: the model"),
    (run("model.name=own.py:deep"), "at most 100,000 tensors"),
    (run("model.name=own.py:heavy", flags=["--memory", "0.1"]), "for its weights"),
    (run("train.epochs=1000000000"), "train.epochs: at most"),
    (run("evaluate.adapt=1000000000"), "evaluate.adapt: at most"),
    (run("train.rounds=1000000000000"), "train.rounds: at most 100,000,000 rounds, not 1e12"),
    (run(f"population.clients={10**20}"), "population.clients: at most"),
    (run(f"population.samples={10**20}"), "population.samples: at most"),
    (run("population.clients=500", "design.runs=100000"), "These fit: clients = 22"),
    (run("population.partition=dirichlet", "population.alpha=1e308"), "population.alpha: at"),
    (run("train.lr=1e308"), "float32"),
    (run("train.lr=inf"), "finite"),
    (run("privacy={level='record', noise=5e-324}"), "privacy.noise: at least"),
    (run("seed=" + "9" * 101), "seed: a whole number has at most 100 digits"),
    (run("seed=" + "9" * 5000), "seed: a whole number has at most 100 digits"),
    (run("design={kind='paper', draws=1000, repeats=1000}"), "design.draws x design.repeats"),
    (run("design.margin=0.1", "design.max_runs=1000000000"), "design.max_runs: at most"),
    (run("train.rounds=10000000", "evaluate.count=10000000"), "evaluated rounds"),
    (run("train.rounds=10000000", "train.epochs=10000000"), "train.rounds x train.epochs"),
    (run("train.epochs=10000000", "population.samples=10000"), "train.epochs x a client's"),
    (run("train.rounds=100000", "evaluate.count=100000", "design.runs=100000"), "losses to store"),
    (run("train.rounds=100000000", "train.epochs=100", "design.runs=100000"), "records to visit"),
    (run(f"sweep=[{{seed={[*range(101)]}}}]", "design.runs=100000"), "runs at all points"),
    (run(f"sweep=[{f'{{seed={[*range(1000)]}}},' * 101}]"), "points in all tables"),
    (run("model.options.a=" + "[" * 600 + "]" * 600), "at most 100 levels"),
    (run("model.options" + ".a" * 600 + "=1"), "at most 100 levels"),
    (run("data.source=" + "a" * 300), "cannot be a file's name"),
    (run(flags=["--out", "a" * 300]), "--out"),
    (run(flags=["--nodes", "1000000000"]), "--nodes: at most 1,000,000"),
    (run(flags=["--engine", "flower", "--nodes", "1000000"]), "nodes on this machine"),
    (run(flags=["--memory", "nan"]), "--memory nan"),
    (run(flags=["--gpus-per-client", "5e-324"]), "--gpus-per-client"),
    (["run", "lists.toml"], "at most 100 levels"),
    (["run", "tables.toml"], "at most 100 levels"),
    (["run", "dots.toml"], "at most 100 levels"),
    (["run", "large.toml"], "at most 16,777,216 bytes"),
    (reading("declares.npz"), "`x` is damaged"),
    (reading("hollow.npz"), "`x` is damaged"),
    (reading("bomb.npz"), "memory"),
    (reading("roomy.npz"), "memory"),
    ([*reading("images.npz"), *FEW, "--set", "model.name=mnist-cnn"], "model.name or model.hidden"),
    (reading("bomb.xlsx"), "memory"),
    (reading("deep.jsonl"), "deep.jsonl"),
    (["analyze", "declares.npz"], "`loss` is damaged"),
    (["analyze", "a" * 300], "cannot be a file's name"),
    (["analyze", "declares.npz", "--failure", "nan"], "failure must lie"),
    (["exact", "deep.jsonl"], "is not JSON"),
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
    Path("large.toml").write_bytes(b"#" * (2**24 + 1))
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
    found = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, f"{CASES[len(found)]!s:.300}\n{done.stderr}"
    assert not [
        (words, status, message)
        for (_, words), (status, message) in zip(CASES, found, strict=True)
        if status != 2 or words not in message
    ]
    assert not Path("ledgers").exists()


def test_large_values_that_do_no_harm_still_run():
    huge = {"seed": 2**128, "train.batch_size": 10**18, "evaluate.count": 10**18}
    huge |= {"train.lr_decay_every": 10**20, "population.alpha": 1e308, "train.clip": 1e308}
    huge |= write_clients("d.npz", [9] * 5) | {"design.kind": "split", "population.clients": 10**20}
    assert len(list(train(huge, memory=1e308, nodes=5000).runs(0))) == 2


def test_a_pools_own_size_counts():
    keys = write_clients("d.npz", [9] * 8) | {"design": {"kind": "crossval", "blocks": 2501}}
    job(keys)  # which has not yet seen the 8 clients
    with pytest.raises(InputError, match=r"design\.blocks: at most 100,000 runs .* not 100,040"):
        train(keys)


def test_a_model_counts_only_the_tensors_that_it_still_has(monkeypatch):
    monkeypatch.setattr(size, "_memory", lambda: 80_000)  # one layer fits, and two do not
    with size.building("model.name"):
        for _ in range(3):
            torch.nn.Linear(100, 100)
        one, tied = torch.nn.Linear(100, 100), torch.nn.Module()
        tied.weight = one.weight
        with pytest.raises(InputError, match="75% of this machine's"):
            torch.nn.Linear(100, 100)
    torch.nn.Linear(1000, 1000)


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    modules = [
        import_module(f"fedcmi_flwr.{name.removesuffix('.py').replace('/', '.')}")
        for name, file in submit.source_files().items()
        if " = Limit(" in file.read_text()
    ]
    found = [own for one in modules for own in vars(one).values() if type(own) is limits.Limit]
    assert found
    assert not [limit for limit in found if f" {limit}" not in page]
    for key, limit in of_studies.BY_KEY.items():
        assert any(f"`{key}`" in row and f" {limit}" in row for row in page.splitlines())
    others = [
        f"| {federation.MOST_NODES} nodes",
        f"| {submit.LARGEST_JOB >> 20} MiB",
        f"| {limits.spelled(calculators.LARGEST)} |",
        f"at least {of_studies.LEAST_NOISE} |",
        f"| {limits.LONGEST_NAME} bytes, or {limits.LONGEST_PATH:,} with",
        f"| {size.SHARE_OF_MEMORY:.0%} of",
        f" {jobs.NODES_PER_GIB} for each GiB",
        f"at least {jobs.LEAST_GPU_SHARE} |",
        f"| {toys.MAX_CELLS:,} cells, and {toys.MAX_LOSS_VALUES} distinct",
    ]
    assert not [text for text in others if text not in page]
