"""A run's losses depend on its study and index alone, whatever users' code keeps or draws."""

import copy
import json
import runpy
import sys
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from studies import MODELS, SMALL, Stack, losses, own, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.cli import main
from fedcmi_flwr.ledger import Ledger

CENTRED = """
import collections, logging, random, threading
class Box:
    mean = None
class Slots:
    __slots__ = ["n"]
class ReadOnly(collections.OrderedDict):
    def update(self, *args):
        raise TypeError("it is read-only")
    clear = update
def odds_and_ends():
    with torch.inference_mode():
        made_in_inference = torch.ones(2)
    tensors = torch.eye(2).to_sparse(), torch.ones(1).expand(3), torch.ones(2, device="meta")
    arrays = np.array([np.ones(2), None], object), np.zeros(2, "i4,f4"), np.array([np.nan])
    others = threading.Lock(), logging.getLogger("mine"), random.SystemRandom(), iter([1])
    return made_in_inference, tensors, arrays, others
class Net(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)
        {init}
    def forward(self, x):
        {forward}
        return super().forward(x)
"""


def net(init, forward, above=""):
    return {"model.name": own(above + CENTRED.format(init=init, forward=forward)) + ":Net"}


def first_run(keys, **options):
    return train(keys, uuid4().hex, **options).run(0, 0).losses["cross_entropy"]


def does_not_depend_on_other_runs(keys):
    alone = first_run(keys | {"design.runs": 1})
    np.testing.assert_allclose(first_run(keys | {"design.runs": 3}, nodes=2), alone, atol=1e-5)
    np.testing.assert_allclose(first_run(keys | {"design.runs": 1}), alone, atol=1e-5)
    return alone


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        (
            "self.register_buffer('mean', torch.zeros(64), persistent=False)",
            "x = x - self.mean.lerp_(x.mean(0), 0.5)",
        ),
        ("self.mean = torch.zeros(64)", "self.mean.data.lerp_(x.mean(0), 0.5); x = x - self.mean"),
        ("self.mean = 0.0", "self.mean = (self.mean + x.mean(0)) / 2; x = x - self.mean"),
        ("self.seen = []", "self.seen.append(x.mean(0)); x = x - self.seen[0]"),
        ("self.seen = {'n': np.zeros(1)}", "self.seen['n'] += 1; x = x / self.seen['n'].item()"),
        (
            "self.box = Box()",
            "self.box.mean = (self.box.mean or 0) + 1; x = x / self.box.mean",
        ),
        ("self.box = Slots()", "self.box.n = getattr(self.box, 'n', 0) + 1; x = x / self.box.n"),
        ("self.box = ReadOnly(n=[])", "self.box['n'].append(1); x = x / len(self.box['n'])"),
        ("self.n = collections.Counter(a=1)", "self.n['a'] += 1; x = x / self.n['a']"),
        ("self.n = collections.UserDict(a=1)", "self.n['a'] += 1; x = x / self.n['a']"),
        ("self.held = odds_and_ends()", "pass"),
        ("pass", "self.first = getattr(self, 'first', x.mean(0)); x = x - self.first"),
        ("pass", "self.training and self.weight.register_hook(lambda g: g / 2)"),
        ("pass", "x = x + np.random.rand() + random.random()"),
        ("self.rng = np.random.default_rng()", "x = x + self.rng.random()"),
        ("self.rng = random.Random()", "x = x + self.rng.random()"),
        ("self.rng = torch.Generator()", "x = x + torch.rand(64, generator=self.rng)"),
    ],
)
def test_nothing_passes_between_tasks_through_a_model(init, forward):
    does_not_depend_on_other_runs(net(init, forward))


def test_a_models_own_generator_gives_each_task_other_noise():
    keys = net("self.rng = np.random.default_rng(0)", "x = x + self.rng.random()")
    first, second = first_run(keys | {"train.lr": 0.0})
    assert not np.allclose(first, second)


