"""The studies of the stored ledgers. `python stored_studies.py FORMAT` writes a release's.

It is run with that release installed, and asks of it only what its format offers.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import stored_models

import fedcmi_flwr

FILE = str(Path(__file__).with_name("stored_models.py"))
BASE = {
    "population": {"partition": "shards", "clients": 3, "samples": 6},
    "design": {"runs": 4},
    "train": {"rounds": 4, "epochs": 2, "batch_size": 3, "lr": 0.2},
    "evaluate": {"count": 2},
}
RECORD = {"level": "record", "noise": 0.5, "clip": 1.0}
PROX = {"name": "FedProx", "options": {"proximal_mu": 0.5}}


def _uneven():
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(6), [4, 9, 9, 30, 17, 6])
    x = rng.normal(size=(len(client), 5)) + rng.normal(size=(6, 5))[client]
    return x, x[:, :3].argmax(axis=1), client


def _images():
    x = np.random.default_rng(0).integers(256, size=(80, 8, 8), dtype=np.uint8)
    return x, np.arange(80) % 4


# Studies that a later release must train to the same losses.
SOUND = {
    "built-in": {"set": {"model.hidden": [8], "train.fraction": 0.7}},
    "own-file": {"set": {"model.name": f"{FILE}:stateful", "strategy": PROX}},
    "module": {"set": {"model.name": "stored_models:plain", "design.kind": "mirror"}},
    "callable": {"model": stored_models.plain},
    "strategy": {"set": {"strategy": {"name": "FedAvgM", "options": {"server_momentum": 0.5}}}},
    "split": {
        "set": {"population.partition": "natural", "design.kind": "split"},
        "data": _uneven(),
    },
    "record-privacy": {"set": {"model.name": "linear", "privacy": RECORD}},
    "own-record-privacy": {"set": {"model.name": f"{FILE}:plain", "privacy": RECORD}},
    "client-privacy": {"set": {"model.name": "linear", "privacy": RECORD | {"level": "client"}}},
    "checkpoint": {"set": {"model.name": f"{FILE}:stateful"}},
}
# Studies that format 1 got wrong.
MENDED = {
    "private-cnn": {"set": {"model.name": "mnist-cnn", "privacy": RECORD}, "data": _images()},
    "private-patches": {"set": {"model.name": f"{FILE}:Patches", "privacy": RECORD}},
    "defaults": {"set": {"model.name": "stored_defaults:build"}},
    "discarded": {"set": {"model.name": "linear", "privacy": {"level": "client", "noise": 40.0}}},
    "mislabelled": {
        "set": {
            "sweep": [{"privacy.noise": [2.0, 4.0], "train.lr": [0.1, 0.2]}],
            "privacy": {"level": "client", "noise": 0.25},
        }
    },
}
# What format 2 added.
SECOND = {
    "adapted": {
        "set": {
            "model": {"name": f"{FILE}:plain", "personal": ["*.bias"]},
            "method.name": "scaffold",
            "evaluate": {"count": 2, "adapt": 1, "weights": "first"},
        }
    },
    "vectorized": {"set": {"model.name": f"{FILE}:plain", "optimizer.options": {"momentum": 0.5}}},
    "own-losses": {"set": {"model.losses": "stored_functions:losses"}},
    "scores": {
        "set": {"population.partition": "natural", "design.kind": "split", "evaluate.scores": True},
        "data": _uneven(),
    },
}


def run(name, out, more=None, **options):
    given = (SOUND | MENDED | SECOND)[name]
    keys = given.get("set", {}) | (more or {})
    options = {"engine": "local", "report": False, "quiet": True, **given, "set": keys, **options}
    return fedcmi_flwr.run(BASE, out=out, **options)


def _stopped(folder):
    """The study "checkpoint", stopped after its third round."""
    save = np.savez

    def stop(file, **arrays):
        if arrays["round"] > 3:
            raise KeyboardInterrupt
        save(file, **arrays)

    with mock.patch("numpy.savez", stop), contextlib.suppress(KeyboardInterrupt):
        run("checkpoint", folder, checkpoint_every=0)
    for finished in folder.glob("runs/*/*.npz"):
        finished.unlink()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for study in SOUND | MENDED if root.name == "1" else SECOND:
        with contextlib.suppress(fedcmi_flwr.RunError):
            run(study, root / study)
    if root.name == "1":
        _stopped(root / "checkpoint-stopped")
