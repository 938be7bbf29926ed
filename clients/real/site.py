"""A real node's settings, which no message can change, and what it keeps on its own disk."""

import hmac
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

import numpy as np
from flwr.supercore.utils import get_flwr_home
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedcmi_flwr.data.folders import client_name
from fedcmi_flwr.errors import InputError, RunError, printable
from fedcmi_flwr.helpers.disk import PRIVATE_FILE, PRIVATE_FOLDER, atomic
from fedcmi_flwr.wire.requests import Arrays

SECRET, LOG = "secret", "sent.log"


class Site(BaseModel):
    """The keys of `--node-config`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Path
    name: str
    client: str | None = None  # whose records it serves, if the file has several clients'
    share: Literal["sums", "records"] = "sums"
    min_records: Annotated[int, Field(ge=1, alias="min-records", strict=True)] = 10
    folder: Path

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Read a node's config. A misspelt key is refused, since it might be a stricter rule."""
        if "data" not in config:
            raise InputError("""it has no data: start it with --node-config 'data="/path/file"'""")
        name = str(config.get("name", config.get("client", client_name(Path(config["data"])))))
        given = {k: v for k, v in config.items() if k not in ("partition-id", "num-partitions")}
        folder = get_flwr_home() / "fedcmi" / quote(name, safe=" ")
        try:
            return cls(**{"folder": folder, **given, "name": name})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"--node-config {first['loc'][0]}: {first['msg']}") from None

    @property
    def least(self) -> int:
        """The fewest records that anything which leaves it may be of."""
        return self.min_records if self.share == "sums" else 1

    @cached_property
    def secret(self) -> bytes:
        """Random bytes that are made once, and that only the node's user can read."""
        file = self._path(SECRET)
        if not file.exists():
            with atomic(file, RunError) as stream:
                stream.write(secrets.token_hex(32).encode())
        return bytes.fromhex(file.read_text())

    def seed(self, public: int) -> int:
        """Return the seed of its folds, U and batches, in a study of this seed."""
        return public ^ int.from_bytes(self.secret)

    def keyed(self, text: str) -> str:
        """Return a hash that nobody else can compute, and so cannot test a guess against."""
        return hmac.new(self.secret, text.encode(), "sha256").hexdigest()[:16]

    def log(self, study: str, text: str) -> None:
        """Note what is about to be sent. If that cannot be noted, it is not sent."""
        file, now = self._path(LOG), f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
        file.touch(PRIVATE_FILE)
        with file.open("a", encoding="utf-8") as stream:
            print(printable(f'{now}, study "{study}": {text}', lines=False), file=stream)

    def keep(self, name: str, arrays: Arrays) -> None:
        """Write arrays that stay on the node."""
        with atomic(self._path(name), RunError) as stream:
            np.savez(stream, allow_pickle=False, **arrays)

    def kept(self, name: str) -> dict[str, Any]:
        """Read what `keep` wrote."""
        if not (self.folder / name).is_file():
            raise RunError("it has lost what it kept of this study. Train with a new --out.")
        with np.load(self.folder / name, allow_pickle=False) as arrays:
            return dict(arrays)

    def _path(self, name: str) -> Path:
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        (self.folder / name).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        return self.folder / name
