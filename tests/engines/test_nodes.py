"""What a real node reads and tells, and what the server makes of it, without processes."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nodes import Sites
from processes import write_node_files
from studies import losses, own

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.wire.messages import unpack_replies

TABLE = {"data.label": "ill", "train.rounds": 8, "evaluate.count": 1}
FEDERATED = TABLE | {"train.alone": False}


def hospitals(sizes=(90, 120, 150), folder="tables", change=lambda name, frame: frame):
    Path(folder).mkdir()
    for number, size in enumerate(sizes):
        rng = np.random.default_rng(number)
        age, smoker = rng.normal(60 + 5 * number, 9, size).round(1), rng.random(size) < 0.4
        ill = rng.random(size) < 1 / (1 + np.exp((65 - age) / 10 - smoker + 0.4))
        frame = pd.DataFrame({"age": age, "smoker": np.where(smoker, "yes", "no"), "ill": ill * 1})
        frame["dose"] = np.where(np.arange(size) < 15, np.nan, rng.normal(size=size).round(2))
        change("abcdef"[number], frame).to_csv(f"{folder}/{'abcdef'[number]}.csv", index=False)
    return sorted(Path(folder).iterdir())


def arrays(count=4):
    keys = write_node_files(count) | {"train.lr": 0.3, "train.rounds": 3}
    del keys["population.partition"]
    return keys, sorted(Path("nodes").iterdir())


def simulate(keys, out="simulated"):
    fedcmi_flwr.run({}, set=keys, out=out, engine="local", report=False, quiet=True)
    return out


def numbers(result, path=""):
    if isinstance(result, dict | list):
        pairs = result.items() if isinstance(result, dict) else enumerate(result)
        return {k: v for key, part in pairs for k, v in numbers(part, f"{path}.{key}").items()}
    return {path: result}


def values(result):
    return {path: value for path, value in numbers(result).items() if path.endswith(".value")}


def test_a_study_that_declares_nothing_gives_the_simulations_results_from_sums():
    keys, files = TABLE | {"data.groups": ["smoker"]}, hospitals()
    real = fedcmi_flwr.analyze(Sites(files, secret=0).run(keys))
    simulated = fedcmi_flwr.analyze(simulate(keys | {"data.source": "tables"}))
    facts = Ledger("ledger").manifest.points[0].facts
    assert facts.features == ["age", "smoker=no", "smoker=yes", "dose", "dose is missing"]
    assert (facts.classes, facts.scaling) == (["0", "1"], "whole-file")
    assert all(run.clients and not run.losses for run in Ledger("ledger").runs(0))
    assert real.validation.events == simulated.validation.events
    for name, expected in simulated.validation.tables.items():
        sites = real.validation.tables[name]
        ours, theirs = (each.point.to_dict() for each in (sites, expected))
        for field in ("risk", "gap", "these_sites", "groups"):
            assert values(ours[field]) == pytest.approx(values(theirs[field]), abs=1e-4)
        columns = [column for column in sites.table if column.startswith(("left", "fed", "alone"))]
        ours, theirs = (each.table.set_index("site").sort_index() for each in (sites, expected))
        if name == "auc":
            np.testing.assert_allclose(ours[columns], theirs[columns], atol=2e-3)
        else:  # the largest record is known only by a sum, which is no smaller
            np.testing.assert_allclose(ours.left_out, theirs.left_out, atol=1e-4)
            assert (ours.left_out_high >= theirs.left_out_high - 1e-4).all()
            assert (ours.left_out_high <= theirs.left_out_high + 0.6).all()
    assert (
        fedcmi_flwr.report.write("ledger")
        .with_name("figures")
        .joinpath("sites-calibration-0.png")
        .exists()
    )


def test_a_regression_has_its_rmse_and_r2_from_sums():
    keys, files = FEDERATED | {"data.label": "age"}, hospitals()
    real = fedcmi_flwr.analyze(Sites(files, secret=0).run(keys)).validation.tables
    simulated = fedcmi_flwr.analyze(simulate(keys | {"data.source": "tables"})).validation.tables
    for name in ("rmse", "r2"):
        ours, theirs = (each[name].point.reported["unseen"] for each in (real, simulated))
        assert ours.value == pytest.approx(theirs.value, abs=1e-4)
        assert ours.low <= theirs.low + 1e-4 < theirs.high <= ours.high + 2e-4


def test_tables_give_the_information_and_the_bounds():
    keys, files = arrays()
    keys |= {"design.runs": 8}
    real, simulated = Sites(files, secret=0, min_records=5).run(keys), simulate(keys)
    (ours,), (theirs,) = (fedcmi_flwr.analyze(each).points for each in (real, simulated))
    for field in ("risk", "gap", "information"):
        assert values(ours.to_dict()[field]) == pytest.approx(values(theirs.to_dict()[field]))
    assert ours.gap_bound["fast"].value == pytest.approx(theirs.gap_bound["fast"].value)
    (continuous,) = fedcmi_flwr.analyze(real, loss="cross_entropy").points
    assert continuous.information["out_of_sample"].value > 0
    assert continuous.gap_bound["moment"].value >= continuous.gap["total"].value


STATEFUL = """
def train(net, loader, lr, state):
    state["seen"] = loader.dataset[:][0] + state.get("seen", 0)
    for x, y in loader:
        net.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        for weight in net.parameters():
            weight.data -= lr * weight.grad / (1 + state["seen"].abs().mean())
