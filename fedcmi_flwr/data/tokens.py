"""Texts as token ids: by characters, or by a Hugging Face tokenizer."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.study.data_keys import CHARACTERS, DataKeys, is_tokenizer_name

FILE = "tokenizer.json"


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
    return _by_tokenizer(texts, data, limit)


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


def _by_tokenizer(texts: Sequence[str], data: DataKeys, limit: int | None) -> Tokens:
    tokenizer = _load(data.tokenizer)
    vocabulary = tokenizer.get_vocab()
    padding = _padding(tokenizer, data)
    # The file stores whatever padding and truncation were last used with it.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = tokenizer.num_special_tokens_to_add(False)
    if limit is not None and limit <= added:
        raise InputError(f"data.length must be above {added}, the tokens that data.tokenizer adds.")
    # One at a time, since a batch starts threads, which then complain at every fork.
    ids = [np.array(tokenizer.encode(text).ids, np.int64) for text in texts]
    cut = [limit is not None and len(text_ids) > limit for text_ids in ids]
    if any(cut):
        tokenizer.enable_truncation(limit)  # unlike a slice, this keeps a closing token
        for index in np.flatnonzero(cut).tolist():
            ids[index] = np.array(tokenizer.encode(texts[index]).ids, np.int64)
    unknown = vocabulary.get(getattr(tokenizer.model, "unk_token", None))
    return Tokens(ids, cut, max(vocabulary.values()) + 1, padding, unknown)


def _padding(tokenizer: Any, data: DataKeys) -> int:
    """Return the id to pad with. A classifier finds a text's end by it, so it is never guessed."""
    token = data.pad_token or _special_token(data.tokenizer, "pad_token")
    if token is not None:
        if (token_id := tokenizer.token_to_id(token)) is None:
            raise InputError(f"data.tokenizer has no token {token!r}. Set data.pad_token to one.")
        return token_id
    if tokenizer.padding:
        return tokenizer.padding["pad_id"]
    of_model = _config(data.tokenizer, "config.json").get("pad_token_id")
    if isinstance(of_model, int) and 0 <= of_model < tokenizer.get_vocab_size():
        return of_model
    if data.task == "next-token":
        return 0  # the padding follows every target, and so reaches no loss
    special = [added.content for added in tokenizer.get_added_tokens_decoder().values()]
    likely = _special_token(data.tokenizer, "eos_token") or next(iter(special), "TOKEN")
    raise InputError(
        "data.tokenizer names no padding token. Give the one that is your model's `pad_token_id`, "
        f"such as:\ndata.pad_token = {json.dumps(likely, ensure_ascii=False)}"
    )


def _special_token(name: str, role: str) -> str | None:
    """Look up a token such as "pad_token" where `save_pretrained` writes it."""
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        if token := _config(name, file).get(role):
            return str(token.get("content") if isinstance(token, dict) else token)
    return None


def _config(name: str, file: str) -> dict[str, Any]:
    """Read a JSON file that lies beside the tokenizer, if there is one."""
    if is_tokenizer_name(name):
        path = _download(name, file)
    else:
        path = Path(name, file) if Path(name).is_dir() else Path(name).with_name(file)
    if path is None or not path.is_file():
        return {}
    with blaming(f"data.tokenizer: cannot read {path}"):
        return dict(json.loads(path.read_bytes()))


def _load(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError(
            f'data.tokenizer = "{name}" needs tokenizers: pip install "fedcmi-flwr[text]"'
        ) from error
    path = _download(name, FILE) if is_tokenizer_name(name) else Path(name)
    if path is None:
        raise InputError(
            f"data.tokenizer: Hugging Face has no {FILE} for {name!r}, or cannot be reached. If "
            f'that is a folder, write "./{name}".'
        )
    file = path / FILE if path.is_dir() else path
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"data.tokenizer: cannot read {file}: {error}. A tokenizer's `save_pretrained` writes "
            f"a {FILE}."
        ) from error


def _download(name: str, file: str) -> Path | None:
    """Fetch a file from Hugging Face. Return None if it has none, or none is cached offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    # The cache comes first: that needs no network, and gives every process the same revision.
    with blaming(f'data.tokenizer: no {file} for {name!r}. If that is a folder, write "./{name}"'):
        if (cached := try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, file))
    return None
