"""Personal tensors, and adaptation before scoring."""

import numpy as np
import pytest
import torch
from studies import Stack, losses, own, train
from torch import nn

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.ledger import Role

HEAD = {"model.personal": ["dense.1.*"], "evaluate.weights": "first"}


def entropy(model, data, rows):
    x, y = torch.tensor(data.x[rows]), torch.tensor(data.y[rows])
    return nn.functional.cross_entropy(model(x), y, reduction="none")


@pytest.mark.parametrize("keys", [HEAD, {"evaluate.adapt": 2, "evaluate.weights": "first"}])
def test_every_client_adapts_alike_on_the_records_that_u_selects(keys):
    ledger, data = train(keys), Stack(keys).dataset
    run, file = ledger.run(0, 0), ledger.model_file(0, 0)
    table, is_personal = run.table, "model.personal" in keys
    shared = entropy(fedcmi_flwr.load_model(file).module, data, table.record).detach()
    np.testing.assert_allclose(run.losses["shared.cross_entropy"][-1], shared, atol=1e-5)
    for client in range(8):
        mine = table.client == client
        has_own = is_personal and Role.TRAIN in table.role[mine]
        model = fedcmi_flwr.load_model(file, client=str(client) if has_own else None).module
        optimizer = torch.optim.SGD((model.dense[1] if is_personal else model).parameters(), 0.3)
        for _ in range(2):
            optimizer.zero_grad()
            rows = table.record[mine & np.isin(table.role, (Role.TRAIN, Role.SPARE))]
            entropy(model, data, rows).mean().backward()
            optimizer.step()
        adapted = entropy(model, data, table.record[mine]).detach()
        np.testing.assert_allclose(run.losses["cross_entropy"][-1, mine], adapted, atol=1e-5)


def test_with_every_tensor_personal_each_client_trains_alone():
    personal = train({"model.personal": ["*"], "evaluate.adapt": 0}).run(0, 0)
    alone = train({"train.alone": True}, "alone").run(0, 0).losses["cross_entropy"]
    taking_part = personal.losses["cross_entropy"][:, personal.table.role < Role.UNSEEN]
    np.testing.assert_allclose(taking_part, alone, atol=1e-5)


def test_adapting_leaves_training_as_it_was():
    plain, adapted = train().run(0, 1), train({"evaluate.adapt": 3}, "adapted").run(0, 1)
    np.testing.assert_allclose(
        adapted.losses["shared.cross_entropy"], plain.losses["cross_entropy"], atol=1e-5
    )
    (point,) = fedcmi_flwr.analyze("adapted").points
    assert point.scored == "adapted"
    assert point.shared["risk"]["unseen"].value > point.risk["unseen"].value


def test_a_function_that_adapts_equals_as_many_epochs():
    source = """
        def adapt(net, loader, epochs, optimizer, state):
            for _ in range(epochs):
                for x, y in loader:
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(net(x), y).backward()
                    optimizer.step()
        """
    by_function = losses(train(HEAD | {"evaluate.adapt": own(source) + ":adapt"}, "function"))
    np.testing.assert_allclose(by_function, losses(train(HEAD)), atol=1e-5)


def test_fedbn_keeps_each_clients_statistics_apart():
    source = (
        "def build(s, o): return nn.Sequential(nn.BatchNorm1d(64, affine=False), nn.Linear(64, o))"
    )
    keys = {
        "model": {"name": own(source) + ":build", "personal": ["0.*"]},
        "evaluate.weights": "all",
    }
    file = np.load(train(keys).model_file(0, 0))
    means = [file[name] for name in file if name.endswith("/0.running_mean")]
    assert len({mean.tobytes() for mean in means}) == 4
    np.testing.assert_allclose(file["weights.0.running_mean"], np.mean(means, axis=0), atol=1e-6)


def test_what_cannot_hold_with_personal_tensors_is_said():
    unadapted = train(HEAD | {"evaluate.adapt": 0}).path
    assert "no-adaptation" in fedcmi_flwr.analyze(unadapted).points[0].codes
    privacy = {"privacy": {"level": "client", "noise": 0.1}, "evaluate.weights": "none"}
    private = train(HEAD | privacy, "private").path
    assert fedcmi_flwr.analyze(private).points[0].privacy is None
    with pytest.raises(InputError, match=r"^model\.personal.*'head\.\*'.*dense\.0\.weight"):
        train({"model.personal": ["head.*"]}, "other")


def test_adapting_a_head_leaves_the_shared_statistics_alone():
    file = own("def build(): return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 10))")
    model = {"name": f"{file}:build", "personal": ["1.*"]}
    found = train({"model": model, "train.lr": 0, "evaluate.adapt": 20}).run(0, 0).losses
    np.testing.assert_allclose(found["cross_entropy"], found["shared.cross_entropy"], atol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [("class:BatchNorm", ["0", "2.0"]), ("0.*", ["0"]), ("class:Mine", ["2.0"])],
)
def test_layers_are_personal_by_their_class_and_the_tensors_are_printed(pattern, layers):
    source = """
        class Mine(nn.BatchNorm1d): pass
        def build():
            inner = nn.Sequential(Mine(8), nn.Linear(8, 10))
            return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 8), inner)
        """
    model = {"name": own(source) + ":build", "personal": [pattern]}
    events = []
    ledger = train({"model": model, "evaluate.weights": "first"}, listener=events.append)
    kept = {name.partition("/")[2] for name in np.load(ledger.model_file(0, 0)) if "/" in name}
    parts = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    assert kept == {f"{layer}.{part}" for layer in layers for part in parts}
    assert any(all(name in event.text for name in kept) for event in events)
    codes = fedcmi_flwr.analyze(ledger.path).points[0].codes
    assert ("some-batchnorm-shared" in codes) == (len(layers) == 1)
