import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score, roc_auc_score

import fedcmi_flwr
from fedcmi_flwr.analysis.audit import audit
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, supersample


def bits(rng, runs, clients, samples):
    V, U = rng.integers(2, size=(runs, clients)), rng.integers(2, size=(runs, clients, 2, samples))
    trained = (V[..., None] == [0, 1])[..., None, None] & (U[..., None] == [0, 1])
    return V, U, trained


def shifted(shift, runs=128, clients=5, samples=10, seed=0):
    """Standard normal losses about each record's own level, lowered when it is trained on."""
    rng = np.random.default_rng(seed)
    V, U, trained = bits(rng, runs, clients, samples)
    level = 5 * rng.normal(size=trained.shape[1:])
    return level + rng.normal(size=trained.shape) - shift * trained, V, U


def test_mislabelled_records_and_an_odd_client_come_out_on_top():
    rng = np.random.default_rng(0)
    V, U, trained = bits(rng, runs=128, clients=6, samples=10)
    label = rng.choice([-1.0, 1.0], size=trained.shape[1:])
    x = rng.normal(size=(*label.shape, 2)) + 2 * label[..., None]
    x[4, 1] += [9, -9]
    planted = [3, 50, 111]
    label.ravel()[planted] *= -1
    x, label = x.reshape(-1, 2), label.ravel()
    # The diagonal gives each record a feature of its own, with which the learner can memorise it.
    kernel = np.exp(-((x[:, None] - x) ** 2).sum(axis=-1) / 8) + np.eye(len(x))

    def kernel_ridge(used):
        weights = np.linalg.solve(kernel[used][:, used] + np.eye(used.sum()), label[used])
        return (kernel[:, used] @ weights - label) ** 2 + rng.normal(0, 0.03, len(label))

    loss = np.reshape([kernel_ridge(used.ravel()) for used in trained], trained.shape)
    found = audit(loss, V, U)
    records, clients = found.records.to_frame(), found.clients.to_frame()
    ordinary = records[(records.row != 4) | (records.side != 1)]
    assert sorted(ordinary.index[:3]) == planted
    assert records.flagged[planted].all()
    assert (clients.index[0], clients.row.iloc[0], clients.side.iloc[0]) == (9, 4, 1)
    assert clients.flagged.iloc[0]


PLANTED, ODD_CLIENT = [5, 47, 90], 7


def audit_fedavg(folder, lr):
    """Eight clients of 16 records, all drawn, with the frames indexed by the data's own ids."""
    rng = np.random.default_rng(0)
    client, y = np.arange(128) // 16, rng.integers(2, size=128)
    x = rng.normal(0, 0.3, size=(128, 100))
    x[:, 0] += np.where(client == ODD_CLIENT, 0, 2 * (2 * y - 1))
    x[:, 1] += np.where(client == ODD_CLIENT, 2 * (2 * y - 1), 0)
    y[PLANTED] ^= 1
    np.savez(folder / "data.npz", x=x.astype(np.float32), y=y, client=client)
    study = {
        "data": {"source": str(folder / "data.npz")},
        "population": {"partition": "natural", "clients": 4, "samples": 8},
        "design": {"kind": "audit", "runs": 64},
        "model": {"name": "linear"},
        "train": {"rounds": 4, "epochs": 25, "lr": lr},
        "evaluate": {"count": 1},
    }
    fedcmi_flwr.run(study, out=folder / "ledger", engine="local", report=False, quiet=True)
    runs = Ledger(folder / "ledger").runs(0)
    sample = supersample(runs, 4, "cross_entropy", 4)
    found = audit(sample.loss, sample.V, sample.U)
    record_at = runs[0].table.record[np.argsort(runs[0].table.place)]
    records, clients = found.records.to_frame(), found.clients.to_frame()
    records.index, clients.index = record_at[records.index], client[record_at[16 * clients.index]]
    return records, clients


def test_fedavg_exposes_mislabelled_records_and_an_odd_client(tmp_path):
    records, clients = audit_fedavg(tmp_path, lr=0.5)
    assert sorted(records.index[:3]) == PLANTED
    assert records.flagged[PLANTED].all()
    assert clients.index[0] == ODD_CLIENT
    assert clients.flagged[ODD_CLIENT]


def test_fedavg_that_never_steps_flags_nothing(tmp_path):
    records, clients = audit_fedavg(tmp_path, lr=0.0)
    assert not records.flagged.any()
    assert not clients.flagged.any()


