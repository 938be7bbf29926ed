"""What can be known of training on a GPU without one."""

import numpy as np
import pytest
import torch
from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources
from scipy import stats
from studies import MODELS, Stack, losses, own, train, weights, write_clients, write_images
from torch import nn

from benchmarks.stand_in_gpu import DEVICE, Counts, stand_in_gpu
from fedcmi_flwr import InputError
from fedcmi_flwr.clients import devices
from fedcmi_flwr.clients.methods.local import RecurrentInFloat32
from fedcmi_flwr.clients.model import FrozenChangedError, NodeModel
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.engines.simulation import Actors
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.rounds import Rounds
from fedcmi_flwr.study.job import Options

OWN = {"model.name": f"{MODELS}:plain"}
MINI = {"train.batch_size": 3}
PRIVATE = {"privacy": {"level": "record", "noise": 0.5}}
SOURCE = """
DEVICE = torch.device("{device}")

class Moves(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(DEVICE))

def moves():
    return Moves(64, 10).to(DEVICE)

def train(model, loader, lr):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
        optimizer.step()
    return model.state_dict()

def adapted(depth):
    torch.manual_seed(0)  # as if pretrained
    frozen = [nn.Linear(8, 8).requires_grad_(False) for _ in range(depth)]
    return nn.Sequential(nn.Linear(64, 8), *frozen, nn.Linear(8, 10))

def convolves(width=4):
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, width, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(9 * width, 10))
"""


def code(device="meta"):
    return own(SOURCE.format(device=device), f"on_{device}.py")


def counts(keys, *, training=True, memory=2**33):
    """What a second round asks of the device: the first also uploads the data."""
    with stand_in_gpu(memory) as gpu:
        stack = Stack(keys | {"evaluate.count": 3})
        stack.rounds.connection = stack.grid.connection
        stack.rounds.play(1)
        gpu.counts = Counts()
        (stack.rounds.train if training else stack.rounds.evaluate)(2)
    return gpu.counts


@pytest.mark.parametrize(
    "keys",
    [
        MINI,
        {"strategy.name": "FedMedian"},
        OWN | MINI | {"optimizer.options": {"momentum": 0.5}, "evaluate.weights": "all"},
        OWN | {"method.name": "scaffold", "evaluate.adapt": 1},
        OWN | {"model.personal": ["3.*"], "evaluate.scores": True},
    ],
)
def test_a_study_on_a_device_stores_the_cpus_losses(keys):
    with stand_in_gpu() as gpu:
        there = losses(train(keys, "there", checkpoint_every=1e-9))
    assert gpu.counts.operations > 100
    np.testing.assert_allclose(there, losses(train(keys)), atol=1e-4)


def test_code_with_a_global_device_trains():
    def study(device):
        keys = {"model.name": f"{code(device)}:moves", "method.name": f"{code(device)}:train"}
        return losses(train(keys, device))

    with stand_in_gpu():
        there = study("meta")
    np.testing.assert_allclose(there, study("cpu"), atol=1e-4)


def test_a_run_that_overflows_on_a_device_is_stored_as_diverged():
    with stand_in_gpu():
        stack, ended = Stack(), []
        rounds = Rounds(
            stack.runs, stack.grid.connection, LossHook(lambda _, run: ended.append(run))
        )
        rounds.train(1)
        stack.runs[1].state.weights.mul_(1e30)
        rounds.train(2)
    assert [(run.index, bool(run.diverged)) for run in ended] == [(1, True)]


@pytest.mark.parametrize(
    ("keys", "training"),
    [
        ({}, True),
        (OWN | {"optimizer.name": "Adam", "train.clip": 1.0, "strategy.name": "FedMedian"}, True),
        ({"model.name": f"{MODELS}:Stateful"} | MINI, True),
        (OWN | PRIVATE, True),
        (OWN, False),
    ],
)
def test_a_devices_operations_do_not_grow_with_the_clients(keys, training):
    few, many = (counts(keys | {"population.clients": k}, training=training) for k in (3, 24))
    assert (few.operations, few.uploads, few.waits) == (many.operations, many.uploads, many.waits)


def test_nor_with_convolutions():
    built_in = {"model.name": "mnist-cnn", "data.source": write_images("d.npz", (8, 8))}
    for keys in built_in | {"train.lr": 0.01}, {"model.name": f"{code()}:convolves"}:
        few, many = (counts(keys | {"population.clients": k}) for k in (2, 4))
        assert few.operations == many.operations


def test_nor_with_uneven_clients():
    def among(times):
        sizes = [3, 5, 7, 12, 15, 18, 25, 30, 35] * times
        return counts(write_clients("d.npz", sizes) | {"design.kind": "split"})

    assert among(4).operations == among(16).operations


def test_groups_follow_the_free_memory():
    tight, roomy = (counts(OWN | {"population.clients": 20}, memory=m) for m in (2**20, 2**30))
    assert tight.operations > 2 * roomy.operations
    assert tight.waits == roomy.waits


