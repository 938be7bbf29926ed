"""Reading data as a study does, without training."""

from pathlib import Path

import pandas as pd
import pytest

from fedcmi_flwr.data.memory import read_data
from fedcmi_flwr.data.questions import AmbiguousDataError
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import Study


def given(data, seed=0, **keys):
    study = Study.model_validate({"seed": seed, "data": {"source": "python:table", **keys}})
    (dataset,) = read_data(data, [study])[1].values()
    return dataset


def codes(dataset):
    return [remark.code for remark in dataset.warnings]


def load(content, name="t.csv", **keys):
    """Write text, bytes or a DataFrame to a file, and read it as a study would."""
    if isinstance(content, pd.DataFrame):
        content.to_parquet(name) if name.endswith(".parquet") else content.to_csv(name, index=False)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(DataKeys(source=name, **keys))


def asked(read, *arguments, **keys):
    """Return the error with the questions that reading raises."""
    with pytest.raises(AmbiguousDataError) as raised:
        read(*arguments, **keys)
    return raised.value
