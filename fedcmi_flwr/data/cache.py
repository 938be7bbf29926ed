"""Where downloads and computed partitions are kept between studies."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """$FEDCMI_CACHE, else ~/.cache/fedcmi. Whoever writes there creates it."""
    return Path(os.environ.get("FEDCMI_CACHE") or "~/.cache/fedcmi").expanduser().absolute()
