"""What can be known of training on a GPU without one."""

import pytest
import torch
from studies import MODELS, Stack, train, weights, write_clients, write_images

from benchmarks.operations import count
from fedcmi_flwr import InputError
from fedcmi_flwr.clients import devices
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.engines.simulation import Actors
from fedcmi_flwr.study.job import Options

OWN = {"model.name": f"{MODELS}:plain"}


def counts(keys, *, training=True, **options):
    stack = Stack(keys, device="cpu", **options)
    return count(stack.node, stack.runs, training=training)


@pytest.mark.parametrize(
    ("keys", "training"),
    [
        ({}, True),
        (OWN | {"optimizer.name": "Adam", "train.clip": 1.0, "strategy.name": "FedMedian"}, True),
        ({"model.name": f"{MODELS}:Stateful", "train.batch_size": 3}, True),
        (OWN | {"privacy.level": "record"}, True),
        (OWN, False),
    ],
)
def test_a_devices_operations_do_not_grow_with_the_clients(keys, training):
    few, many = (counts(keys | {"population.clients": k}, training=training) for k in (3, 48))
    assert few == many
    assert 0 < few.transfers < few.operations


def test_nor_with_convolutions():
    keys = {"model.name": "mnist-cnn", "data.source": write_images("d.npz", (8, 8))}
    assert counts(keys | {"population.clients": 2}) == counts(keys | {"population.clients": 8})


def test_nor_with_uneven_clients():
    def among(times):
        sizes = [3, 5, 7, 12, 15, 18, 25, 30, 35] * times
        return counts(write_clients("d.npz", sizes) | {"design.kind": "split"})

    assert among(2) == among(16)


def test_they_do_grow_with_the_groups():
    few, many = (counts(OWN | {"population.clients": k}, memory=1e-3) for k in (20, 60))
    assert many.operations > 2 * few.operations
    assert many.transfers > 2 * few.transfers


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
    assert any("(the driver is too old)" in own.text for own in events if own.kind == "note")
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
