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
    chunks: list[bytes | memoryview] = []

    def spell(value: Any) -> Any:
        """What JSON lacks. Its bytes go aside, each padded so that the next is aligned."""
        if isinstance(value, Request | Reply | Setup):
            return vars(value)
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        chunks.extend([array.ravel().data, bytes(-array.nbytes % 8)])
        return {"": ["bytes" if isinstance(value, bytes) else array.dtype.str, array.shape]}

    text = json.dumps(parts, default=spell)
    data = b"".join(chunks)
    arrays = ArrayRecord({"bytes": Array("uint8", (len(data),), "raw", data)})
    return RecordDict({"parts": ConfigRecord({"json": text}), "arrays": arrays})


def unpack_requests(content: RecordDict) -> list[Request]:
    return [Request(setup=Setup(**own.pop("setup")), **own) for own in _unpack(content)]


def unpack_replies(content: RecordDict) -> list[Reply]:
    return [Reply(**own) for own in _unpack(content)]


def field(content: Any, record: str, name: str) -> Any:
    """Flower's typed views, such as `array_records`, are cycles that keep a whole message alive."""
    return content[record][name]


def payload(content: RecordDict) -> bytes:
    return field(content, "arrays", "bytes").data


def _unpack(content: RecordDict) -> list[dict[str, Any]]:
    """Arrays come back as views of the message, where Flower's own format is parsed and copied."""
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
    return [own | {"by_seat": {int(k): v for k, v in own["by_seat"].items()}} for own in parts]
