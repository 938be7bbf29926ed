"""Faults of the disk, the ledger's files and the command's output."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from processes import BIN, Command, wait_until, write_study
from studies import losses, train

from faults.checks import finishes, stops
from faults.held import FAILS_IN, HeldStudy

ENDINGS = {".pdf": b"%%EOF", ".png": b"IEND", ".svg": b"</svg>", ".html": b"</html>"}


@contextlib.contextmanager
def small_disk():
    """Mounts ./disk, and gives a function that fills all but so many of its bytes."""

    def fill(leaving=0):
        Path("disk/filler").write_bytes(b"")
        free = os.statvfs("disk")
        Path("disk/filler").write_bytes(bytes(max(0, free.f_bavail * free.f_frsize - leaving)))

    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", "disk"], check=True)
    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


def disk_full(engine="flower"):
    with small_disk() as fill:
        study = HeldStudy("disk/ledger")
        with study.running("--engine", engine, "--checkpoint-every", "0") as command:
            study.held(command)
            fill()
            study.give("")
            text = stops(command, "No space left on device", 30)
        Path("disk/filler").unlink()
        return text + study.resumes()


def disk_full_in_the_report():
    def files(folder):
        return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}

    with small_disk() as fill:
        sound, path = train({}, "unbroken").path, train({}, "disk/ledger").path
        before = files(path).keys()
        assert Command("report", sound).finish() == 0
        whole = {name: own for name, own in files(sound).items() if name not in before}
        for share in (0.2, 0.5, 0.8):
            for name in whole:
                (path / name).unlink(missing_ok=True)
            fill(int(share * sum(map(len, whole.values()))))
            text = stops(Command("report", path), "No space left on device", 60, code=2)
            written = {name: own for name, own in files(path).items() if name not in before}
            assert written.keys() < whole.keys(), f"it left {written.keys() - whole.keys()}"
            for name, own in written.items():
                ending = ENDINGS.get(name.suffix)
                assert ending in own[-20:] if ending else own == whole[name], f"{name} is cut short"
        Path("disk/filler").unlink()
        assert Command("report", path).finish() == 0
        assert whole.keys() <= files(path).keys()
    return f"{text}, at three moments; no file is cut short, and with room the report is whole"


def after_damage(damage):
    """Damage a finished ledger and repeat the command. Gives its output, and whether it trained."""
    study = HeldStudy()
    damage(train(study.keys))
    with study.running("--engine", "local", order="") as command:
        study.finishes(command)
    return command.output, FAILS_IN in study.rounds()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:1000])


def truncated_run():
    output, trained = after_damage(lambda ledger: cut_short(ledger.run_file(0, 2)))
    assert trained
    assert "run-00002.npz was damaged" in output, output
    return "Names the file, redoes that run, and finishes with the same losses"


def lost_manifest(damage):
    output, trained = after_damage(lambda ledger: damage(ledger.path / "manifest.json"))
    assert not trained, "intact runs were trained again"
    assert "manifest" in output, output
    return "Says so, rebuilds it, and keeps every run"


def truncated_manifest():
    return lost_manifest(cut_short)


def deleted_manifest():
    return lost_manifest(Path.unlink)


def damaged_neighbour():
    manifest = train({"seed": 1}, "ledgers/study").path / "manifest.json"
    cut_short(manifest)
    before = manifest.read_bytes()
    command = Command("run", write_study({}), "--engine", "local")
    finishes(command, "ledgers/study-2", losses(train({}, "unbroken")))
    assert manifest.read_bytes() == before
    return "Takes the next free name, and leaves the damaged ledger as it is"


def newer_format():
    manifest = train().path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    before = manifest.read_bytes()
    command = Command("run", write_study({}), "--out", "ledger", "--engine", "local")
    text = stops(command, "the ledger has format 99", 60, code=2)
    assert manifest.read_bytes() == before
    return f"{text}; the ledger is untouched"


def in_a_shell(script):
    return ["bash", "-c", script, "bash", BIN / "fedcmi"]


def closed_pipe(reader, engine):
    study = HeldStudy()
    script = f'set -o pipefail; "$@" {reader}; exec <&-; touch closed; }}'
    with study.running("--engine", engine, program=in_a_shell(script)) as command:
        study.held(command)
        wait_until(Path("closed").exists, 30)
        study.give("print")
        study.finishes(command)
    return "Finishes with the same losses, and writes the report"


def output_closed():
    return closed_pipe("| { true", "local")


def both_streams_closed():
    return closed_pipe("2>&1 | { head -1", "flower")


def output_full():
    study, program = HeldStudy(), in_a_shell('"$@" > /dev/full')
    with study.running("--engine", "local", order="", program=program) as command:
        text = stops(command, "cannot write to standard output", 90)
    assert losses("ledger").tobytes() == study.unbroken.tobytes()
    assert Path("ledger/report.html").is_file()
    return f"{text}, after the same losses and the report"
