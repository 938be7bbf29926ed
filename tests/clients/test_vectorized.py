"""The vectorized trainer gives the sequential trainer's weights, or declines."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from studies import MODELS, Stack, job, losses, own, train, weights, write_clients
from torch import nn
from torch.func import vmap

from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.api import dry_run
from fedcmi_flwr.clients import worker
from fedcmi_flwr.clients.trainers import choice as choosing
from fedcmi_flwr.clients.trainers import vectorized
from fedcmi_flwr.clients.trainers.choice import ELEMENTWISE
from fedcmi_flwr.clients.trainers.rewrites import Rewrites
from fedcmi_flwr.strategies.interface import Task
from fedcmi_flwr.study.traits import Key

PLAIN = {"model.name": f"{MODELS}:plain"}
MINI = {"train.batch_size": 4, "population.samples": 9}
ADAM = {"optimizer": {"name": "Adam", "options": {"eps": 1e-3}}, "train.lr": 0.02}
MOMENTUM = {"optimizer.options": {"momentum": 0.9, "weight_decay": 0.1}, "train.lr": 0.1}
PROX = {"strategy.name": "FedProx", "strategy.options": {"proximal_mu": 0.7}}
PRIVATE = {"privacy": {"level": "record", "noise": 0.5, "clip": 0.8}}
SOURCE = """
import random
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(input_shape[0], 8), nn.Linear(8, outputs)
        {start}

    def forward(self, x):
        x = self.first(x).tanh()
        {middle}
        return self.last(x)

def losses(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return dict(penalized=loss + 0.1 * model.last.weight.square().sum(), plain=loss)

class Text(nn.Module):
    def __init__(self, vocabulary, outputs, dropout=0.0):
        super().__init__()
        self.ids = nn.Embedding(vocabulary, 8, padding_idx=0)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout)
        self.last = nn.Linear(8, outputs)

    def forward(self, x, attention_mask):
        x = self.block(self.ids(x).transpose(0, 1), src_key_padding_mask=attention_mask == 0)
        return self.last(x.mean(0))