@pytest.mark.parametrize(
    ("above", "init", "forward"),
    [
        ("SEEN = []", "pass", "SEEN.append(1); x = x / len(SEEN)"),
        ("", "pass", "Box.mean = (Box.mean or 0) + 1; x = x / Box.mean"),
        ("RNG = np.random.default_rng(0)", "pass", "x = x + RNG.random()"),
        ("", "self.bias.data += np.random.default_rng().random()", "pass"),
        ("RNG = np.random.default_rng(0)", "pass", "x = x + RNG.random() * self.training"),
    ],
)
def test_a_model_that_cannot_repeat_is_refused(above, init, forward):
    with pytest.raises(InputError, match=r"^model\.name"):
        train(net(init, forward, above))
    assert not Path("ledger").exists()


ONE_OBJECT = """
import copy
NET = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))
def same(shape, outputs): return NET
def copied(shape, outputs): return copy.deepcopy(NET)
def same_body(shape, outputs): return nn.Sequential(NET, nn.Linear(10, 10))
def copied_body(shape, outputs): return nn.Sequential(copy.deepcopy(NET), nn.Linear(10, 10))
"""


@pytest.mark.parametrize("part", ["", "_body"])
def test_a_factory_that_gives_one_object_equals_one_that_copies_it(part):
    keys = {"design.runs": 3}
    copied = losses(train(keys | {"model.name": f"{own(ONE_OBJECT)}:copied{part}"}, "copied"))
    for out in ("same", "again"):
        same = train(keys | {"model.name": f"{own(ONE_OBJECT)}:same{part}"}, out, memory=1e-4)
        np.testing.assert_allclose(losses(same), copied, atol=1e-5)


def test_the_callers_own_model_is_left_as_it_was(monkeypatch):
    double = "NET.register_buffer('third', torch.tensor(1 / 3, dtype=torch.float64))"
    own(ONE_OBJECT + double, "holds_one.py")
    monkeypatch.syspath_prepend(".")
    model = __import__("holds_one").NET
    before = copy.deepcopy(model.state_dict())
    train({"model.name": "holds_one:same"})
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    del sys.modules["holds_one"]


def test_a_frozen_parameter_that_the_model_moves_is_averaged_like_a_buffer():
    forward = "self.training and self.slow.data.lerp_(self.bias.data, 0.5); x = x + self.slow.sum()"
    parameter = "self.slow = nn.Parameter(self.bias.data.clone(), requires_grad=False)"
    buffer = "self.register_buffer('slow', self.bias.data.clone())"
    moved, averaged = first_run(net(parameter, forward)), first_run(net(buffer, forward))
    np.testing.assert_allclose(moved, averaged, atol=1e-5)


LATE_CHANGE = """
def build():
    model = nn.Sequential(nn.Linear(64, 100).requires_grad_(False), nn.Linear(100, 10))
    return model
def train(model, loader, round):
    model[1].bias.data += 0.1
    if round == 3:
        weight = model[0].weight
        {}
"""


@pytest.mark.parametrize(
    "change",
    [
        "weight.data[7, 13] += 1e-6",
        "weight.detach().numpy()[7, 13] += 1e-6",
        "weight.data = weight.data.index_fill(0, torch.tensor(7), 0)",
        "model[0].weight = nn.Parameter(weight.index_fill(0, torch.tensor(7), 0), False)",
    ],
)
def test_any_late_change_in_a_frozen_weight_stops_the_study(change):
    file = own(LATE_CHANGE.format(change))
    with pytest.raises(RunError, match=r"model\.name.*0\.weight"):
        train({"model.name": f"{file}:build", "method.name": f"{file}:train"})


def test_the_callers_frozen_weights_are_put_back_when_a_study_stops(monkeypatch):
    source = LATE_CHANGE.format("weight.data[7, 13] += 1")
    own(f"{source}\nNET = build()\ndef same(): return NET", "holds_frozen.py")
    monkeypatch.syspath_prepend(".")
    model = __import__("holds_frozen").NET
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RunError, match=r"0\.weight"):
        train({"model.name": "holds_frozen:same", "method.name": "holds_frozen:train"})
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    del sys.modules["holds_frozen"]


