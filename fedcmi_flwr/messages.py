"""Orders and answers as the contents of Flower messages."""

import json
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray

from fedcmi_flwr.orders import Answer, Order


def to_array(values: NDArray[Any]) -> Array:
    # Raw bytes are read back as a view, where Flower's own format is parsed and copied.
    return Array(values.dtype.str, values.shape, "raw", values.tobytes())


def from_array(array: Array) -> NDArray[Any]:
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)


def pack_orders(orders: list[Order], header: dict[str, str]) -> RecordDict:
    fields = [{k: v for k, v in vars(order).items() if k != "weights"} for order in orders]
    weights = {str(place): to_array(order.weights) for place, order in enumerate(orders)}
    return RecordDict(
        {
            "config": ConfigRecord({**header, "orders": json.dumps(fields)}),
            "weights": ArrayRecord(weights),
        }
    )


def unpack_orders(content: RecordDict) -> list[Order]:
    fields = json.loads(str(content.config_records["config"]["orders"]))
    weights = content.array_records["weights"]
    return [Order(**own, weights=from_array(weights[str(i)])) for i, own in enumerate(fields)]


def pack_answers(answers: list[Answer]) -> RecordDict:
    arrays = {
        f"{place}.{name}": to_array(values)
        for place, answer in enumerate(answers)
        for name, values in answer.items()
    }
    return RecordDict({"answers": ArrayRecord(arrays)})


def unpack_answers(content: RecordDict, count: int) -> list[Answer]:
    answers: list[Answer] = [{} for _ in range(count)]
    for key, array in content.array_records["answers"].items():
        place, _, name = key.partition(".")
        answers[int(place)][name] = from_array(array)
    return answers