@pytest.mark.parametrize("coarse", [False, True])
def test_a_learner_that_ignores_its_data_flags_nothing(coarse):
    loss, V, U = shifted(0)
    found = audit(loss > 0 if coarse else loss, V, U)
    for level in found.records, found.clients:
        assert not level.flagged.any()
        assert level.information.mean() < 0.02
        assert level.attack.auc.value == pytest.approx(0.5, abs=0.03)
        assert level.attack.rates[0].true_positive.value == pytest.approx(0.1, abs=0.03)


def test_a_fixed_model_is_exactly_at_chance():
    loss, V, U = shifted(0)
    found = audit(np.broadcast_to(loss[0], loss.shape), V, U).records
    assert (found.q_value == 1).all()
    assert found.information == pytest.approx(0)
    assert found.attack.auc.value == 0.5
    assert found.attack.rates[1].true_positive.value == pytest.approx(0.05)


def test_false_discoveries_are_controlled():
    leaky = np.random.default_rng(1).random((3, 2, 10, 2)) < 0.2
    flags = np.array(
        [audit(*shifted(2 * leaky, 64, 3, seed=seed)).records.flagged for seed in range(30)]
    )
    false_share = flags[:, ~leaky].sum(axis=1) / flags.sum(axis=(1, 2, 3, 4))
    assert 0.02 < false_share.mean() < 0.06
    assert flags[:, leaky].mean() > 0.9


def test_the_attack_finds_the_gaussian_trade_off():
    found = audit(*shifted(1, runs=800, clients=2)).records.attack
    assert found.auc.low < stats.norm.cdf(1 / math.sqrt(2)) < found.auc.high < found.auc.low + 0.03
    assert len(found.rates) == 3
    for rate in found.rates:
        truth = stats.norm.cdf(1 + stats.norm.ppf(rate.false_positive))
        assert rate.true_positive.low < truth < rate.true_positive.high


def test_a_cells_figures_match_scikit_learns():
    loss, V, U = shifted(1)
    wrong = loss > loss.mean(axis=0)
    runs = V[:, 2] == 1
    held_out, cell = U[runs, 2, 1, 3] == 1, (2, 1, 3, 0)
    graded, coarse = audit(loss, V, U).records, audit(wrong, V, U).records
    assert graded.auc[cell] == pytest.approx(roc_auc_score(held_out, loss[runs, *cell]))
    assert coarse.auc[cell] == pytest.approx(roc_auc_score(held_out, wrong[runs, *cell]))
    plug_in = coarse.information[cell] + coarse.chance[cell]
    assert plug_in == pytest.approx(mutual_info_score(held_out, wrong[runs, *cell]))


def test_a_memoriser_reveals_every_bit():
    V, U, trained = bits(np.random.default_rng(0), 256, 2, 3)
    found = audit(~trained, V, U)
    for level in found.records, found.clients:
        assert level.flagged.all()
        assert level.information == pytest.approx(math.log(2), abs=0.04)
        assert level.attack.auc.value == level.attack.rates[1].true_positive.value == 1


def test_a_memoriser_is_always_caught_as_soon_as_a_rate_is_given():
    V, U, trained = bits(np.random.default_rng(0), 40, 4, 5)
    assert audit(~trained, V, U).records.attack.rates[0].true_positive.value == 1


def test_rates_that_the_runs_cannot_support_are_withheld():
    found = audit(*shifted(1, runs=64))
    rates = found.records.attack.rates
    assert [rate.runs_needed for rate in rates] == [40, 80, 400]
    assert [rate.true_positive is None for rate in rates] == [False, True, True]
    row = found.to_frame().loc["clients", "TPR at 1% FPR"]
    assert np.isnan(row["value"])
    assert row["runs_needed"] == 200


def test_a_client_that_never_took_part_is_not_judged():
    loss, V, U = shifted(1, runs=8)
    V[:, 0] = 0
    found = audit(loss, V, U)
    assert np.isnan(found.records.auc[0, 1]).all()
    assert np.isnan(found.clients.auc[0]).all()
    assert not found.records.flagged[0, 1].any()


def test_bad_input_is_refused():
    loss, V, U = shifted(1, runs=8)
    for arguments, message in [
        ((loss[:4], V[:4], U[:4]), "at least 8 runs"),
        ((loss, V, U[..., :2]), "`U` has shape"),
        ((loss * np.inf, V, U), "NaN or infinity"),
        ((loss, V + 1, U), "only 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(*arguments)
