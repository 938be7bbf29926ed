"""Every way to train a round gives the same weights, and they depend only on what they may."""

import numpy as np
import pytest
import torch
from studies import MODELS, Stack, job, losses, train, weights, write_clients, write_images
from torch import nn

import fedcmi_flwr
from fedcmi_flwr import RunError
from fedcmi_flwr.clients.augment import augment
from fedcmi_flwr.clients.batches import epoch
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.layers import Trunk
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.models.builtin import build
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.study.keys import ModelKeys, TrainKeys
from fedcmi_flwr.wire.messages import unpack_requests

PROX = {"strategy.name": "FedProx", "strategy.options": {"proximal_mu": 0.7}}
MINI = {"train.batch_size": 4, "population.samples": 9}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def close(one, other, tolerance=1e-5):
    np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


def by_reference(keys):
    stack = Stack(keys, device="cpu")
    assert stack.runs[0].setup.trainer == "batched"
    return stack.using("sequential").play()


def by_hand(keys):
    """One round of textbook FedAvg for run 0, from the records that the ledger says it trained."""
    table = train(keys).run(0, 0).table
    study, data = job(keys).studies[0], Stack(keys).dataset
    owners = table.client * (not study.train.centralized)
    total, trained = 0, table.role == Role.TRAIN
    for client in np.unique(owners[trained]):
        rows = table.record[trained & (owners == client)]
        model = build_model(study, Schema.of(data), {})
        optimizer = torch.optim.SGD(model.parameters(), lr=study.train.lr)
        for _ in range(study.train.epochs):
            optimizer.zero_grad()
            outputs = model(torch.tensor(data.x[rows]))
            nn.functional.cross_entropy(outputs, torch.tensor(data.y[rows])).backward()
            optimizer.step()
        total += len(rows) * nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return total / trained.sum()


@pytest.mark.parametrize("kind", ["plain", "twin", "uneven"])
def test_a_round_is_textbook_fedavg(kind):
    keys = {"train.centralized": kind == "twin"}
    if kind == "uneven":
        keys = write_clients("d.npz", [4, 9, 9, 30, 17, 6]) | {"design.kind": "split"}
    close(weights(keys)[0], by_hand(keys))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model.name": "linear"},
        {"model.name": "linear", "population.samples": 70},  # too many records for the kernel
        {"model.hidden": [96, 96, 8]},  # a factored layer
        {"model.hidden": [512, 512], "population.samples": 50, "train.lr": 0.05},  # oneDNN's sizes
        {"model.hidden": [512, 512], "population.samples": 100, "train.lr": 0.05},
        {"model.hidden": [96, 96], **MINI, **PROX},
        {"model.name": "linear", "data.source": "gaussian", "population.partition": "natural"},
    ],
)
def test_the_batched_trainer_matches_the_reference(keys):
    close(weights(keys), by_reference(keys))


def cnn(name, side):
    source = write_images("d.npz", (side, side, 3))
    sizes = {"population.clients": 2, "design.runs": 1, "train.lr": 0.02}
    return {"model.name": name, "data.source": source, **sizes}


@pytest.mark.parametrize("vectorize", [False, True])  # as on a CPU, and as on a GPU
@pytest.mark.parametrize(
    ("name", "side", "more"), [("mnist-cnn", 12, {}), ("cifar-cnn", 28, MINI | PROX)]
)
def test_batched_convolutions_match_the_reference(name, side, more, vectorize, monkeypatch):
    keys = cnn(name, side) | more
    monkeypatch.setattr(Trunk, "vmaps_on_cpu", vectorize)
    close(weights(keys), by_reference(keys))


@needs_cuda
@pytest.mark.parametrize("name", ["mlp", "mnist-cnn", "cifar-cnn", f"{MODELS}:plain"])
def test_a_gpu_matches_the_cpu(name):
    keys = cnn(name, 28) | MINI
    close(weights(keys, device="cuda"), weights(keys, device="cpu"), 1e-4)


@pytest.mark.parametrize("nodes", [2, 3, 16])
def test_the_node_count_does_not_matter(nodes):
    close(weights(MINI, nodes=nodes), weights(MINI))