"""


def net(start="", middle=""):
    return {"model.name": own(SOURCE.format(start=start, middle=middle)) + ":Net"}


def dropping():
    return net("self.drop = nn.Dropout(0.3)", "x = self.drop(x)")


def uneven():
    return write_clients("d.npz", [2, 4, 9, 9, 30, 17, 6, 12, 14, 7]) | {"design.kind": "split"}


def text():
    rng = np.random.default_rng(0)
    rows = ["".join(rng.choice([*"abc"], rng.integers(2, 7))) for _ in range(150)]
    Path("d.csv").write_text("said,y\n" + "".join(f"{row},{row[0]}\n" for row in rows))
    data = {"source": "d.csv", "text": "said", "label": "y", "length": 6}
    return {
        "data": data,
        "population.partition": "iid",
        "model.name": net()["model.name"][:-3] + "Text",
    }


def close(one, other):
    np.testing.assert_allclose(one, other, atol=1e-5, rtol=0)


def choice(keys):
    return Stack(keys).plan.preflights[0].choice


def matches(keys, pads=False):
    fast = Stack(keys)
    assert (fast.runs[0].setup.trainer, fast.runs[0].setup.pads) == ("vectorized", pads)
    start = fast.weights
    close(fast.play(), Stack(keys).using("sequential").play())
    assert np.abs(fast.weights - start).max() > 1e-4


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_elementwise_optimizer_stops_with_its_clients_last_step(name):
    keys = {"optimizer.name": name, "train.batch_size": 4, "train.lr": 0.01}
    matches(PLAIN | uneven() | keys, pads=True)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        MINI | ADAM,
        MOMENTUM | {"train.clip": 0.3},
        MINI | PROX,
        {"optimizer.options": {"momentum": 0.8, "nesterov": True, "foreach": True}},
        MOMENTUM | PROX | {"train.clip": 0.3},
        MINI | {"train.fraction": 0.5, "train.lr_decay": 0.5},
        MINI | {"train.centralized": True},
        {"strategy.name": "FedMedian"},
        {"strategy.name": f"{MODELS}:HalvesTheRate"},
        {"privacy": {"level": "client", "noise": 0.1, "clip": 0.2}},
        PRIVATE,
        PRIVATE | ADAM | PROX | {"train.batch_size": 1, "train.clip": 0.5},
    ],
)
def test_a_users_module_matches_the_reference(keys):
    matches(net("self.unused = nn.Parameter(torch.ones(2))") | keys)


@pytest.mark.parametrize("keys", [ADAM, PRIVATE | MINI, {"train.clip": 0.1}])
def test_built_in_models_use_it_where_their_own_trainer_declines(keys):
    matches(keys | {"model.hidden": [16]})


@pytest.mark.parametrize("model", [PLAIN, {}])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.batch_size": 1, "train.lr": 0.05},
        MOMENTUM | PROX | {"train.batch_size": 3, "train.clip": 0.5},
        ADAM | {"train.batch_size": 5, "train.fraction": 0.6, "strategy.name": "FedMedian"},
    ],
)
def test_uneven_clients_share_groups(model, keys):
    matches(model | uneven() | keys, pads=True)


def test_a_large_built_in_model_keeps_its_own_trainer_on_uneven_clients():
    assert choice(uneven() | {"model.hidden": [100, 100]}).trainer == "batched"


def test_a_model_may_write_into_its_inputs():
    matches(net("self.first.register_forward_pre_hook(lambda _, given: given[0].mul_(2))"))


WIDE = "self.a, self.b = nn.Linear(8, 20), nn.Linear(20, 8, False)", "x = self.b(self.a(x))"
NORM = "self.norm = nn.BatchNorm1d(8); self.first.requires_grad_(False)", "x = self.norm(x)"
COUNTS = "self.register_buffer('n', torch.tensor(0))", "if self.training: self.n = self.n + 1"
TIED = (
    "self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8); self.b.weight = self.a.weight",
    "x = self.b(self.a(x))",
)
HEADS = (
    "self.heads = nn.MultiheadAttention(2, 1)",
    "x = self.heads(*[x.view(-1, 4, 2).transpose(0, 1)] * 3)[0].transpose(0, 1).flatten(1)",
)
CAUSAL = (
    "",
    "x = F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 2)] * 3, is_causal=True).flatten(1)",
)


POOLED = (
    "self.a = nn.Conv2d(1, 4, 3, 1, 'same'); self.b = nn.Conv2d(4, 2, 1, groups=2, bias=False)",
    "x = self.b(F.max_pool2d(self.a(x.repeat(1, 2).view(-1, 1, 4, 4)), 2)).view(-1, 8)",
)
FROZEN_AND_NORMED = (
    "self.a = nn.Conv2d(2, 8, 1).requires_grad_(False); self.norm = nn.BatchNorm2d(8)",
    "x = F.adaptive_avg_pool2d(F.max_pool2d(self.norm(self.a(x.view(-1, 2, 2, 2))), 1), 1)"
    ".flatten(1)",
)


@pytest.mark.parametrize("keys", [MINI | MOMENTUM, PRIVATE])
def test_convolutions_with_pooling(keys):
    matches(net(*POOLED) | keys)


@pytest.mark.parametrize("parts", [NORM, COUNTS, TIED, HEADS, CAUSAL, WIDE, FROZEN_AND_NORMED])
def test_buffers_frozen_and_tied_weights_and_attention(parts):
    matches(net(*parts) | MINI | MOMENTUM)


@pytest.mark.parametrize("keys", [MINI, PRIVATE])
def test_own_losses_may_read_the_weights(keys):
    model = net()
    matches(model | keys | {"model.losses": model["model.name"][:-3] + "losses"})


@pytest.mark.parametrize("keys", [MINI | MOMENTUM, PRIVATE])
def test_a_transformer_on_ids_with_a_mask(keys):
    matches(text() | keys)


@pytest.mark.parametrize("task", ["regression", "multi-label"])
def test_other_tasks_with_the_built_in_model(task):
    x = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)
    np.savez("d.npz", x=x, y=x[:, :3] if task == "regression" else x[:, :3] > 0)
    matches({"data": {"source": "d.npz", "task": task}, "population.partition": "iid"} | ADAM)


def test_inputs_by_name():
    source = """
    class Two(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.by_kind = nn.Embedding(4, 3)

        def forward(self, values, kind):
            return super().forward(values) + self.by_kind(kind)
    """
    rng = np.random.default_rng(0)
    np.savez("d.npz", x=rng.normal(size=(99, 5)), k=rng.integers(4, size=99), y=np.arange(99) % 3)
    data = {"source": "d.npz", "batch": {"values": "x", "kind": "k", "label": "y"}}
    matches({"data": data, "population.partition": "iid", "model.name": own(source) + ":Two"})


@pytest.mark.parametrize("keys", [ADAM | {"train.clip": 1.0}, PRIVATE, None])
def test_a_run_that_overflows_leaves_its_group_alone(keys):
    stack = Stack(PLAIN | keys if keys else net(*POOLED))
    good, bad = (run.request(Task([0, 1], run.state.weights), 1) for run in stack.runs)
    bad = replace(bad, shared={"weights": bad.weights * np.nan})
    lost, kept = stack.worker.train([bad, good])
    assert (lost.finite, kept.finite) == (False, True)
    close(kept.arrays["update"], stack.worker.train([good])[0].arrays["update"])


@pytest.mark.parametrize(
    "parts",
    [
        ("self.norm = nn.BatchNorm1d(8)", "x = self.norm(x)"),
        ("", "x = x - 1e-3 * x.mean(0) * self.training"),
        ("", "x = x / len(x) if self.training else x"),
    ],
)
def test_a_model_that_mixes_records_in_training_gets_no_padding(parts):
    keys = net(*parts) | write_clients("d.npz", [5, 9, 9, 30, 17, 6]) | {"design.kind": "split"}
    matches(keys, pads=False)


@pytest.mark.parametrize(
    ("start", "middle"),
    [
        ("", "x = x + 0 * torch.randn_like(x)"),
        ("", "x = x * (random.random() < 2)"),
        ("", "x = x * (np.random.rand() < 2)"),
        ("self.rng = np.random.default_rng(0)", "self.rng.random()"),
        ("", "x = F.dropout(x)"),  # also in eval mode
        ("self.calls = 0", "self.calls += 1"),
        ("self.seen = []", "self.seen.append(1)"),
        ("self.register_buffer('n', torch.zeros(1), False)", "self.n += 1"),
        ("self.register_buffer('n', torch.zeros(1))", "self.n += 1"),
        ("self.last.bias.register_hook(lambda g: g.clamp(-9, 9))", ""),
        ("", "if x.requires_grad: x.register_hook(lambda g: g.clamp(-9, 9))"),
        ("self.norm = nn.BatchNorm1d(8, track_running_stats=False)", "x = self.norm(x)"),
        ("", "if x.sum() > 1e9: x = -x"),
        ("self.held = [self.first.bias]", "x = x + self.held[0]"),
        ("self.lstm = nn.LSTM(8, 8)", ""),
        ("self.conv = nn.Conv2d(1, 1, 1)", ""),
        ("self.wide = nn.Linear(400, 400)", ""),
        ("self.wide = nn.Linear(2, 2).double()", ""),
    ],
)
def test_a_model_that_it_would_get_wrong_or_slow_down_is_declined(start, middle):
    assert choice(net(start, middle)).trainer == "sequential"


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer.name": "Adafactor"},
        {"optimizer.name": "LBFGS"},
        {"method.name": "scaffold"},
        {"model.personal": ["3.*"]},
        {"train.precision": "bfloat16"},
    ],
)
def test_a_key_that_it_does_not_implement_is_declined(keys):
    assert choice(PLAIN | keys).trainer == "sequential"


def test_a_key_added_later_is_declined(monkeypatch):
    monkeypatch.setitem(choosing.KEYS, "train.later", Key(default="as it was"))
    found = choice(uneven())
    assert found.trainer == "sequential"
    assert all(why.endswith("train.later") for why in found.declined)


def test_under_privacy_no_record_may_move_a_buffer():
    assert choice(net(*COUNTS) | PRIVATE).trainer == "sequential"


@pytest.mark.parametrize("kind", ["even", "uneven", "private", "attention"])
def test_dropout_does_not_depend_on_the_grouping(kind, monkeypatch):
    keys = dropping() | {"train.batch_size": 4}
    if kind == "attention":
        keys |= text() | {"model.options": {"dropout": 0.3}}
    keys |= {"uneven": uneven(), "private": PRIVATE}.get(kind, {})
    assert choice(keys).trainer != "sequential"
    usual = weights(keys, rounds=2)
    close(weights(keys, rounds=2, nodes=3), usual)
    close(weights(keys | {"design.runs": 5}, rounds=2)[:2], usual)
    monkeypatch.setattr(worker, "DENSE_CPU_BYTES", 1)
    close(weights(keys, rounds=2), usual)
    monkeypatch.setattr(vectorized.VectorizedTrainer, "drops", False)
    assert np.abs(weights(keys, rounds=2) - usual).max() > 1e-3


def test_each_task_and_round_has_masks_of_its_own():
    start = "self.register_buffer('kept', torch.zeros(200))"
    middle = "if self.training: self.kept = F.dropout(torch.ones(200), 0.5)"
    stack = Stack(net(start, middle))
    first, second = (stack.play()[:, -200:] for _ in range(2))
    # The mean of four clients' masks, each 0 or 2.
    assert np.std([first, second], axis=2) == pytest.approx(0.5, abs=0.08)
    assert np.abs(np.corrcoef([*first, *second]) - np.eye(4)).max() < 0.25


def masks(layer, shape, step=0):
    def twice(key):
        with Rewrites(key, step):
            return torch.stack([layer(torch.ones(shape) + 0 * key) for _ in range(2)])

    keys = np.random.default_rng(0).integers(2**32, size=40)
    return vmap(twice)(torch.from_numpy(keys).int() | 1).flatten(0, 1)


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_masks_have_their_rate_and_are_unrelated_across_tasks_calls_and_steps(probability):
    found = torch.cat([masks(nn.Dropout(probability), (20_000,), step) for step in (0, 1)])
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert (found == 0).float().mean(1).numpy() == pytest.approx(probability, abs=0.015)
    assert (found.corrcoef() - torch.eye(160)).abs().max() < 5 / 20_000**0.5


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Dropout1d(), (4, 5)),
        (nn.Dropout1d(), (4, 5, 6)),
        (nn.Dropout2d(inplace=True), (4, 5, 2, 3)),
    ],
)
def test_channels_drop_whole_as_torchs_do(layer, shape):
    def varies(found):
        return [bool(found.diff(dim=axis).any()) for axis in range(1, found.ndim)]

    true = torch.stack([layer(torch.ones(shape)) for _ in range(40)])
    assert varies(masks(layer, shape)) == varies(true)


def test_an_id_past_the_table_is_an_error_and_not_another_clients_row():
    def rows(ids, table):
        with Rewrites(None, 0):
            return nn.functional.embedding(ids, table)

    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        vmap(rows)(torch.tensor([[3], [0]]), torch.ones(2, 3, 4))


def test_noise_that_the_preflight_did_not_meet_stops_the_study():
    keys = net("", "if len(x) == 5: x = x + torch.randn_like(x)") | MINI
    with pytest.raises(RunError, match="random"):
        weights(keys)


@pytest.mark.parametrize(
    "more", [{}, {"train.alone": True}, {"evaluate.scores": True}, {"evaluate.adapt": 1}]
)
def test_a_whole_study_stores_the_references_losses(more, monkeypatch):
    keys = net(*NORM) | MOMENTUM | more
    together = train(keys, "together")
    monkeypatch.setattr(choosing, "MOST_WEIGHTS", 0)
    apart = train(keys, "apart")
    trainers = [own.manifest.points[0].facts.trainer for own in (together, apart)]
    assert trainers == ["vectorized", "sequential"]
    close(losses(together), losses(apart))


def test_a_ledger_keeps_to_the_trainer_that_it_began_with(monkeypatch):
    keys = dropping()
    with monkeypatch.context() as patch:
        patch.setattr(choosing, "MOST_WEIGHTS", 0)
        train(keys | {"design.runs": 1})
        whole = losses(train(keys, "whole"))
    said = dry_run(job(keys, "ledger"), lambda event: None)
    assert "(not vectorized: the ledger began with sequential)" in said
    assert np.array_equal(losses(train(keys)), whole)
    manifest = json.loads(Path("ledger/manifest.json").read_text())
    assert manifest["points"][0]["facts"]["trainer"] == "sequential"


def test_a_ledger_whose_trainer_now_declines_takes_no_more_runs(monkeypatch):
    keys = dropping()
    train(keys)
    monkeypatch.setattr(choosing, "ELEMENTWISE", ())
    assert train(keys).manifest.points[0].facts.trainer == "vectorized"
    with pytest.raises(InputError, match="vectorized"):
        train(keys | {"design.runs": 3})


def test_a_stopped_study_resumes_to_the_bit():
    keys = dropping() | uneven() | ADAM | {"train.batch_size": 4}

    def stop(event):
        if event.text == "round 2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(keys, listener=stop, checkpoint_every=1e-9)
    assert np.array_equal(losses(train(keys)), losses(train(keys, "unbroken")))
