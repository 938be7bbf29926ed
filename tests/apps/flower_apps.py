"""The example apps, and studies of them."""

import shutil
from pathlib import Path

import fedcmi_flwr
from fedcmi_flwr.ledger import Ledger

EXAMPLES = Path(__file__).with_name("examples")


def variant(name, changes=(), folder=None):
    """Copy an example into the working folder, with some of its source replaced."""
    folder = Path(shutil.copytree(EXAMPLES / name, folder or name)).absolute()
    for old, new in dict(changes).items():
        (file,) = [file for file in folder.rglob("*.py") if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))
    return folder


def measure(app, keys=None, out="out", **options):
    """Run a study of an example or a folder, and return its first point."""
    study = app if isinstance(app, dict) else EXAMPLES / app
    return fedcmi_flwr.run(study, set=keys, out=out, report=False, quiet=True, **options).points[0]


def runs(out="out", point=0):
    return Ledger(Path(out)).runs(point)
