import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import asked, codes
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fedcmi_flwr.clients.real.catalog import read_own_file
from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.data.dataset import PADDING as P
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import KEYS, Study

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "film"]


def write(texts, file="t.csv", **columns):
    frame = pd.DataFrame({"text": texts, "y": np.arange(len(texts)) % 2, **columns})
    frame.to_parquet(file) if file.endswith(".parquet") else frame.to_csv(file)
    return file


def read(source, **keys):
    return load_dataset(DataKeys(source=source, text="text", **keys))


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    # Neither may reach the records.
    tokenizer.enable_padding(direction="left", pad_id=3, length=9)
    tokenizer.enable_truncation(3, direction="left")
    Path(folder).mkdir(parents=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    return folder


@pytest.mark.parametrize("file", ["t.csv", "t.parquet"])
def test_characters_are_truncated_and_padded(file):
    junk = {"note": ["1", "?", None], "client": ["p", "q", "p"]}
    dataset = read(write(["abcab", "NA", "c"], file, **junk), length=3)
    assert dataset.x.tolist() == [[3, 4, 5], [2, 1, 0], [5, 0, 0]]
    assert dataset.more["mask"].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    assert (dataset.x.dtype, dataset.vocabulary, dataset.outputs) == (np.int64, 7, 2)
    assert (dataset.client.tolist(), dataset.warnings) == (junk["client"], ())


def test_each_token_after_a_texts_first_is_a_target_once():
    file = write(["abcdef", "a", "", "fedc"], client=[*"pqrs"])
    dataset = read(file, task="next-token", length=3)
    assert dataset.x.tolist() == [[1, 2, 3], [4, 5, 0], [6, 5, 4]]
    assert dataset.y.tolist() == [[2, 3, 4], [5, 6, P], [5, 4, 3]]
    np.testing.assert_array_equal(dataset.more["mask"], dataset.y != P)
    assert (dataset.client.tolist(), dataset.outputs) == ([*"pps"], 8)


def test_accents_and_line_ends_are_read_one_way():
    assert read(write(["e\u0301\r\nb", "a"])).hash == read(write(["\xe9\nb", "a"])).hash


def test_lost_text_gets_a_remark():
    file = write(["abc", "cba", "a"])
    assert codes(read(file, length=2)) == ["texts-cut"]
    narrow = read(file, length=3, alphabet="ba")
    assert narrow.x.tolist() == [[2, 1, 3], [3, 1, 2], [2, 0, 0]]
    assert codes(narrow) == ["unknown-tokens"]


def test_copied_texts_are_a_question():
    texts = ["".join(row) for row in np.random.default_rng(0).choice([*"abcdefgh"], (50, 15))]
    assert asked(read, write(texts * 2)).suggestion == {"duplicates": "drop"}


def test_a_tokenizer_keeps_its_closing_token_and_pads_on_the_right():
    file, folder = write(["good", "bad film good film"]), write_tokenizer("words")
    dataset = read(file, tokenizer=folder, length=4)
    assert dataset.x.tolist() == [[1, 4, 2, 3], [1, 5, 6, 2]]
    assert dataset.more["mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert (dataset.vocabulary, dataset.warnings) == (7, ())
    cut = read(file, tokenizer=folder, length=4, task="next-token")
    assert cut.y.tolist() == [[4, 2, P, P], [5, 6, 4, 6], [2, P, P, P]]


def without_padding(folder, **files):
    file = Path(write_tokenizer(folder), "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"padding": None}))
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"tokenizer_config": {"pad_token": "film"}, "config": {"pad_token_id": 1}}, {}),
        ({"special_tokens_map": {"pad_token": {"content": "film"}}}, {}),
        ({"tokenizer_config": {"pad_token": None}, "config": {"pad_token_id": 6}}, {}),
        ({"tokenizer_config": {"pad_token": "[PAD]"}}, {"pad_token": "film"}),
    ],
)
def test_the_padding_token_is_the_declared_one(files, keys):
    folder = without_padding("words", **files)
    dataset = read(write(["good", "bad"]), tokenizer=folder, length=4, **keys)
    assert dataset.x.tolist() == [[1, 4, 2, 6], [1, 5, 2, 6]]


