"""Problems small enough to enumerate, and their file."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.traits import Section

MAX_CELLS = 10**7
MAX_LOSS_VALUES = 64

Source = str | os.PathLike[str] | Mapping[str, Any]
Row = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)]
Table = Annotated[list[Row], Field(min_length=1)]


class Learner(Section):
    type: Literal["erm", "gibbs", "vote"]
    ties: Literal["first", "uniform"] = "first"
    beta: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _beta_is_for_gibbs(self) -> Self:
        if (self.type == "gibbs") != (self.beta is not None):
            raise ValueError("a gibbs learner needs beta, and no other takes it")
        return self


class Toy(Section):
    name: str
    K: Annotated[int, Field(ge=1)]
    n: Annotated[int, Field(ge=1)]
    meta_probs: Row  # [kind of client]
    client_probs: Table  # [kind of client, record]
    loss_table: Table  # [model, record]
    learner: Learner
    failure: Annotated[float, Field(gt=0, lt=1)] = 0.05
    expected: Any = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.client_probs) != len(self.meta_probs):
            raise ValueError("client_probs needs one row for each entry of meta_probs")
        widths = {len(row) for row in (*self.client_probs, *self.loss_table)}
        if len(widths) > 1 or min(widths) < 2:
            raise ValueError(
                "every row of client_probs and loss_table needs one entry for each possible "
                f"record, and at least 2, but their lengths are {sorted(widths)}"
            )
        rows = {f"client_probs[{kind}]": row for kind, row in enumerate(self.client_probs)}
        for name, probs in {"meta_probs": self.meta_probs, **rows}.items():
            if not math.isclose(sum(probs), 1, abs_tol=1e-6):
                raise ValueError(f"{name} must add up to 1, not {sum(probs):.7g}")
        return self

    @model_validator(mode="after")
    def _enumerable(self) -> Self:
        rows, records = max(len(self.loss_table), len(self.meta_probs)), len(self.loss_table[0])
        power = 2 * max(self.K * self.n, self.n + 1)
        # The first test keeps a huge power from being computed.
        if power > math.log2(MAX_CELLS) or rows * records**power > MAX_CELLS:
            raise ValueError(
                f"it is too large to enumerate: {rows} x {records}^{power} cells, and the limit is "
                f"{MAX_CELLS:,}. Lower K, n or the number of possible records."
            )
        if len({loss for row in self.loss_table for loss in row}) > MAX_LOSS_VALUES:
            raise ValueError(
                f"it is too large to enumerate: the limit is {MAX_LOSS_VALUES} distinct values in "
                "loss_table. Round them."
            )
        return self


def read_toys(source: Source) -> list[Toy]:
    """Read the toys of a file or of its parsed content, and refuse a bad one before any work."""
    content = source if isinstance(source, Mapping) else _parse(Path(source))
    if not isinstance(content, Mapping) or set(content) != {"toys"}:
        raise InputError('the input must be {"toys": [...]}, with no other key')
    if not isinstance(content["toys"], list) or not content["toys"]:
        raise InputError('"toys" must be a list of at least one problem')
    return [_validate(keys, position) for position, keys in enumerate(content["toys"])]


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def _validate(keys: Any, position: int) -> Toy:
    if not isinstance(keys, dict):
        raise InputError(f"toys[{position}] must be an object with the keys of a problem")
    try:
        return Toy.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        toy = f"toy {keys['name']!r}" if "name" in keys else f"toys[{position}]"
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        parts = toy, key.removeprefix("."), first["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, parts))) from None
