"""Where downloads and computed partitions are kept between studies."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError


def cache_folder() -> Path:
    """$FEDCMI_CACHE, else ~/.cache/fedcmi. Whoever writes there creates it."""
    return Path(os.environ.get("FEDCMI_CACHE") or "~/.cache/fedcmi").expanduser().absolute()


def cached_array(kind: str, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The array stored under `repr(key)`, computed by the first process that asks for it."""
    path = cache_folder() / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npy"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o700)  # a record's embedding is as private as the record
        with FileLock(path.with_suffix(".lock")):
            with suppress(OSError, ValueError, EOFError):  # absent or damaged
                return np.load(path, allow_pickle=False)
            array = compute()
            partial = path.with_suffix(".partial.npy")
            np.save(partial, array, allow_pickle=False)
            partial.replace(path)
            return array
    except OSError as error:
        raise InputError(f"Cannot use the cache: {error}. Point FEDCMI_CACHE elsewhere.") from error