@pytest.mark.parametrize("config", [{"eos_token": "[SEP]"}, {"pad_token": "absent"}])
def test_the_padding_token_is_never_guessed(config):
    folder = without_padding("words", tokenizer_config=config)
    with pytest.raises(InputError, match=r"data\.pad_token"):
        read(write(["good", "bad"]), tokenizer=folder)


def test_a_hub_name_is_served_from_the_cache(monkeypatch):
    repository = Path("hub/models--someone--words")
    write_tokenizer(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    file = write(["good", "bad"])
    assert read(file, tokenizer="someone/words", length=3).x.tolist() == [[1, 4, 2], [1, 5, 2]]
    with pytest.raises(InputError, match=r'write "\./absent"'):
        read(file, tokenizer="absent")


def test_a_tokenizer_is_a_name_or_a_path():
    is_name = KEYS["data.tokenizer"].is_name
    Path("here").mkdir()
    assert all(map(is_name, ["characters", "gpt2", "someone/words-v1.5"]))
    assert not any(map(is_name, ["./words", "/a/b", "a/b/c", "~/a", "tokenizer.json", "here"]))


def test_a_batch_names_the_ids_and_the_mask():
    batch = {"input_ids": "text", "attention_mask": "mask", "labels": "y"}
    dataset = read(write(["a", "b"]), batch=batch)
    assert dataset.batch == (("input_ids", "x"), ("attention_mask", "mask"), ("labels", "y"))


def test_a_regression_label_is_standardized_beside_text():
    file = write(["ab", "b"], y=[10.5, 14.5])
    keys = {"data": {"source": file, "text": "text"}, "population": {"partition": "iid"}}
    dataset = Catalog().population(Study.model_validate(keys)).dataset
    assert (dataset.y.tolist(), dataset.label_scale) == ([[-1], [1]], 2)
    np.testing.assert_array_equal(dataset.x, read(file).x, strict=True)


def test_files_and_nodes_number_characters_alike():
    def node(file, **keys):
        data = {"source": "parts", "text": "text", "length": 2, **keys}
        return read_own_file(Site.of({"data": file}), Study.model_validate({"data": data}).data)

    Path("parts").mkdir()
    files = write(["ab", "b"], "parts/p.csv"), write(["bc", "c"], "parts/q.csv")
    together = read("parts", length=2)
    assert together.x.tolist() == [[1, 2], [2, 0], [2, 3], [3, 0]]
    assert together.more["mask"].shape == (4, 2)
    apart = np.concatenate([node(file, alphabet="abc").x for file in files])
    np.testing.assert_array_equal(apart, together.x)
    with pytest.raises(InputError, match=r"data\.alphabet"):
        node(files[0])


@pytest.mark.parametrize(
    ("texts", "keys", "message"),
    [
        (["a", ""], {"missing": "refuse"}, "row 3.*data.missing"),
        (["a", "b"], {"task": "next-token"}, "no text of two tokens"),
        (["a", "b"], {"alphabet": "aba"}, "a character twice"),
        (["a", "b"], {"label": "text"}, "as is data.label"),
        (["a", "b"], {"length": 10**9}, "at data.length"),
        (["a", "b"], {"tokenizer": "./nowhere"}, "cannot read nowhere"),
        (["a", "b"], {"tokenizer": "./words", "length": 2}, "must be above 2"),
    ],
)
def test_unusable_text(texts, keys, message):
    write_tokenizer("words")
    with pytest.raises(InputError, match=message):
        read(write(texts), **keys)


def test_token_ids_are_not_clustered_as_numbers():
    population = {"partition": "semantic", "pool": 2}
    keys = {"data": {"source": write([*"abcd"]), "text": "text"}, "population": population}
    with pytest.raises(InputError, match="token ids for quantities"):
        Catalog().population(Study.model_validate(keys))
