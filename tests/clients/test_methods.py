"""Optimizers, own losses and training functions, against loops that are written apart."""

import copy
import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from studies import MODELS, SMALL, Stack, losses, own, train, weights, write_clients
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.strategies.fedavg import select_clients

ADAMW = {"optimizer": {"name": "AdamW", "options": {"weight_decay": 0.1}}, "train.clip": 0.5}
ADAMW |= {"train.lr": 0.01}
QUICKSTART = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 8), nn.Linear(8, 10)
    def forward(self, x):
        return self.b(self.a(x).relu())

def train(net, trainloader, epochs, lr, device):
    net.to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr, weight_decay=0.1)
    for _ in range(epochs):
        for batch in trainloader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(batch["img"]), batch["label"]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
    return 0.0 / len(trainloader)
"""


def close(one, other, tolerance=1e-5):
    np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


def quickstart():
    file = own(QUICKSTART)
    keys = {"model.name": f"{file}:Net", "method.name": f"{file}:train", "train.lr": 0.01}
    return keys | {"data.batch": {"img": "x", "label": "y"}}


def clients_of(keys):
    """Run 0's initial model, and each participant's seat with its training records."""
    table, stack = train(keys, "roles").run(0, 0).table, Stack(keys)
    model = nn.Sequential(
        nn.Linear(stack.dataset.x.shape[1], 8), nn.ReLU(), nn.Linear(8, stack.dataset.outputs)
    )
    vector_to_parameters(torch.tensor(stack.weights[0]), model.parameters())
    clients = {}
    for seat, client in enumerate(stack.runs[0].assignment.clients):
        if len(rows := table.record[(table.role == Role.TRAIN) & (table.client == client)]):
            clients[seat] = torch.tensor(stack.dataset.x[rows]), torch.tensor(stack.dataset.y[rows])
    return stack, model, clients


def gradient(model, at, x, y):
    vector_to_parameters(at.clone(), model.parameters())
    loss = nn.functional.cross_entropy(model(x), y)
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def test_keys_a_function_and_a_plain_loop_end_with_the_same_weights():
    _, model, clients = clients_of(ADAMW)
    for _ in range(3):
        ends = []
        for x, y in clients.values():
            local = copy.deepcopy(model)
            optimizer = torch.optim.AdamW(local.parameters(), lr=0.01, weight_decay=0.1)
            for _ in range(2):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(x), y).backward()
                nn.utils.clip_grad_norm_(local.parameters(), 0.5)
                optimizer.step()
            ends.append(parameters_to_vector(local.parameters()).detach())
        vector_to_parameters(torch.stack(ends).mean(0), model.parameters())
    apart = parameters_to_vector(model.parameters()).detach()
    close(weights(ADAMW, rounds=3)[0], apart, 1e-4)
    close(weights(quickstart(), rounds=3)[0], apart, 1e-4)
    batches = {"train.batch_size": 2}
    close(weights(quickstart() | batches, rounds=3), weights(ADAMW | batches, rounds=3), 1e-4)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_scaffold_is_its_papers_algorithm(fraction):
    keys = write_clients("d.npz", [8, 9, 30, 17, 6, 12]) | {"design.kind": "split"}
    keys |= {"method.name": "scaffold", "train.fraction": fraction}
    stack, model, clients = clients_of(keys)
    run, x = stack.runs[0], torch.tensor(stack.weights[0])
    share = {
        seat: len(y) / sum(len(own[1]) for own in clients.values())
        for seat, (_, y) in clients.items()
    }
    c, c_of = torch.zeros_like(x), dict.fromkeys(clients, torch.zeros_like(x))
    for round_ in range(1, 6):
        chosen, moved, shift = select_clients(run.study, run.assignment, round_), 0, 0
        for seat in chosen:
            y = x
            for _ in range(2):
                y = y - 0.3 * (gradient(model, y, *clients[seat]) - c_of[seat] + c)
            new = c_of[seat] - c + (x - y) / (2 * 0.3)
            moved, shift = moved + share[seat] * (y - x), shift + share[seat] * (new - c_of[seat])
            c_of[seat] = new
        x, c = x + moved / sum(share[seat] for seat in chosen), c + shift
    close(stack.play(5)[0], x)
    close(weights(keys, rounds=5, nodes=3)[0], x)
    assert np.abs(weights(keys | {"method.name": "sgd"}, rounds=5)[0] - x.numpy()).max() > 1e-3


def test_sam_steps_along_the_gradient_at_the_worst_nearby_weights():
    keys = {"method": {"name": "sam", "options": {"radius": 0.5}}, "train.epochs": 1}
    stack, model, clients = clients_of(keys)
    start, steps = torch.tensor(stack.weights[0]), []
    for records in clients.values():
        slope = gradient(model, start, *records)
        steps.append(gradient(model, start + 0.5 * slope / slope.norm(), *records))
    close(stack.play()[0], start - 0.3 * torch.stack(steps).mean(0))


@pytest.mark.parametrize(
    "neutral",
    [
        {"method": {"name": "sam", "options": {"radius": 0.0}}},
        {"optimizer.options": {"momentum": 0.0}},
        {"train.clip": 1e9},
        {"method.name": "scaffold", "train.centralized": True},
    ],
)
@pytest.mark.parametrize("prox", [False, True])
def test_at_its_neutral_setting_a_recipe_is_plain_training(neutral, prox):
    source = "def build(s, o): return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, o))"
    keys = {"model.name": own(source) + ":build", "train.batch_size": 3}
    keys |= {key: value for key, value in neutral.items() if key == "train.centralized"}
    if prox and "train.centralized" not in keys:
        keys |= {"strategy": {"name": "FedProx", "options": {"proximal_mu": 0.7}}}
    close(weights(keys | neutral, rounds=2), weights(keys, rounds=2))


def test_every_optimizer_of_torch_that_fits_the_model_trains():
    names = {name for name, own in vars(torch.optim).items() if isinstance(own, type)}
    names -= {"Optimizer", "SparseAdam", "Muon"}  # for sparse gradients, and for matrices alone
    assert len(names) > 10
    keys = {"design.runs": 1, "population.clients": 1, "train.lr": 0.01}
    ends = {weights(keys | {"optimizer.name": name.lower()}).tobytes() for name in names}
    assert len(ends - {Stack(keys).weights.tobytes()}) > len(names) - 3


@pytest.mark.parametrize("role", list(Role))
def test_a_users_function_sees_only_the_records_that_u_selects(role):
    keys = quickstart() | {"design.runs": 1}
    table, stack = train(keys).run(0, 0).table, Stack(keys)
    stack.dataset.x[table.record[table.role == role]] += 1
    assert np.array_equal(stack.play(3), weights(keys, rounds=3)) == (role != Role.TRAIN)


def test_a_function_gets_what_it_asks_for():
    file = own(
        """
        import json
        from flwr.serverapp.strategy import FedAvg
        class Tells(FedAvg):
            def configure_train(self, server_round, arrays, config, grid):
                config.update({"note": "hi", "steps": [1, 2], "blob": b"\\xff"})
                return super().configure_train(server_round, arrays, config, grid)
        def train(
            net, loader, learning_rate, round, config, state, send, received, optimizer, width
        ):
            assert isinstance(loader, torch.utils.data.DataLoader)
            assert (len(loader), len(loader.dataset), len(loader.sampler)) == (2, 6, 6)
            assert loader.dataset[5][0].shape == (64,) and optimizer.defaults["lr"] == learning_rate
            assert [config[key] for key in ("note", "steps", "blob")] == ["hi", [1, 2], b"\\xff"]
            assert width == 4
            assert learning_rate == 0.3 * 0.5 ** (round - 1)
            assert state.setdefault("seen", {"rounds": []})["rounds"] == list(range(1, round))
            assert received == ({7: round - 1} if round > 1 else {})
            state["seen"]["rounds"].append(round)
            send[7] = torch.tensor(float(round))
            net.dense[0].bias.data += 1
        """
    )
    keys = {"method": {"name": f"{file}:train", "options": {"width": 4}}, "train.batch_size": 3}
    stack = Stack(keys | {"strategy.name": f"{file}:Tells", "train.lr_decay": 0.5}, nodes=2)
    start = stack.weights
    assert (stack.play(3) - start).sum() == pytest.approx(2 * 8 * 3)
    assert not stack.runs[0].state.warnings


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        (
            "method.name",
            "def f(net, loader, valloader): pass",
            r"f \(own.py, line 4\).*'valloader'",
        ),
        ("method.name", "def f(net, loader):\n    1 / 0", r"ZeroDivisionError.*\(own.py, line 5\)"),
        ("method.name", "def f(n, l, round): assert round == 1", r"AssertionError.*line 4"),
        ("method.name", "def f(net, loader, state): state['n'] = net", r"method\.name: `state`"),
        ("evaluate.adapt", "def f(net, loader): net(torch.ones(1))", r"IndexError.*line 4"),
        ("model.losses", "def f(m, b): return {'a': m(b[0]).sum()}", r"line 4.*`a`"),
        ("model.losses", "def f(m, b): return m(b[0])", r"^model\.losses.*line 4"),
        ("model.losses", "def f(m, b): return {'a': b[1] * 1.0}", r"^model\.name.*`a`"),
        ("optimizer.name", "def f(parameters): pass", r"^optimizer\.name.*'lr'"),
    ],
)
def test_a_faulty_function_is_caught_before_training_with_its_line(key, source, message):
    with pytest.raises(InputError, match=message):
        train({key: own(source) + ":f"})
    assert not Path("ledger").exists()


def test_own_losses_are_trained_on_stored_and_analyzed_under_their_names():
    def own_losses(model, batch):
        logits, y = model(batch[0]), batch[1]
        missed = (logits.topk(2).indices != y[:, None]).all(1)
        return {"record": nn.functional.cross_entropy(logits, y, reduction="none"), "top 2": missed}

    keys = {"evaluate.ranges": {"top 2": [0, 1]}}
    fedcmi_flwr.run(SMALL, set=keys, losses=own_losses, engine="local", out="own", report=False)
    run, usual = Ledger("own").run(0, 0), train().run(0, 0)
    assert list(run.losses) == ["record", "top 2"]
    close(run.losses["record"], usual.losses["cross_entropy"])
    assert fedcmi_flwr.analyze("own").points[0].gap_bound["fast"].value is None
    assert fedcmi_flwr.analyze("own", loss="top 2").points[0].gap_bound["fast"].value >= 0
    with pytest.raises(InputError, match="`top 3`"):
        train({"evaluate.ranges": {"top 3": [0, 1]}}, "other")


@pytest.mark.parametrize(
    "returned",
    ["(x, logits)", "types.SimpleNamespace(logits=logits)", "{'logits': logits}", "logits"],
)
def test_logits_are_found_in_whatever_a_model_returns(returned):
    source = f"""
        import types
        class Net(nn.Linear):
            def __init__(self): super().__init__(64, 10)
            def forward(self, x):
                logits = super().forward(x)
                return {returned}
        """
    close(weights({"model.name": own(source) + ":Net"}), weights({"model.name": "linear"}))


def stored_and_direct(keys, arrays):
    """Run 0's last losses, its records, and its trained model's file, on these arrays."""
    np.savez("d.npz", **arrays)
    keys |= {"data.source": "d.npz", "population.partition": "iid", "evaluate.weights": "first"}
    ledger = train(keys)
    run, file = ledger.run(0, 0), np.load(ledger.model_file(0, 0))
    tensors = {name[8:]: torch.tensor(file[name]) for name in file if name.startswith("weights.")}
    rows = {name: torch.tensor(own[run.table.record]) for name, own in arrays.items()}
    return {name: own[-1] for name, own in run.losses.items()}, rows, tensors


@pytest.mark.parametrize("labels", [1, 3])
def test_one_logit_and_several_labels_get_binary_cross_entropy(labels):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    keys = {"model.name": own(f"def build(): return nn.Linear(4, {labels})") + ":build"}
    keys |= {"data.task": "multi-label"} if labels > 1 else {}
    found, rows, model = stored_and_direct(keys, {"x": x, "y": (x[:, :labels] > 0).squeeze() * 1})
    logits, y = rows["x"] @ model["weight"].T + model["bias"], rows["y"].view(-1, labels).float()
    entropy = nn.functional.binary_cross_entropy_with_logits(logits, y, reduction="none")
    close(found["cross_entropy"], entropy.mean(1))
    close(found["error"], ((logits > 0) != y).float().mean(1))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_ids_and_a_second_array_reach_the_model(dtype):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(9, 2)
            def forward(self, age, ids): return self.table(ids).sum(1) * age
        """
    rng = np.random.default_rng(0)
    arrays = {"x": rng.integers(9, size=(200, 5), dtype=dtype), "y": np.arange(200) % 2}
    arrays["a"] = rng.random((200, 1), np.float32)
    keys = {
        "model.name": own(source) + ":Net",
        "data.batch": {"ids": "x", "age": "a", "label": "y"},
    }
    found, rows, model = stored_and_direct(keys | {"data.inputs": "raw"}, arrays)
    logits = model["table.weight"][rows["x"].long()].sum(1) * rows["a"]
    close(found["cross_entropy"], nn.functional.cross_entropy(logits, rows["y"], reduction="none"))
    with pytest.raises(InputError, match=r'data\.inputs = "raw"'):
        train(keys | {"data.source": "d.npz", "population.partition": "iid"}, "floats")


