"""A column of texts as records of `data.length` token ids."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import PADDING, Dataset
from fedcmi_flwr.data.tables.cells import as_prose
from fedcmi_flwr.data.tables.table import table_of
from fedcmi_flwr.data.tokens import Tokens, tokenize
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import CHARACTERS, DataKeys

MOST_UNKNOWN = 0.05  # the share of tokens outside the vocabulary that passes without a remark


def with_text(rows: Dataset, texts: pd.Categorical, data: DataKeys, file: str) -> Dataset:
    """Give a table's rows, which have labels and clients but no inputs yet, their texts."""
    predicts = data.task == "next-token"
    tokens = tokenize(texts.categories.tolist(), data, limit=None if predicts else data.length)
    pieces = [tokens.ids[code] for code in texts.codes]
    if predicts:
        rows, pieces = _cut(rows, pieces, data.length, file)
    x, mask = _inputs(pieces, tokens.padding, data.length, file)
    return replace(
        rows,
        x=x,
        more={"mask": mask},
        vocabulary=tokens.vocabulary,
        warnings=(*rows.warnings, *_lost_text(tokens, texts.codes, x[mask == 1], data)),
    )


def encode_texts(frame: pd.DataFrame, keys: DataKeys) -> dict[str, NDArray[np.int64]]:
    """Prepare new rows as the training texts were, each cut at data.length."""
    if not (keys.text and keys.alphabet):
        raise InputError("the model's file does not hold its tokenizer: pass token ids and a mask")
    table = table_of(frame, "the DataFrame")
    texts = as_prose(table.frame[table.find(keys.text, "the model")])
    if (texts == "").any():
        raise InputError(f"row {(texts == '').idxmax()} has no text in column {keys.text!r}")
    tokens = tokenize(texts.tolist(), keys, limit=keys.length)
    x, mask = _inputs(tokens.ids, tokens.padding, keys.length, table.name)
    return {"x": x, "mask": mask}


def _inputs(
    pieces: list[NDArray[np.int64]], padding: int, length: int, file: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the padded ids, and a mask that is 1 at real tokens."""
    x = _padded(pieces, length, file)
    return np.where(x == PADDING, padding, x), (x != PADDING).astype(np.int64)


def _cut(
    rows: Dataset, texts: list[NDArray[np.int64]], length: int, file: str
) -> tuple[Dataset, list[NDArray[np.int64]]]:
    """Return rows and inputs such that each token but a text's first is a target exactly once."""
    starts = [range(0, len(ids) - 1, length) for ids in texts]
    windows = [
        ids[start : start + length + 1]
        for ids, offsets in zip(texts, starts, strict=True)
        for start in offsets
    ]
    if not windows:
        raise InputError(f"{file} has no text of two tokens, so none to predict. Check data.text.")
    y = _padded([window[1:] for window in windows], length, file)
    client = None if rows.client is None else rows.client.repeat(list(map(len, starts)))
    return replace(rows, y=y, client=client), [window[:-1] for window in windows]


def _padded(pieces: list[NDArray[np.int64]], length: int, file: str) -> NDArray[np.int64]:
    check_memory(16 * len(pieces) * length, f"{file}, at data.length = {length},")  # and the mask
    padded = np.full((len(pieces), length), PADDING, np.int64)
    for row, piece in zip(padded, pieces, strict=True):
        row[: len(piece)] = piece
    return padded


def _lost_text(
    tokens: Tokens, codes: NDArray[np.int64], kept: NDArray[np.int64], data: DataKeys
) -> Iterator[Remark]:
    """Note text that the model will not see."""
    if np.take(tokens.cut, codes).mean() > 0.5:
        yield Remark(
            "texts-cut",
            f"Most texts are longer than data.length = {data.length} tokens, and lose their ends. "
            "Raise data.length to keep more of them.",
        )
    if tokens.unknown is not None and (kept == tokens.unknown).sum() > MOST_UNKNOWN * len(kept):
        key = "data.alphabet" if data.tokenizer == CHARACTERS else "data.tokenizer"
        yield Remark(
            "unknown-tokens",
            f"Over {MOST_UNKNOWN:.0%} of the tokens are not in {key}, and all count as one token.",
        )
