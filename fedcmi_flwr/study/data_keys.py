"""The keys of `[data]`. `docs/data.md` explains them."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from fedcmi_flwr.study.traits import Count, Key, Pair, Section, only_with

DOWNLOADS = ("mnist", "fashion-mnist", "cifar10", "qmnist")
SOURCES_WITHOUT_CLIENTS = ("digits", "mnist", "fashion-mnist", "cifar10")
BUILT_IN_SOURCES = (*SOURCES_WITHOUT_CLIENTS, "qmnist", "gaussian")


def _files(needs: str, *other_than: str) -> Key:
    return Key(
        applies=lambda study: (
            study.data.source not in BUILT_IN_SOURCES
            and Path(study.data.source).suffix.lower() not in other_than
        ),
        needs=f"a data.source that is {needs}",
    )


FILES = _files("a file or a folder")
TABLES = _files("a table", ".npz")
# How a file is read shows in the data's hash.
DELIMITED = replace(_files("a delimited table", ".npz", ".parquet"), identity=False)


class DataKeys(Section):
    source: Annotated[str, Key("path", BUILT_IN_SOURCES.__contains__, identity=False)] = "digits"
    root: Annotated[
        str | None, only_with("data.source", *DOWNLOADS, kind="path", identity=False)
    ] = None
    label: Annotated[str | None, FILES] = None
    client: Annotated[str | None, FILES] = None
    task: Annotated[Literal["classes", "regression"] | None, FILES] = None
    classes: Annotated[list[int] | list[str] | None, FILES] = None
    features: Annotated[list[str] | None, TABLES] = None
    ignore: Annotated[list[str], TABLES] = []
    categories: Annotated[dict[str, list[str] | list[int]], TABLES] = {}
    standardize: Annotated[bool, TABLES] = True
    scaling: Annotated[dict[str, Pair], TABLES] = {}
    separator: Annotated[str | None, DELIMITED] = None
    decimal: Annotated[Literal[".", ","], replace(TABLES, identity=False)] = "."
    header_row: Annotated[Count | None, DELIMITED] = None
    encoding: Annotated[str, DELIMITED] = "utf-8-sig"
