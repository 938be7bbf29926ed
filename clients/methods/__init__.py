"""What a client does in a round: one file for each method."""

from collections.abc import Callable

from fedcmi_flwr.clients.methods.sam import sam
from fedcmi_flwr.clients.methods.scaffold import scaffold
from fedcmi_flwr.clients.methods.sgd import sgd

# By `method.name`. Each takes a `Local`, and `method.options` by name.
METHODS: dict[str, Callable[..., None]] = {"sgd": sgd, "sam": sam, "scaffold": scaffold}