def test_a_texts_loss_is_the_mean_over_its_unpadded_targets():
    rows = [f"{'abcde'[: 2 + row % 4] * (1 + row % 3)},c{row % 8}" for row in range(160)]
    Path("t.csv").write_text("\n".join(["text,client", *rows]))
    data = {
        "source": "t.csv",
        "text": "text",
        "task": "next-token",
        "length": 8,
        "alphabet": "abcde",
    }
    keys = {"data": data, "population.partition": "natural", "model.name": "char-lstm"}
    ledger = train(keys | {"evaluate.weights": "first"})
    run, data = ledger.run(0, 0), Stack(keys).dataset
    model = fedcmi_flwr.load_model(ledger.model_file(0, 0)).module
    for row, stored in zip(run.table.record, run.losses["cross_entropy"][-1], strict=True):
        x, y = (torch.tensor(own[row][data.y[row] >= 0]) for own in (data.x, data.y))
        logits = model(x[None], None)[0].detach()
        assert stored == pytest.approx(nn.functional.cross_entropy(logits, y).item(), abs=1e-5)


@pytest.mark.parametrize("seeded", [True, False])
def test_frozen_weights_never_travel_and_are_their_draws(seeded):
    source = f"""
        def build(shape, outputs):
            head = nn.Linear(500, outputs)
            {"torch.manual_seed(0)" if seeded else "pass"}
            return nn.Sequential(nn.Linear(64, 500).requires_grad_(False), head)
        """
    keys = {"model.name": own(source) + ":build", "train.lr": 0.01}
    stack = Stack(keys)
    (message,) = stack.messages()
    assert message.content.array_records["arrays"].count_bytes() < 2 * 4 * 5010 + 100
    stack.play()
    assert len({run.setup.draw for run in stack.runs}) == (1 if seeded else 2)
    ledger = train(keys | {"evaluate.weights": "all"})
    file, run = np.load(ledger.model_file(0, 1)), ledger.run(0, 1)
    hidden = stack.dataset.x[run.table.record] @ file["weights.0.weight"].T + file["weights.0.bias"]
    logits = torch.tensor(hidden @ file["weights.1.weight"].T + file["weights.1.bias"])
    y = torch.tensor(stack.dataset.y[run.table.record])
    close(run.losses["cross_entropy"][-1], nn.functional.cross_entropy(logits, y, reduction="none"))