def test_the_reference_trainer_repeats_to_the_bit_on_any_node_count():
    keys = {"model.name": f"{MODELS}:Stateful", **MINI}
    one, other = (Stack(keys, nodes=nodes).using("sequential").play(3) for nodes in (1, 3))
    assert np.array_equal(one, other)


def test_sum_matches_flowers_own_fedavg_over_each():
    close(weights({"strategy.name": f"{MODELS}:flowers_fedavg"}, nodes=3), weights())


def test_an_own_model_matches_the_same_built_in():
    close(weights({"model.name": f"{MODELS}:plain"}), weights())


def limit_groups(monkeypatch, most):
    """Let the device run out of memory above `most` tasks, and return a list of groups' sizes."""
    train_group, sizes = BatchedTrainer.__call__, []

    def on_small_device(trainer, group):
        sizes.append(len(group.tasks))
        if len(group.tasks) > most:
            raise torch.OutOfMemoryError
        return train_group(trainer, group)

    monkeypatch.setattr(BatchedTrainer, "__call__", on_small_device)
    return sizes


def test_running_out_of_memory_only_shrinks_the_groups(monkeypatch):
    usual, sizes = weights(), limit_groups(monkeypatch, 2)
    close(weights(), usual)
    assert (sizes[0], max(sizes[-4:])) == (8, 2)


def test_running_out_of_memory_on_one_task_is_an_error(monkeypatch):
    limit_groups(monkeypatch, 0)
    with pytest.raises(RunError, match="OutOfMemoryError"):
        train()


def test_bfloat16_is_close_but_not_the_default():
    keys = cnn("mnist-cnn", 12)
    exact, rounded = weights(keys), weights(keys | {"train.precision": "bfloat16"})
    close(rounded, exact, 2e-3)
    assert not np.array_equal(rounded, exact)


@pytest.mark.parametrize("model", ["mlp", f"{MODELS}:Stateful"])
@pytest.mark.parametrize("role", list(Role))
def test_only_training_records_reach_the_weights(role, model):
    keys = {"design.runs": 1, "model.name": model}
    table = train(keys).run(0, 0).table
    stack = Stack(keys)
    rows = table.record[table.role == role]
    stack.dataset.x[rows[:1] if role == Role.TRAIN else rows] += 1
    unchanged = np.array_equal(stack.play(3), weights(keys, rounds=3))
    assert unchanged == (role != Role.TRAIN)


def test_clients_that_v_leaves_out_report_losses_and_never_train():
    stack = Stack({"design.runs": 1})

    def seats(phase):
        (message,) = stack.messages(phase, 3)
        return unpack_requests(message.content)[0].seats

    assert seats("train") == [*np.flatnonzero(stack.runs[0].assignment.takes_part)]
    assert seats("evaluate") == [*range(8)]


def test_stored_losses_are_those_of_the_trained_model():
    stack = Stack()
    model, data = stack.worker.context.model.module, stack.dataset
    final = torch.tensor(stack.play(3)[1])
    nn.utils.vector_to_parameters(final, model.parameters())
    run = train().run(0, 1)
    outputs = model(torch.tensor(data.x[run.table.record])).detach()
    y = torch.tensor(data.y[run.table.record])
    close(
        run.losses["cross_entropy"][-1], nn.functional.cross_entropy(outputs, y, reduction="none")
    )
    assert run.losses["error"][-1].tolist() == (outputs.argmax(1) != y).tolist()


def test_reply_order_does_not_matter():
    stack = Stack(nodes=5)
    deliver = stack.grid.send_and_receive
    stack.grid.send_and_receive = lambda messages, timeout: deliver(messages)[::-1]
    assert np.array_equal(stack.play(), weights(nodes=5))


