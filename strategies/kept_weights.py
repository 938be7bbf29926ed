"""A finished run's model, for a study that asks to keep it."""

from collections.abc import Mapping

import numpy as np
import torch

from fedcmi_flwr.models import model_file
from fedcmi_flwr.models.layout import write
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.models.transfers import on_host
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.wire.requests import Arrays


def model_arrays(run: StackedRun, code: Mapping[str, Code]) -> Arrays:
    """Return a run's model file. It has the mean of the personal tensors, and each client's."""
    pool, layout = run.plan.pool, run.plan.layout
    model = build_model(run.study, pool.schema, code, run.setup.draw)
    tensors = layout.tensors(model, "shared") + layout.tensors(model, "personal")
    snapshot = Snapshot(model, but_not_values_of=layout.tensors(model, "frozen"))
    model.train()  # the mode that the weights are of
    vector = np.concatenate([on_host(run.state.weights), *run.means("personal").values()])
    write(tensors, torch.tensor(vector))
    arrays = model_file.to_arrays(model, run.plan.description)
    snapshot.restore()  # a factory may give this object again
    names = layout.names("personal")
    if not names:
        return arrays
    ends = np.cumsum(layout.sizes("personal"), dtype=int)
    for seat, state in run.state.by_seat.items():
        client = pool.names[run.assignment.clients[seat]] if pool.names else seat
        for name, part in zip(names, np.split(state["personal"], ends), strict=False):
            if f"weights.{name}" in arrays:
                arrays[f"personal.{client}/{name}"] = part.reshape(layout.shapes[name])
    return arrays
