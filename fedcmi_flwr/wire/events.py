"""What an engine tells whoever started it. From a ServerApp, events travel as lines of its log."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal

from fedcmi_flwr.errors import InputError, NodeLostError, RunError, explain

_MARK = "fedcmi-event "
Kind = Literal["status", "progress", "note", "done", "bad-input", "node-lost", "failed"]
ERRORS: dict[Kind, type[Exception]] = {
    "bad-input": InputError,
    "node-lost": NodeLostError,
    "failed": RunError,
}


@dataclass(frozen=True)
class Event:
    """A `status` before the first round, `progress`, a `note` to read, or how a ServerApp ended."""

    kind: Kind
    text: str = ""
    value: float = 0.0  # for progress, the share of the study that is done
    at: float = field(default_factory=time.time)  # a log line arrives later


Listener = Callable[[Event], None]


def emit(event: Event) -> None:
    """Write an event to standard output, in one piece, as other threads log too."""
    sys.stdout.write(f"{_MARK}{json.dumps(asdict(event))}\n")
    sys.stdout.flush()


@contextmanager
def emitting_errors() -> Iterator[None]:
    """Emit an exception on its way out. Of a stranger's, emit the cause that Flower wrapped."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        ours = (Event(kind, str(error)) for kind, cls in ERRORS.items() if isinstance(error, cls))
        emit(next(ours, Event("failed", f"the Flower run failed: {explain(cause)}")))
        raise


def from_line(line: str) -> Event | None:
    """Return the event in a line of a log, if there is one."""
    _, mark, rest = line.partition(_MARK)
    return Event(**json.JSONDecoder().raw_decode(rest)[0]) if mark else None
