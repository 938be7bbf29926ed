"""Reading data as `run(data=...)` does, without training."""

from fedcmi_flwr.data.memory import read_data
from fedcmi_flwr.study.keys import Study


def given(data, seed=0, **keys):
    study = Study.model_validate({"seed": seed, "data": {"source": "python:table", **keys}})
    (dataset,) = read_data(data, [study])[1].values()
    return dataset


def codes(dataset):
    return [remark.code for remark in dataset.warnings]
