"""The global generators, which other people's code draws from."""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

_turn = threading.RLock()


def _release_in_fork() -> None:
    """A fork lacks the thread that holds the lock."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_fork)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Make threads take turns: a process has only one set of generators, streams and settings."""
    with _turn:
        yield


@contextmanager
def seeded(seed: int, device: Any = None) -> Iterator[None]:
    """Seed those of `random`, numpy and torch, with that device's, and put them back afterwards."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):  # whoever can draw from it has imported it
            gpus = [device] if device and device.type == "cuda" else []
            undo.enter_context(torch.random.fork_rng(gpus))
        reseed(seed, device)
        yield


def reseed(seed: int, device: Any = None) -> None:
    """Seed them again within `seeded`, which costs much less than to enter it again."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if device and device.type == "cuda":
            torch.cuda.manual_seed(seed)