MERGES = """
class Adapted(nn.Linear):
    def __init__(self, merges, start=0.0, training=True):
        super().__init__(64, 10)
        self.weight.requires_grad = False
        self.change = nn.Parameter(torch.full((10, 64), start))
        self.merges, self.merged = merges, False
        self.train(training)
    def train(self, mode=True):
        if self.merges and self.merged == mode:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)
    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.change.T)
def train(model, loader):
    optimizer = torch.optim.SGD([model.change], 0.1)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.eval()
"""


def adapted(**options):
    file = own(MERGES)
    model = {"name": f"{file}:Adapted", "options": options}
    return {"model": model, "method.name": f"{file}:train", "evaluate.weights": "first"}


@pytest.mark.parametrize("training", [True, False])
def test_an_adapter_that_merges_in_eval_mode_trains_like_one_that_does_not(training):
    merging = train(adapted(merges=True, training=training), "merging")
    plain = train(adapted(merges=False), "plain")
    np.testing.assert_allclose(losses(merging), losses(plain), atol=1e-5)
    build, x = runpy.run_path("own.py")["Adapted"], np.eye(64, dtype=np.float32)
    one = fedcmi_flwr.load_model(merging.model_file(0, 0), build(True, training=training))
    other = fedcmi_flwr.load_model(plain.model_file(0, 0), build(False))
    np.testing.assert_allclose(one.predict(x), other.predict(x), atol=1e-5)


def test_a_model_that_is_built_with_its_adapter_merged_is_refused():
    with pytest.raises(InputError, match=r"model\.name"):
        train(adapted(merges=True, start=0.1, training=False))


@pytest.mark.parametrize("written", ["here", "on another processor", "by release 0.1"])
def test_a_models_file_knows_the_model_by_its_outputs(written):
    keys = net("self.scale = 1.0", "x = x * self.scale") | {"evaluate.weights": "first"}
    arrays = dict(np.load(train(keys).model_file(0, 0)))
    if written != "here":
        arrays["arithmetic"], arrays["outputs"] = np.array("other"), arrays["outputs"] + 1e-6
    if written == "by release 0.1":
        outputs, _ = arrays.pop("outputs").ravel(), arrays.pop("arithmetic")
        summary = [0, 0, outputs @ np.cos(np.arange(40)), float(np.linalg.norm(outputs))]
        description = json.loads(str(arrays["description"])) | {"fingerprint": summary}
        arrays["description"] = np.array(json.dumps(description))
    np.savez("model.npz", **arrays)
    model = runpy.run_path("own.py")["Net"]((64,), 10)
    assert fedcmi_flwr.load_model("model.npz", model).module is model
    model.scale += 1e-5 if written == "here" else 1e-2
    with pytest.raises(InputError, match=r"model\.npz"):
        fedcmi_flwr.load_model("model.npz", model)


def test_torchscript_trains_like_the_plain_module():
    file = own(
        """
        def plain(shape, outputs): return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, outputs))
        def script(shape, outputs): return torch.jit.script(plain(shape, outputs))
        """
    )
    script, plain = (first_run({"model.name": f"{file}:{name}"}) for name in ("script", "plain"))
    np.testing.assert_allclose(script, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("above", "init", "forward"),
    [("exit(0)", "pass", "pass"), ("", "exit(0)", "pass"), ("", "pass", "exit(0)")],
)
def test_sys_exit_in_users_code_is_a_failure(above, init, forward, capsys):
    (name,) = net(init, forward, f"from sys import exit\n{above}").values()
    assert main(["run", "--engine", "local", "--set", f"model.name={name}"]) == 2
    assert "sys.exit(0) (own.py, line" in capsys.readouterr().err


def test_sys_exit_in_a_later_round_or_a_strategy_is_a_failure():
    file = own(
        """
        import sys
        from flwr.serverapp.strategy import FedAvg
        def train(net, loader, round): round < 3 or sys.exit(0)
        class Quits(FedAvg):
            def aggregate_train(self, server_round, replies):
                server_round < 3 or sys.exit(0)
                return super().aggregate_train(server_round, replies)
        """
    )
    for key, name in {"method.name": "train", "strategy.name": "Quits"}.items():
        with pytest.raises((InputError, RunError), match=r"sys\.exit\(0\) \(own\.py, line"):
            train({key: f"{file}:{name}"}, name)


