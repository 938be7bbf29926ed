"""Real nodes' own code without processes. As in a deployment, it starts afresh for each message."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedcmi_flwr.client_app import app
from fedcmi_flwr.engines.real_nodes import Nodes, train_on_nodes
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.internals import StandInGrid, stamp
from fedcmi_flwr.wire.messages import unpack_replies


class Sites(StandInGrid):
    """A node for each file. With `secret=0`, their folds are those of a simulation."""

    def __init__(self, files, secret=None, home="sites", **config):
        self.configs, self.replies = {}, []
        for node, file in enumerate(files, 2):
            folder = Path(home, Path(file).stem).absolute()
            if secret is not None:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "secret").write_text(f"{secret:064x}")
            rules = {key.replace("_", "-"): value for key, value in config.items()}
            self.configs[node] = {"data": str(file), "folder": str(folder), **rules}
        super().__init__(list(self.configs))

    def send_and_receive(self, messages, *, timeout=None):
        first = len(self.replies)
        for message in messages:
            stamp(message)
            node = message.metadata.dst_node_id
            try:
                reply = app(message, Context(1, node, self.configs[node], RecordDict(), {}))
            except (InputError, RunError) as error:
                failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
                reply = Message(failure, reply_to=message)
            self.replies.append(reply)
        return self.replies[first:]

    def run(self, keys, out="ledger", listener=lambda event: None):
        """Train a study on these nodes, and return its ledger's folder."""
        options = make_options(superlink="lab", timeout=0.1)
        job = make_job(read_study({}, keys, on_nodes=True), Path(out).absolute(), options, {})
        Path("job.json").write_text(job.model_dump_json())
        with mock.patch.object(job_delivery, "JOB_FILE", Path("job.json")):
            train_on_nodes(job, Nodes(self, 0.1, {}), listener)
        return Path(out)

    def sent(self):
        """Yield each array that left a node, and the numbers in each text, by name."""
        for reply in self.replies:
            if "arrays" not in reply.content:
                yield "text", np.array(list(_numbers(json.loads(reply.content["config"]["json"]))))
                continue
            for part in unpack_replies(reply.content):
                for arrays in (part.arrays, *part.by_seat.values()):
                    yield from arrays.items()


def _numbers(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value