"""


@pytest.mark.parametrize("kind", ["table", "stateful", "supersample"])
def test_no_array_that_leaves_a_node_grows_with_its_records(kind):
    keys = {
        "table": TABLE | {"data.groups": ["smoker"]},
        "stateful": FEDERATED | {"train.rounds": 2, "method.name": f"{own(STATEFUL)}:train"},
        "supersample": FEDERATED | {"train.lr": 0.5, "population.clients": 1, "design.runs": 2},
    }[kind]
    shapes = []
    for scale in (1, 3):
        sites = Sites(hospitals([100 * scale] * 2, f"tables-{scale}"), home=f"sites-{scale}")
        sized = {"population.samples": 20 * scale} if kind == "supersample" else {}
        sites.run(keys | sized, f"ledger-{scale}")
        shapes.append({(name, array.shape) for name, array in sites.sent()})
    assert shapes[0] == shapes[1]
    assert {name for name, _ in shapes[0]}.isdisjoint({"record", "chosen", "loss.error"})


def test_the_folds_and_the_noise_do_not_follow_from_the_studys_seed():
    keys, files = arrays(2)
    full = keys | {"population.samples": 15, "design.runs": 2}
    np.savez(files[1], **{name: array[:30] for name, array in np.load(files[1]).items()})

    def chosen(secret):
        ledger = Sites(files, secret, f"sites-{secret}", share="records").run(full, f"u-{secret}")
        table = Ledger(ledger).run(0, 0).table
        return set(table.names[table.role == 0].tolist())

    public = Ledger(simulate(full)).run(0, 0).table
    assert chosen(0) != chosen(None) != chosen(7)
    assert len(chosen(0)) == (public.role == 0).sum()

    def noise(secret, level, out):
        sites = Sites(files, secret, f"sites-{secret}")
        private = {"level": "record", "noise": level, "clip": 1e-3}
        sites.run(full | {"privacy": private, "train.rounds": 1, "train.epochs": 1}, out)
        return next(array for name, array in sites.sent() if name == "update")[0] / level

    first = noise(0, 1e3, "first")
    np.testing.assert_array_equal(first, noise(0, 1e3, "again"))
    assert first.std() == pytest.approx(0.3 * 1e-3 / 15, rel=0.15)
    for other in noise(0, 2e3, "louder"), noise(7, 1e3, "other"):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.2
    (point,) = fedcmi_flwr.analyze("first").points
    assert point.privacy.epsilon < point.privacy.epsilon_all_runs
    assert "privacy-covers-updates" in point.codes


def test_rare_values_are_merged_before_anything_is_computed_from_them():
    def with_rare(name, frame):
        frame.loc[0, "smoker"] = "secret"
        return frame.assign(flag=np.arange(len(frame)) < (2 if name == "a" else 30), few=np.nan)

    sites = Sites(hospitals(change=with_rare), secret=0)
    facts = Ledger(sites.run(FEDERATED | {"train.rounds": 1})).manifest.points[0].facts
    assert not any("secret" in str(reply.content) for reply in sites.replies)
    first = next(reply for reply in sites.replies if reply.metadata.message_type == "train")
    gradient = unpack_replies(first.content)[0].arrays["update"][0, : len(facts.features)]
    by_feature = dict(zip(facts.features, gradient, strict=True))
    assert by_feature["flag=true"] == by_feature["few"] == 0 != by_feature["age"]


def test_small_nodes_merge_their_folds_and_withhold_small_classes():
    def one_sided(name, frame):
        return frame.assign(ill=(np.arange(len(frame)) < 4) * 1) if name == "b" else frame

    ledger = Ledger(Sites(hospitals((15, 25, 150), change=one_sided)).run(FEDERATED))
    counts = np.array([run.clients.records for run in ledger.runs(0)])
    assert counts[counts > 0].min() >= 10
    assert counts[:5, :, 1].sum(axis=0).tolist() in ([0, 25, 150], [0, 25, 0], [0, 0, 150])
    assert ledger.manifest.points[0].facts.events[:2] == [None, None]
    assert not ledger.site_sums["0/auc/weight"][:, :, :2].any()
    assert not ledger.site_sums["0/bins"][:2].any()
    bins = ledger.site_sums["0/bins"][2, 1]
    filled = bins[bins[:, 0] > 0]
    assert min(filled[:, 2].min(), (filled[:, 0] - filled[:, 2]).min()) >= 10 - 1e-9
    analysis = fedcmi_flwr.analyze(ledger.path)
    assert analysis.validation.tables["auc"].table.left_out.notna().sum() == 1
    assert "small-node" in analysis.points[0].codes


@pytest.mark.parametrize(
    ("keys", "config", "setting"),
    [
        ({"design.kind": "audit"}, {}, 'share="records"'),
        ({"population.samples": 6}, {}, "min-records=10"),
        ({}, {"min_records": 50}, "min-records=50"),
        ({}, {"min_record": 50}, "min-record"),
    ],
)
def test_a_study_that_needs_more_than_a_node_allows_stops_before_training(keys, config, setting):
    study, files = arrays(2)
    sites = Sites(files, **config)
    with pytest.raises(InputError, match=setting) as error:
        sites.run(study | keys)
    assert "clinic-0" in str(error.value) or "min_record" in config
    assert not Path("ledger").exists()


def test_nodes_whose_columns_disagree_get_one_message():
    def spoiled(name, frame):
        changed = {"b": frame.drop(columns="dose"), "c": frame.assign(smoker=frame.age // 9)}
        return changed.get(name, frame)

    with pytest.raises(InputError) as error:
        Sites(hospitals(change=spoiled)).run(TABLE)
    assert "'smoker' holds categories at a, b; holds numbers at c" in str(error.value)
    assert "is absent at b" in str(error.value)


def test_nodes_may_differ_in_order_spelling_and_the_classes_that_they_have():
    def varied(name, frame):
        if name == "b":
            return frame.rename(columns=str.upper).iloc[:, ::-1].replace({"yes": "Yes"})
        return frame.assign(ill=1, dose=np.nan) if name == "c" else frame

    ledger = Ledger(Sites(hospitals(change=varied)).run(FEDERATED))
    assert len(ledger.manifest.points[0].facts.features) == 5


def test_what_quotes_a_value_stays_on_the_node(capsys):
    files = hospitals(
        change=lambda name, frame: frame.assign(age=frame.age.mask(frame.ill > 0, -999))
    )
    with pytest.raises(InputError, match=r"data\.missing_values") as error:
        Sites(files).run(TABLE)
    assert "-999" in capsys.readouterr().err
    assert "-999" not in str(error.value)


def test_a_node_logs_what_it_sent_and_keeps_its_files_to_itself():
    sites = Sites(hospitals((60, 70)))
    sites.run(FEDERATED | {"train.rounds": 2})
    assert len(Path("sites/a/sent.log").read_text().splitlines()) == len(sites.replies) // 2
    modes = {stat.S_IMODE(file.stat().st_mode) & 0o077 for file in Path("sites/a").rglob("*")}
    assert modes == {0}


def test_a_study_resumes_with_its_clients_state_after_a_node_is_lost():
    keys, files = arrays(2)
    keys |= {"method.name": "scaffold", "train.rounds": 4, "design.runs": 2, "evaluate.count": 4}

    class Failing(Sites):
        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages)
            return replies if len(self.replies) < 15 else replies[1:]

    with pytest.raises(RunError, match="clinic-0"):
        Failing(files, min_records=5).run(keys)
    assert Path("ledger/checkpoint.npz").exists()
    resumed, whole = (Sites(files, min_records=5).run(keys, out) for out in ("ledger", "whole"))
    for ours, theirs in zip(Ledger(resumed).runs(0), Ledger(whole).runs(0), strict=True):
        np.testing.assert_array_equal(*(run.sums["cross_entropy"].total for run in (ours, theirs)))
    assert not list(Path("sites").rglob("state-*"))

    shutil.rmtree("sites/clinic-0")  # and with it the secret
    with pytest.raises(InputError, match="different study"):
        Sites(files, min_records=5).run(keys)


def test_a_ledger_keeps_the_nodes_that_it_started_with():
    keys, files = arrays()
    keys |= {"population.clients": 1, "design.runs": 2}
    Sites(files[:3]).run(keys)
    Sites(files[::-1]).run(keys | {"design.runs": 4})
    assert Ledger("ledger").manifest.points[0].facts.pool == ["clinic-0", "clinic-1", "clinic-2"]
    with pytest.raises(RunError, match=r"have not joined: clinic-2$"):
        Sites(files[:2]).run(keys)


def test_a_file_that_is_replaced_after_its_node_joined_is_not_trained_on():
    keys, files = arrays(2)

    def replace_file(event):
        if event.kind == "progress":
            np.savez(files[1], **{name: 2 - array for name, array in np.load(files[1]).items()})

    with pytest.raises(RunError, match="has changed since the study started"):
        Sites(files, min_records=5).run(keys, listener=replace_file)


RECIPE = """
def build(shape, outputs):
    return nn.Sequential(nn.Linear(5, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 3))

def train(net, loader, lr, state, send, received):
    state["rounds"] = state.get("rounds", torch.tensor(0)) + 1
    for x, y in loader:
        net.zero_grad()
        nn.functional.cross_entropy(net(x) + received.get("bias", 0), y).backward()
        for own in net[1:].parameters():
            own.data -= lr / state["rounds"] * own.grad
    send["bias"] = net[2].bias
"""


@pytest.mark.parametrize("kind", ["plain", "scaffold", "own"])
def test_nodes_that_share_records_give_a_simulations_losses_and_upload_float32(kind):
    keys, files = arrays()
    keys |= {"design.runs": 2}
    if kind == "scaffold":
        keys |= {"method.name": "scaffold", "train.fraction": 0.5}
    if kind == "own":
        keys |= {"model": {"name": f"{own(RECIPE)}:build", "personal": ["2.*"]}}
        keys |= {"method.name": f"{own(RECIPE)}:train"}
    sites = Sites(files, secret=0, share="records")
    np.testing.assert_allclose(losses(sites.run(keys)), losses(simulate(keys)), atol=1e-5)
    assert {array.dtype.name for name, array in sites.sent() if name == "update"} == {"float32"}