@pytest.mark.parametrize("last", ["nn.Softmax(1)", "nn.Sigmoid()"])
def test_a_model_that_ends_in_probabilities_is_refused(last):
    source = f"def build(s, o): return nn.Sequential(nn.Linear(64, o), {last})"
    with pytest.raises(InputError, match=r"model\.name.*model\.losses"):
        train({"model.name": own(source) + ":build"})


def test_a_node_refuses_data_or_a_model_that_changed_after_the_plan():
    keys = write_clients("d.npz", [15] * 10)
    torch.save(torch.zeros(3), "bias.pt")
    source = """
        def build(s, o):
            model = nn.Linear(5, 3)
            model.bias.requires_grad_(False).data = torch.load("bias.pt")
            return model
        """
    keys |= {"model.name": own(source) + ":build"}
    train(keys)
    stack = Stack(keys)
    torch.save(torch.ones(3), "bias.pt")
    with pytest.raises(RunError, match=r"model\.name"):
        stack.play()
    with pytest.raises(InputError, match="its untrained model is another"):
        train(keys)
    stack = Stack(keys)
    write_clients("d.npz", [16] * 10)
    stack.node.catalog.keep([])  # as in a process of its own
    with pytest.raises(RunError, match=r"data\.source.*d\.npz"):
        stack.play()


CONSTANT = """
class Constant(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x[:, :3] + 0 * self.unused
"""
_studies = given(
    kind=st.sampled_from(["fresh", "mirror", "paper", "audit", "split"]),
    sizes=st.lists(st.integers(8, 60), min_size=6, max_size=9),
    recipe=st.sampled_from(
        [
            {},
            {"model.name": f"{MODELS}:plain"},
            {"model.name": f"{MODELS}:Stateful", "train.batch_size": 3},
            {"optimizer.name": "Adam", "train.lr": 0.01},
            {"method.name": "scaffold", "train.fraction": 0.7},
            {"evaluate.adapt": 1},
        ]
    ),
)
_quick = settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])


def uneven(kind, sizes):
    keys = write_clients(f"{uuid4().hex}.npz", sizes) | {"design.kind": kind}
    if kind != "split":  # which takes all the clients and records
        keys |= {"population.clients": 3, "population.samples": 4}
    return keys | {"data.classes": [0, 1, 2]}


def with_runs(keys, runs):
    if keys["design.kind"] == "paper":
        return keys | {"design.draws": runs // 2, "design.repeats": 2}
    return keys | {"design.runs": runs}


@_quick
@_studies
def test_run_0_depends_on_no_run_count_budget_or_earlier_call(kind, sizes, recipe):
    keys = uneven(kind, sizes) | recipe
    first = first_run(with_runs(keys, 2))
    torch.manual_seed(sum(sizes))
    later = first_run(with_runs(keys, 4), memory=2e-4, nodes=2)
    np.testing.assert_allclose(later, first, atol=1e-4)


@_quick
@_studies
def test_a_constant_model_has_no_gap(kind, sizes, recipe):
    keys = with_runs(uneven(kind, sizes) | recipe, 24)
    keys |= {"train.rounds": 1, "train.epochs": 1}
    keys |= (
        {"model.name": own(CONSTANT) + ":Constant"} if "model.name" in recipe else {"train.lr": 0.0}
    )
    ledger = fedcmi_flwr.run(SMALL, set=keys, engine="local", out=uuid4().hex, report=False).ledger
    (point,) = fedcmi_flwr.analyze(ledger, loss="cross_entropy").points
    assert len(Ledger(ledger).finished(0)) == point.runs == 24
    for gap in point.gap.values():
        assert abs(gap.value) <= 4 * gap.se + 1e-6


def test_two_outputs_that_could_both_be_the_logits_are_refused():
    source = "class Net(nn.Linear):\n def forward(self, x): return x[:, :10], super().forward(x)"
    with pytest.raises(InputError, match=r"model\.losses"):
        train({"model.name": own(f"{source}\ndef build(): return Net(64, 10)") + ":build"})
