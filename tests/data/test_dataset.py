import json
from dataclasses import asdict, replace

import numpy as np

from fedcmi_flwr.data.dataset import Dataset, Schema

IDS = np.arange(6).reshape(2, 3)
TEXT = Dataset(
    IDS,
    IDS + 1,
    None,
    task="next-token",
    more={"mask": np.ones_like(IDS)},
    vocabulary=9,
    batch=(("ids", "x"), ("attention", "mask")),
)


def test_a_schema_survives_json():
    schema = Schema.of(TEXT)
    assert Schema.from_keys(json.loads(json.dumps(asdict(schema)))) == schema
    assert (schema.outputs, schema.more) == (9, (("mask", (3,), "int64"),))


def test_every_reading_has_its_own_hash():
    bytes_ = Dataset(IDS.astype(np.uint8), np.eye(2, dtype=np.float32), None, task="regression")
    readings = [
        TEXT,
        replace(TEXT, vocabulary=10),
        replace(TEXT, batch=()),
        replace(TEXT, more={"mask": np.zeros_like(IDS)}),
        replace(TEXT, more={"other": np.ones_like(IDS)}),
        bytes_,
        replace(bytes_, pixels=True),
        replace(bytes_, task="multi-label"),
    ]
    assert len({dataset.hash for dataset in readings}) == len(readings)
