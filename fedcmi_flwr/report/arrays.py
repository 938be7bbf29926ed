"""The report of an .npz of losses, which has no ledger."""

from pathlib import Path

import numpy as np

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger, Manifest, PointEntry
from fedcmi_flwr.results import Analysis


class ArraysFolder(Ledger):
    """Stands in for a ledger: a folder beside the file, and a manifest that is never written."""

    def __init__(self, file: Path, analysis: Analysis) -> None:
        self.path = file.with_name(f"{file.stem}-report")
        if Ledger.find(self.path):
            raise InputError(f"the report goes in {self.path}, which is a ledger. Rename {file}.")
        (point,) = analysis.points
        facts = Facts("", {}, point.loss, "dependent", pool=point._pool)
        entry = PointEntry({}, {"population": {}}, {}, point.runs, facts)
        self.manifest = Manifest(file.name, [entry], [], {"numpy": np.__version__})
