"""How a study key declares its own traits, so that no other code keeps a list of keys."""

import ast
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Pair = Annotated[list[float], Field(min_length=2, max_length=2)]


class Section(BaseModel):
    """A frozen table that refuses unknown keys, other types, and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Key:
    """A key's traits, given in its annotation. A key without them has these defaults.

    Args:
        kind: A "path" is made absolute. "code" may be `file.py:name` or `module:name`, which then
            travels with the job, and whose digest stands for it in the identity.
        is_name: For a "path", which of its values are names instead.
        identity: Whether it can change a loss, and so must match for a ledger to resume.
        sweepable: False for a key that only says how many runs to train.
        most: The largest number that it may hold. It is checked as a study file is
            read, and is no part of the type, so that a stored study is never held to it.
        applies: Whether a study uses it. Where it does not, giving it is an error.
        needs: What it takes to apply, for that error.
        choices: Names that match in any letter case. Those of a `Literal` need not be listed.
        default: Filled in from the field. It is None where it depends on other keys.
        field: Filled in with the table that defines it, and its name there.

    Example:
        alpha: Annotated[float, Key(applies=is_dirichlet, needs='partition = "dirichlet"')] = 0.5
    """

    kind: Literal["value", "path", "code"] = "value"
    is_name: Callable[[str], bool] = lambda value: False
    identity: bool = True
    sweepable: bool = True
    most: float = math.inf
    applies: Callable[[Any], bool] = lambda study: True
    needs: str = ""
    choices: tuple[str, ...] = ()
    default: Any = None
    field: tuple[type[Section], str] = (Section, "")

    @property
    def description(self) -> str:
        """The docstring below the field. pydantic would read them all at each start, in 60 ms."""
        table, name = self.field
        definition: Any = ast.parse(inspect.getsource(table)).body[0]
        for line, below in pairwise(definition.body):
            is_field = isinstance(line, ast.AnnAssign) and ast.unparse(line.target) == name
            if is_field and isinstance(below, ast.Expr):
                return " ".join(ast.literal_eval(below.value).split())
        return ""


def only_with(key: str, *values: Any, **traits: Any) -> Key:
    """Return the traits of a key that applies where another key has one of these values."""
    section, name = key.split(".")
    return Key(
        applies=lambda study: getattr(getattr(study, section), name) in values,
        needs=f"{key} = " + " or ".join(f'"{value}"' for value in values),
        **traits,
    )
