"""The global generators of whichever frameworks an app has imported."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedcmi_flwr.helpers.global_state import reseed


def seed_process(seed: int) -> None:
    """Seed every generator that an app is likely to draw from. Keras takes seeds from `random`."""
    reseed(seed)
    # This is where `np.random.default_rng()` gets a seed when it is given none.
    vars(np.random.bit_generator)["randbits"] = random.getrandbits
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)  # also those of GPUs
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
    if mlx := sys.modules.get("mlx.core"):
        mlx.random.seed(seed)


class Stream:
    """A state of the generators, as another process would have. It starts as the present one."""

    def __init__(self) -> None:
        self._state = _get_state()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Draw from this stream, and leave the generators as they were."""
        outer = _get_state()
        _set_state(*self._state)
        try:
            yield
        finally:
            self._state = _get_state()
            _set_state(*outer)


def _get_state() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state()  # noqa: NPY002


def _set_state(of_python: Any, of_numpy: Any, of_torch: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)  # noqa: NPY002
    if of_torch is not None:
        sys.modules["torch"].set_rng_state(of_torch)