def test_results_depend_on_no_global_generator_and_no_stack_size():
    keys = {"model.name": f"{MODELS}:Stateful", "design.runs": 3, **MINI}
    first = losses(train(keys, "a"))
    torch.manual_seed(5)
    assert np.array_equal(losses(train(keys, "b")), first)
    assert np.array_equal(losses(train(keys, "one run a stack", memory=1e-4)), first)
    assert np.array_equal(losses(train(MINI, "small", memory=1e-4)), losses(train(MINI, "large")))
    assert not np.array_equal(losses(train(keys | {"seed": 1}, "c")), first)


def test_a_last_batch_of_one_joins_the_one_before():
    def sizes(size, batch):
        own = epoch(TrainKeys(epochs=1, batch_size=batch), size, np.random.default_rng(0))
        assert sorted(np.concatenate(own)) == [*range(size)]
        return [len(part) for part in own]

    assert [sizes(9, 4), sizes(10, 4), sizes(5, 4), sizes(3, 1)] == [
        [4, 5],
        [4, 4, 2],
        [5],
        [1] * 3,
    ]


def test_the_papers_networks_have_its_sizes():
    def size(name, shape):
        return sum(
            p.numel()
            for p in build(ModelKeys(name=name), Schema(shape, 10, None, (), "uint8")).parameters()
        )

    assert size("mnist-cnn", (1, 28, 28)) == 1_663_370
    assert size("cifar-cnn", (3, 32, 32)) == 1_068_298


def test_augmentation_crops_flips_and_follows_its_task():
    ramp = torch.linspace(0.4, 0.6, 32).expand(2, 50, 3, 32, 32)
    both = augment(ramp, [np.random.default_rng(seed) for seed in (1, 2)])
    assert both.shape == (2, 50, 3, 24, 24)
    assert torch.equal(both[1], augment(ramp[:1], [np.random.default_rng(2)])[0])
    assert 30 < (both[..., 0, 0, 0] < both[..., 0, 0, -1]).sum() < 70


def test_losses_are_measured_without_augmentation():
    keys = cnn("cifar-cnn", 28) | {"train.lr": 0.0, "train.rounds": 2, "train.epochs": 1}
    first, second = train(keys).run(0, 0).losses["cross_entropy"]
    assert np.array_equal(first, second)


def test_digit_shards_give_the_gaps_of_an_independent_fedavg():
    keys = {"sweep": [], "design.runs": 128, "evaluate.count": 1}
    (point,) = fedcmi_flwr.run(set=keys, engine="local", report=False).points
    assert point.gap["participation"].value == pytest.approx(0.047, abs=0.010)
    assert point.gap["out_of_sample"].value == pytest.approx(0.034, abs=0.003)


def test_iid_clients_have_no_participation_gap():
    keys = {"sweep": [], "population.partition": "iid", "evaluate.count": 1}
    (point,) = fedcmi_flwr.run(set=keys, engine="local", report=False).points
    assert point.gap["participation"].low < 0 < point.gap["participation"].high
    assert point.gap["out_of_sample"].low > 0


def test_the_papers_design_and_estimator_give_a_fast_rate_bound_near_four_tenths():
    keys = {"sweep": [], "design.kind": "paper", "evaluate.count": 1}
    ledger = fedcmi_flwr.run(set=keys, engine="local", report=False).ledger
    (point,) = fedcmi_flwr.analyze(ledger, estimator="paper").points
    assert point.gap_bound["fast"].value == pytest.approx(0.4, abs=0.1)


def test_one_shot_averaging_matches_its_closed_forms():
    keys = {"design.runs": 200, "sweep": [{"population.clients": [2, 8]}]}
    for point in fedcmi_flwr.run("averaging", set=keys, engine="local", report=False).points:
        truth = {"participation": 16 / point.clients, "out_of_sample": 4 / point.clients}
        for name, value in truth.items():
            assert abs(point.gap[name].value - value) < 3 * point.gap[name].se < value


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_a_node_keeps_no_more_after_many_rounds_than_after_one(fraction):
    stack = Stack({"train.fraction": fraction})
    kept = []
    for rounds in (1, 20):
        stack.play(rounds)
        kept.append(stack.worker.cache.size)
    assert kept[0] == kept[1]
    assert (kept[0] > 0) == (fraction == 1)
