"""What an engine tells whoever started it. From a ServerApp, events travel as lines of its log."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Literal

_MARK = "fedcmi-event "


@dataclass(frozen=True)
class Event:
    kind: Literal[
        "status",  # what is happening before the first round
        "started",  # the ServerApp runs, and `value` is its process id
        "progress",  # `value` is the share of the study that is done
        "note",  # something that the user should read
        "done",  # from real nodes, `text` is the results for a launcher that cannot see them
        "bad-input",
        "node-lost",
        "failed",
    ]
    text: str = ""
    value: float = 0.0
    at: float = field(default_factory=time.time)  # a log line arrives later

    def to_line(self) -> str:
        return _MARK + json.dumps(asdict(self))


Listener = Callable[[Event], None]


def from_line(line: str) -> Event | None:
    _, found, rest = line.partition(_MARK)
    return Event(**json.JSONDecoder().raw_decode(rest)[0]) if found else None
