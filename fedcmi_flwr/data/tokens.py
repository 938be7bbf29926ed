"""Texts as token ids: by characters, or by a Hugging Face tokenizer."""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError, explain
from fedcmi_flwr.study.data_keys import CHARACTERS, DataKeys, is_tokenizer_name

FILE = "tokenizer.json"
# Where a tokenizer has no token for padding, its models pad with the one that ends a text.
PADDING_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: list[NDArray[np.int64]]  # each text's
    cut: list[bool]  # whether each text lost its end
    vocabulary: int
    padding: int
    unknown: int | None  # the id of whatever is not in the vocabulary


def tokenize(texts: Sequence[str], data: DataKeys, limit: int | None) -> Tokens:
    """Each text's ids, at most `limit` of them, without padding."""
    if data.tokenizer == CHARACTERS:
        return _by_characters(texts, data.alphabet or alphabet_of(texts), limit)
    return _by_tokenizer(texts, _load(data.tokenizer), limit)


def alphabet_of(texts: Iterable[str]) -> str:
    return "".join(sorted({character for text in texts for character in set(_composed(text))}))


def _composed(text: str) -> str:
    """An accent can be a character of its own, as macOS often writes it."""
    return unicodedata.normalize("NFC", text)


def _by_characters(texts: Sequence[str], alphabet: str, limit: int | None) -> Tokens:
    """0 is padding, the alphabet counts from 1, and the last id is for any other character."""
    ids = {character: id_ for id_, character in enumerate(alphabet, start=1)}
    if len(ids) < len(alphabet):
        raise InputError("data.alphabet lists a character twice.")
    unknown = len(ids) + 1
    texts = list(map(_composed, texts))
    return Tokens(
        ids=[np.array([ids.get(c, unknown) for c in text[:limit]], np.int64) for text in texts],
        cut=[limit is not None and len(text) > limit for text in texts],
        vocabulary=unknown + 1,
        padding=0,
        unknown=unknown,
    )


def _by_tokenizer(texts: Sequence[str], tokenizer: Any, limit: int | None) -> Tokens:
    vocabulary = tokenizer.get_vocab()
    known = (vocabulary[token] for token in PADDING_TOKENS if token in vocabulary)
    padding = tokenizer.padding["pad_id"] if tokenizer.padding else next(known, 0)
    # The file stores whatever padding and truncation were last used with it.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = tokenizer.num_special_tokens_to_add(False)
    if limit is not None and limit <= added:
        raise InputError(f"data.length must be above {added}, the tokens that data.tokenizer adds.")
    # One at a time, since a batch starts threads, which then complain at every fork.
    ids = [np.array(tokenizer.encode(text).ids, np.int64) for text in texts]
    cut = [limit is not None and len(own) > limit for own in ids]
    if any(cut):
        tokenizer.enable_truncation(limit)  # unlike a slice, this keeps a closing token
        for index in np.flatnonzero(cut).tolist():
            ids[index] = np.array(tokenizer.encode(texts[index]).ids, np.int64)
    unknown = vocabulary.get(getattr(tokenizer.model, "unk_token", None))
    return Tokens(ids, cut, max(vocabulary.values()) + 1, padding, unknown)


def _load(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError(
            f'data.tokenizer = "{name}" needs tokenizers: pip install "fedcmi-flwr[text]"'
        ) from error
    path = _download(name) if is_tokenizer_name(name) else Path(name)
    file = path / FILE if path.is_dir() else path
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"data.tokenizer: cannot read {file}: {error}. A tokenizer's `save_pretrained` writes "
            f"a {FILE}."
        ) from error


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    # The cache comes first: that needs no network, and gives every process the same revision.
    with suppress(OSError, ValueError):
        return Path(hf_hub_download(name, FILE, local_files_only=True))
    try:
        return Path(hf_hub_download(name, FILE))
    except Exception as error:  # its HTTP client's errors have no common class
        raise InputError(
            f"data.tokenizer: Hugging Face gave no {FILE} for {name!r}. If that is a folder, write "
            f'"./{name}". {explain(error).splitlines()[0]}'
        ) from error
