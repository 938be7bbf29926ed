"""A trained model as an .npz file: its tensors, and what it takes to use them, with no pickle."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedcmi_flwr.data.arrays import channels_first
from fedcmi_flwr.data.dataset import Column, Dataset, Schema
from fedcmi_flwr.data.names import MISSING
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import read_npz
from fedcmi_flwr.helpers.global_state import one_at_a_time
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models import builtin, losses, trees
from fedcmi_flwr.models.fingerprint import gives_recorded_outputs, record_outputs
from fedcmi_flwr.models.loader import building
from fedcmi_flwr.models.objective import TaskLosses
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import ModelKeys, Study, is_reference

FORMAT = 2
AT_ONCE = 1024


def describe(study: Study, schema: Schema, dataset: Dataset | None) -> dict[str, Any]:
    """Return what it takes to use a model. Without a dataset, the scaling is the declared one."""
    data, features = study.data, {name.casefold(): name for name in schema.features}
    if dataset:
        scaling = dict(dataset.scaling)
    else:
        scaling = {
            features.get(name.strip().casefold(), name): (mean, sd)
            if data.standardize
            else (0, 1, mean)
            for name, (mean, sd) in data.scaling.items()
        }
    label = [pair[:2] for name, pair in scaling.items() if name not in schema.features]
    text = data.model_dump(include={"text", "tokenizer", "alphabet", "length"})
    return {
        "format": FORMAT,
        "model": study.model.model_dump(include={"hidden", "options"})
        | {"name": Path(study.model.name).name},
        **asdict(schema),
        "scaling": {name: pair for name, pair in scaling.items() if name in schema.features},
        "label_scaling": label[0] if label and not passes_labels(study) else (0.0, 1.0),
        **data.model_dump(include={"missing", "missing_values"}),
        "decimal": data.decimal_mark,
        "text": text if data.text else None,
    }


def to_arrays(model: nn.Module, description: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Return all that a model's file holds."""
    saved = {k: t for k, t in model.state_dict().items() if isinstance(t, torch.Tensor)}
    # A buffer outside the state_dict may be random, from a seed that the user cannot repeat.
    scratch = {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    tensors = prefixed("weights.", saved) | prefixed("scratch.", scratch)
    arrays = {name: trees.to_numpy(tensor) for name, tensor in tensors.items()}
    arrays |= record_outputs(model, _schema(description))
    return {"description": np.array(json.dumps(description)), **arrays}


@dataclass(frozen=True)
class TrainedModel:
    module: nn.Module
    description: dict[str, Any]

    @property
    def classes(self) -> list[str] | None:
        return self.description["classes"]

    @torch.no_grad()
    def predict(self, records: Any) -> NDArray[Any]:
        """Return each class's probability, or a regression's prediction in the label's units.

        Args:
            records: For a table, a DataFrame with its columns, unscaled. Otherwise an array like
                the study's `x`, or a mapping with that and any further inputs.
        """
        schema = _schema(self.description)
        if schema.columns or (self.description["text"] and hasattr(records, "columns")):
            records = self._encode(records, schema)
        given = records if isinstance(records, Mapping) else {"x": records}
        if absent := {"x", *(name for name, _, _ in schema.more)} - given.keys():
            raise InputError(f"the model also needs the input `{min(absent)}`: pass a mapping")
        x = np.asarray(given["x"])
        if schema.pixels and x.dtype != np.uint8:
            raise InputError(f"the model takes uint8 pixels, which it scales itself, not {x.dtype}")
        x = channels_first(x) if x.shape[1:] != schema.input_shape else x
        if x.shape[1:] != schema.input_shape:
            raise InputError(f"a record has shape {schema.input_shape}, not {x.shape[1:]}")
        arrays = {name: np.asarray(given[name], dtype) for name, _, dtype in schema.more}
        arrays |= {"x": x.astype(schema.dtype), "y": np.zeros(len(x))}
        known = Records({name: torch.tensor(array) for name, array in arrays.items()}, schema)
        batches = map(known.take, np.array_split(np.arange(len(x)), len(x) // AT_ONCE + 1))
        outputs = torch.cat(
            [TaskLosses(schema, "").outputs(self.module.eval(), batch) for batch in batches]
        )[..., : schema.outputs]
        mean, sd = self.description["label_scaling"]
        return mean + sd * losses.BY_TASK[schema.task].scores(outputs).double().numpy()

    def _encode(self, frame: Any, schema: Schema) -> Any:
        # These import pandas, which is slow.
        from fedcmi_flwr.data.tables.schema import encode_rows
        from fedcmi_flwr.data.tables.text import encode_texts

        description = self.description
        if description["text"]:
            return encode_texts(frame, DataKeys(**description["text"]))
        return encode_rows(
            frame,
            schema.columns,
            description["scaling"],
            fill=description["missing"] in ("indicator", "mean"),
            decimal=description["decimal"],
        )


def read_description(file: Path) -> dict[str, Any]:
    """Return what a model's file says of itself. Any other file raises InputError."""
    arrays, _ = read_npz(file, ["description"])
    try:
        description = json.loads(str(arrays["description"]))
        if description["format"] <= FORMAT:
            ModelKeys(**description["model"])
        if description["format"] == 1:
            description |= {"columns": _columns_of_format_1(description), "decimal": None}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{file} is not a model that fedcmi wrote") from None
    return description


def _columns_of_format_1(description: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Recover a table's columns from the names of its features, such as `age` and `smoker=no`."""
    categories: dict[str, list[str]] = {}
    for feature in description["features"]:
        if feature in description["scaling"] or "=" not in feature:
            categories[feature] = []
        else:
            name, _, category = feature.partition("=")
            categories.setdefault(name, []).append(category)
    marks, columns = description["missing_values"], []
    for name, values in categories.items():
        declared = marks
        if isinstance(marks, dict):
            declared = {key.casefold(): marks[key] for key in marks}.get(name.casefold(), [])
        usual = [mark for mark in MISSING if mark not in map(str.casefold, values)]
        columns.append(asdict(Column(name, tuple(values) or None, (*usual, *declared))))
    return columns


@one_at_a_time()
def load_model(
    file: str | os.PathLike[str], model: nn.Module | None = None, *, client: str | None = None
) -> TrainedModel:
    """Read what `fedcmi fit` or `evaluate.weights` wrote. No code that the file names is run.

    Args:
        model: For a model of your own, a new instance, which is given the weights.
        client: Whose personal tensors to use, in place of the participants' mean.
    """
    description = read_description(Path(file))
    if description["format"] > FORMAT:
        raise InputError(f"{file} is of a later fedcmi. Upgrade to read it.")
    keys = ModelKeys(**description["model"])
    arrays, _ = read_npz(Path(file), read_npz(Path(file), [])[1])
    if model is None and is_reference(keys.name):
        raise InputError(f"{file} holds the weights of {keys.name}: pass a new one as `model`")
    with building(str(file)):
        module = builtin.build(keys, _schema(description)) if model is None else model
    personal = under(f"personal.{client}/", arrays) if client is not None else {}
    if client is not None and not personal:
        raise InputError(f"{file} has no personal tensors of a client {client!r}")
    try:
        module.train().load_state_dict(_tensors(under("weights.", arrays)))
        for name, values in _tensors(under("scratch.", arrays)).items():
            module.get_buffer(name).copy_(values)
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"{file} does not fit that model: {error}") from None
    if not gives_recorded_outputs(module, _schema(description), arrays, description):
        raise InputError(
            f"with the weights of {file}, that model gives other outputs than the trained one did. "
            "Build it with the same code and options, and register its random tensors as buffers."
        )
    # Afterwards, or a layer with two names would get the mean back under its second.
    module.load_state_dict(_tensors(personal), strict=False)
    return TrainedModel(module.eval(), description)


def _tensors(arrays: Mapping[str, NDArray[Any]]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _schema(description: Mapping[str, Any]) -> Schema:
    names = {field.name for field in fields(Schema)} & description.keys()
    return Schema.from_keys({name: description[name] for name in names})