@pytest.mark.parametrize("training", [True, False])
def test_a_rounds_waits_grow_with_neither_tasks_nor_tensors(training):
    def waits(size):
        keys = {"model.name": f"{code()}:adapted", "model.options": {"depth": size}}
        keys |= {"population.clients": size, "design.runs": size, "model.personal": ["0.bias"]}
        return counts(keys | MINI | {"method.name": "scaffold"}, training=training).waits

    assert waits(2) == waits(3) <= 3


def test_a_task_uploads_its_batches_at_once():
    keys = {"method.name": "sam", "population.clients": 2}
    assert counts(keys | MINI).uploads == counts(keys | {"train.batch_size": 2}).uploads


def test_weights_stay_on_the_device_between_rounds():
    assert counts({"model.hidden": [8]}).moved == counts({"model.hidden": [80]}).moved


def test_a_frozen_weight_that_moves_is_noticed_on_a_device():
    with stand_in_gpu():
        layers = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
        model = NodeModel(nn.Sequential(*layers), (), (), DEVICE)
        with pytest.raises(FrozenChangedError) as raised, model.borrowed(), model.task() as module:
            module[1].bias.data += 1
        with model.borrowed(), model.task():
            pass
    assert raised.value.names == ["1.bias"]


def test_private_noise_on_a_device_is_normal_and_differs_by_task_and_step():
    with stand_in_gpu():
        noises = Stack(OWN | PRIVATE | {"model.options": {"width": 200}}).worker.trainer.noise(
            [1, 2]
        )
        steps = [
            torch.cat([part.flatten(1) for part in next(noises).values()], 1) for _ in range(2)
        ]
        drawn = torch.cat(steps).cpu().numpy()
    assert stats.kstest(drawn.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(drawn) - np.eye(4)).max() < 4 / drawn.shape[1] ** 0.5


def test_a_wide_cnn_is_batched_on_a_device_and_its_ledger_goes_on_without_one():
    keys = {"model.name": f"{code()}:convolves", "model.options": {"width": 2000}, "train.lr": 1e-3}
    keys |= {"train.rounds": 1, "evaluate.count": 1}
    with stand_in_gpu():
        assert train(keys | {"design.runs": 1}).manifest.points[0].facts.trainer == "vectorized"
    whole = train(keys, "whole")
    assert whole.manifest.points[0].facts.trainer == "sequential"
    np.testing.assert_allclose(losses(train(keys)), losses(whole), atol=1e-4)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_kept_out_of_autocast(layer):
    first, recurrent, x = nn.Linear(3, 3), layer(3, 4), torch.rand(5, 2, 3)
    with torch.autocast("cpu", torch.bfloat16), RecurrentInFloat32():
        outputs, _ = recurrent(narrow := first(x))
    assert narrow.dtype == torch.bfloat16
    assert torch.equal(outputs, recurrent(narrow.float())[0])


@pytest.mark.parametrize("address", [None, "head:6379"])
@pytest.mark.parametrize(("fraction", "each"), [(0.2, 5), (0.33, 3), (0.1, 10), (0.4, 2), (1, 1)])
def test_flower_makes_an_actor_for_each_fraction_of_a_gpu(fraction, each, address, monkeypatch):
    actors = Actors.of(Options(gpus_per_client=fraction, ray_address=address), 3)
    host = {"Resources": {"CPU": actors.count, "GPU": 3}}
    monkeypatch.setattr("ray.nodes", lambda: [host])
    assert pool_size_from_resources({"num_cpus": 1, "num_gpus": actors.gpus_each}) == 3 * each


@pytest.fixture
def old_driver(monkeypatch):
    """It lists a GPU, on which no kernel runs."""
    ones = torch.ones

    def failing(*args, device=None, **kwargs):
        if device == "cuda":
            raise RuntimeError("the driver is too old\nSee the vendor's site")
        return ones(*args, device=device, **kwargs)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", failing)
    devices.usable_gpus.cache_clear()
    yield
    devices.usable_gpus.cache_clear()


@pytest.mark.usefixtures("old_driver")
def test_a_gpu_that_runs_no_kernel_is_no_gpu_to_the_launcher_or_the_node():
    events = []
    train(listener=events.append)
    assert any("(the driver is too old)" in event.text for event in events if event.kind == "note")
    assert Actors.of(Options(), devices.gpus_for(Options()).count).gpus_each == 0
    for options in {"device": "cuda"}, {"gpus_per_client": 0.5}:
        with pytest.raises(InputError, match="the driver is too old"):
            train(**options)


def test_the_callers_cudnn_settings_are_set_aside_for_training_and_come_back(monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark

    train_group, seen = BatchedTrainer.__call__, set()
    monkeypatch.setattr(
        BatchedTrainer, "__call__", lambda *given: seen.add(settings()) or train_group(*given)
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        train()
        assert (seen, settings()) == ({(False, True, False)}, (True, False, True))


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="an older torch")
def test_so_does_a_precision_that_was_set_by_operation():
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    try:
        weights()
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        cudnn.conv.fp32_precision = "tf32"
