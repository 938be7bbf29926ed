"""Requests and replies as the contents of Flower messages.

A message's arrays travel end to end in one Flower Array. Hundreds of small ones would cost more
to build than their runs do to train, and real nodes upload each on its own.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedcmi_flwr.wire.requests import Reply, Request, Setup


def pack(parts: Sequence[Request | Reply]) -> RecordDict:
    """Return requests or replies as JSON, with their arrays in one binary payload."""
    chunks: list[bytes | memoryview] = []

    def encode(value: Any) -> Any:
        """Append an array to the payload, padded to 8 bytes, and return its dtype and shape."""
        if isinstance(value, Request | Reply | Setup):
            return vars(value)
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        chunks.extend([array.ravel().data, bytes(-array.nbytes % 8)])
        return {"": ["bytes" if isinstance(value, bytes) else array.dtype.str, array.shape]}

    text = json.dumps(parts, default=encode)
    data = b"".join(chunks)
    arrays = ArrayRecord({"bytes": Array("uint8", (len(data),), "raw", data)})
    return RecordDict({"parts": ConfigRecord({"json": text}), "arrays": arrays})


def unpack_requests(content: RecordDict) -> list[Request]:
    return [Request(setup=Setup(**part.pop("setup")), **part) for part in _unpack(content)]


def unpack_replies(content: RecordDict) -> list[Reply]:
    return [Reply(**part) for part in _unpack(content)]


def field(content: Any, record: str, name: str) -> Any:
    """Return a record's field, without Flower's typed views, whose cycles keep a message alive."""
    return content[record][name]


def payload(content: RecordDict) -> bytes:
    return field(content, "arrays", "bytes").data


def _unpack(content: RecordDict) -> list[dict[str, Any]]:
    """Return each part's fields. Its arrays are views of the message, and not copies."""
    data, offset = payload(content), 0

    def read(keys: dict[str, Any]) -> Any:
        nonlocal offset
        if list(keys) != [""]:
            return keys
        dtype, shape = keys[""]
        values = np.frombuffer(data, "u1" if dtype == "bytes" else dtype, math.prod(shape), offset)
        offset += values.nbytes + -values.nbytes % 8
        return values.tobytes() if dtype == "bytes" else values.reshape(shape)

    parts = json.loads(field(content, "parts", "json"), object_hook=read)
    return [part | {"by_seat": {int(k): v for k, v in part["by_seat"].items()}} for part in parts]
