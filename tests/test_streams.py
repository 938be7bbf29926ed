"""Closed pipes stop nothing, and no name can steer a terminal."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from studies import SMALL, own

import fedcmi_flwr
from fedcmi_flwr.cli import main
from fedcmi_flwr.errors import printable
from fedcmi_flwr.helpers.global_state import safe_streams

TALKS = """
import sys

def train(model, loader):
    print("a step", flush=True)
    print("and a warning", file=sys.stderr)
    sys.stdout.buffer.write(b"x" * 10_000)
    for x, y in loader:
        nn.functional.cross_entropy(model(x), y).backward()
    for weights in model.parameters():
        weights.data -= 0.1 * weights.grad
"""
CLEAR = "\x1b[2J\x9b2J\u202e"


def unread(*arguments, errors_too=False):
    """Run the command into a pipe whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        command = [sys.executable, "-m", "fedcmi_flwr", *arguments]
        errors = pipe if errors_too else subprocess.PIPE
        return subprocess.run(command, stdout=pipe, stderr=errors, text=True)


@pytest.mark.parametrize(
    "engine", ["local", pytest.param("flower", marks=[pytest.mark.processes, pytest.mark.slow])]
)
def test_a_study_that_prints_into_a_closed_pipe_trains_and_reports(engine):
    keys = SMALL | {"method": {"name": f"{own(TALKS)}:train"}, "train": {"rounds": 3}}
    Path("small.toml").write_text(tomli_w.dumps(keys))
    done = unread("run", "small.toml", "--engine", engine, "--out", "L", errors_too=True)
    assert done.returncode == 0
    assert Path("L/report.html").is_file()
    assert fedcmi_flwr.analyze("L").points[0].runs == 2


@pytest.mark.parametrize("command", ["studies", "--help"])
def test_other_commands_end_quietly(command):
    done = unread(command)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("arguments", [["exact", "gone.json"], ["--no-such-flag"]])
def test_a_failure_keeps_its_status(arguments):
    assert unread(*arguments, errors_too=True).returncode == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_output_that_a_full_disk_loses_is_a_failure():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "fedcmi_flwr", "studies"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "standard output" in done.stderr


def test_printable_spells_out_controls_and_keeps_the_rest():
    assert printable(f"{CLEAR}\r\udcff") == r"\x1b[2J\x9b2J\u202e\r\udcff"
    assert printable("北京\nZürich\\1") == "北京\nZürich\\1"
    assert printable("a\nb", lines=False) == r"a\nb"


def test_an_error_is_printable_in_python_too():
    with pytest.raises(fedcmi_flwr.InputError) as raised:
        fedcmi_flwr.analyze(CLEAR)
    assert str(raised.value).startswith(printable(CLEAR))


def test_a_librarys_warning_is_printable():
    with safe_streams():
        assert printable(CLEAR) in warnings.formatwarning(CLEAR, UserWarning, "x.py", 1)


def test_no_name_reaches_the_terminal_raw(capsys):
    rng = np.random.default_rng(0)
    rows = [
        f"{rng.normal():.3f},{CLEAR}class{rng.integers(2)},{CLEAR}site{client}\n"
        for client, size in enumerate([1, 30, 30, 30])
        for _ in range(size)
    ]
    Path(f"{CLEAR}.csv").write_text("".join([f"{CLEAR}age,label,client\n", *rows]))
    keys = {"data": {"source": f"{CLEAR}.csv"}, "design": {"kind": "split", "runs": 2}}
    Path("study.toml").write_text(tomli_w.dumps(keys | {"train": {"rounds": 2}}))
    run = ["run", "study.toml", "--engine", "local", "--out", CLEAR]
    for arguments, status in [
        ([*run, "--dry-run"], 0),
        (run, 0),
        ([*run, "--set", "data.label=missing"], 2),
        (["fit", "study.toml", f"{CLEAR}.npz"], 0),
        (["analyze", f"{CLEAR}.csv"], 2),
    ]:
        assert main(arguments) == status
        text = "".join(capsys.readouterr())
        assert r"\x1b[2J" in text
        assert not set(text) & set("\x1b\x9b\u202e")
    with pytest.raises(SystemExit):
        main(["studies", CLEAR])
    assert printable(CLEAR) in capsys.readouterr().err