def test_a_node_keeps_only_what_its_stack_uses():
    keys = {"sweep": [{"seed": [0, 1, 2, 3]}], "model.name": f"{MODELS}:plain"}
    stack = Stack(keys)
    stack.play()
    workers = [stack.node.worker(run.training_requests(1)[0]) for run in stack.runs[::2]]
    models = [weakref.ref(worker.context.model) for worker in workers]
    del workers
    stack.node.enter([(3, 0)])
    gc.collect()
    assert [model() is None for model in models] == [True, True, True, False]


def test_clients_alone_train_as_a_federation_of_one():
    keys = write_clients("d.npz", [8, 9, 30, 17, 6, 12]) | {"design.kind": "split"}
    stack, model, clients = clients_of(keys)
    run = train(keys | {"train.alone": True}).run(0, 0)
    assert set(run.table.role) == {Role.TRAIN, Role.VAL}
    assert set(run.table.client) == set(clients)
    for seat, records in clients.items():
        end = torch.tensor(stack.weights[0])
        for _ in range(6):
            end = end - 0.3 * gradient(model, end, *records)
        vector_to_parameters(end, model.parameters())
        x, y = (
            torch.tensor(a[run.table.record[run.table.client == seat]])
            for a in (stack.dataset.x, stack.dataset.y)
        )
        direct = nn.functional.cross_entropy(model(x), y, reduction="none").detach()
        close(run.losses["cross_entropy"][-1, run.table.client == seat], direct)


def test_scores_are_stored_only_when_asked_for_and_give_the_losses():
    assert train({}, "without").run(0, 0).scores is None
    run = train({"evaluate.scores": True}).run(0, 0)
    logits, labels = torch.tensor(run.scores[-1]), torch.tensor(run.labels).long()
    entropy = nn.functional.cross_entropy(logits, labels, reduction="none")
    close(entropy, run.losses["cross_entropy"][-1])
    assert np.array_equal(losses("ledger"), losses("without"))
