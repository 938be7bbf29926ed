"""Orders and answers as the contents of Flower messages.

A message's arrays travel end to end in one Flower Array. Hundreds of small ones would cost more
to build than their runs do to train, and real nodes upload each on its own.
"""

import json
import math
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray

from fedcmi_flwr.wire.requests import Reply, Request


def to_array(values: NDArray[Any]) -> Array:
    # Raw bytes are read back as a view, where Flower's own format is parsed and copied.
    return Array(values.dtype.str, values.shape, "raw", values.tobytes())


def from_array(array: Array) -> NDArray[Any]:
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)


def pack_orders(orders: list[Request], header: dict[str, str]) -> RecordDict:
    fields = [{k: v for k, v in vars(order).items() if k != "weights"} for order in orders]
    content = pack_arrays([{"weights": order.weights} for order in orders])
    content["config"] = ConfigRecord({**header, "orders": json.dumps(fields)})
    return content


def unpack_orders(content: RecordDict) -> list[Request]:
    fields = json.loads(str(content.config_records["config"]["orders"]))
    pairs = zip(fields, unpack_arrays(content), strict=True)
    return [Request(**own, weights=arrays["weights"]) for own, arrays in pairs]


def pack_arrays(parts: list[Reply]) -> RecordDict:
    layout = [{name: (a.dtype.str, a.shape) for name, a in part.items()} for part in parts]
    data = b"".join(a.ravel().data for part in parts for a in part.values())
    return RecordDict(
        {
            "layout": ConfigRecord({"tables": json.dumps(layout)}),
            "arrays": ArrayRecord({"bytes": Array("uint8", (len(data),), "raw", data)}),
        }
    )


def unpack_arrays(content: RecordDict) -> list[Reply]:
    data, offset = content.array_records["arrays"]["bytes"].data, 0
    parts: list[Reply] = []
    for layout in json.loads(str(content.config_records["layout"]["tables"])):
        parts.append({})
        for name, (dtype, shape) in layout.items():
            values = np.frombuffer(data, dtype, math.prod(shape), offset)
            parts[-1][name] = values.reshape(shape)
            offset += values.nbytes
    return parts
