import gzip
import pickle
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from studies import job, write_clients

from fedcmi_flwr import InputError
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.partitions import partition
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import PopulationKeys

LABELS = np.arange(4000) % 10


def population(keys):
    return Catalog().population(job(keys).studies[0])


def draw(name, clients=10, samples=20, labels=LABELS, seed=0, **more):
    keys = PopulationKeys(partition=name, clients=clients, samples=samples, **more)
    return partition(labels, keys, np.random.default_rng(seed))


@given(
    st.sampled_from(["iid", "shards", "classes", "dirichlet"]),
    st.integers(1, 8),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_no_record_appears_twice_in_a_draw(name, clients, samples, seed):
    rows = draw(name, clients, samples, seed=seed)
    assert rows.shape == (2 * clients, 2 * samples)
    assert len(np.unique(rows)) == rows.size


def test_label_mixes_are_what_each_partition_promises():
    def labels_each(rows):
        return np.array([len(set(LABELS[client])) for client in rows])

    assert labels_each(draw("classes")).max() == 2
    assert labels_each(draw("shards")).max() <= 4
    assert labels_each(draw("iid")).min() >= 8
    assert labels_each(draw("dirichlet", alpha=0.02)).mean() < 3
    assert labels_each(draw("dirichlet", alpha=100.0)).min() >= 8


def test_records_are_shuffled_inside_a_client():
    halves = LABELS[draw("shards", clients=20)].reshape(40, 2, -1).mean(axis=2)
    assert np.abs(halves[:, 0] - halves[:, 1]).mean() < 1


def test_dirichlet_sizes_hold_when_labels_run_out():
    labels = np.repeat([0, 1, 2], [3, 17, 380])
    assert sorted(draw("dirichlet", 10, 10, labels, alpha=0.01).ravel()) == [*range(400)]
    keys = {"population.partition": "dirichlet", "population.clients": 20}
    assert population({**keys, "population.samples": 22}).pool_info.sampling == "dependent"
    assert population({**keys, "population.samples": 2}).pool_info.sampling == "independent"


@pytest.mark.parametrize("name", ["shards", "classes", "natural"])
def test_too_little_data_gives_sizes_that_fit(name):
    keys = write_clients("d.npz", [30] * 50 + [297]) if name == "natural" else {}
    keys |= {"population.partition": name, "population.clients": 30, "population.samples": 14}
    keys |= {"population.samples": 20} if name == "shards" else {}
    with pytest.raises(InputError, match="1,797") as error:
        _ = population(keys).pool_info
    advice = re.findall(r"clients = (\d+) and samples = (\d+)", str(error.value))
    assert advice
    for clients, samples in advice:
        sizes = {"population.clients": int(clients), "population.samples": int(samples)}
        assert population(keys | sizes).pool_info


def test_a_sweep_keeps_the_same_clients_eligible():
    keys = write_clients("d.npz", [5, 9] + [12] * 8) | {"sweep": [{"population.samples": [2, 6]}]}
    pools = [Catalog().population(study).pool_info for study in job(keys).studies]
    assert [pool_info.left_out for pool_info in pools] == [("c0", "c1")] * 2


def test_a_natural_seat_holds_one_clients_records():
    built = population(write_clients("d.npz", [15] * 12))
    clients = design_of(built.study).assign(built.pool_info, run=2).clients
    assert len(set(clients)) == 8
    for client, rows in zip(clients, built.records(1, range(8)), strict=True):
        assert set(built.dataset.client[rows]) == {built.pool_info.names[client]}
        assert len(set(rows)) == 12


def bits(keys):
    built = population({"population.clients": 20, **keys})
    runs = range(design_of(built.study).runs(built.pool_info))
    rosters = [design_of(built.study).assign(built.pool_info, run) for run in runs]
    U = np.array(
        [
            [design_of(built.study).split(built.study.seed, run, seat, 12) for seat in range(40)]
            for run in runs
        ]
    )
    return [seats.draw for seats in rosters], np.array([s.takes_part for s in rosters]), U


def test_fresh_bits_are_fair_and_pick_one_of_each_pair():
    draws, V, U = bits({"design.runs": 50})
    assert draws == [*range(50)]
    assert (V[:, ::2] != V[:, 1::2]).all()
    assert (U[..., ::2] != U[..., 1::2]).all()
    assert V[:, 0::2].mean() == pytest.approx(0.5, abs=0.05)
    assert U[..., 0::2].mean() == pytest.approx(0.5, abs=0.02)


def test_mirror_flips_v_and_keeps_u():
    draws, V, U = bits({"design.kind": "mirror", "design.runs": 4})
    assert draws == [0, 0, 1, 1]
    assert (V[0] != V[1]).all()
    assert (U[0] == U[1]).all()
    assert (U[0] != U[2]).any()


def test_paper_has_one_v_a_draw_and_audit_one_draw():
    draws, V, U = bits({"design.kind": "paper", "design.draws": 2, "design.repeats": 3})
    assert draws == [0, 0, 0, 1, 1, 1]
    assert (len(np.unique(V, axis=0)), len(np.unique(U, axis=0))) == (2, 6)
    draws, V, U = bits({"design.kind": "audit", "design.runs": 5})
    assert (set(draws), len(np.unique(V, axis=0)), len(np.unique(U, axis=0))) == ({0}, 5, 5)


def test_a_fraction_is_chosen_anew_among_those_who_take_part():
    built = population({"population.clients": 10, "train.fraction": 0.3})
    seats = design_of(built.study).assign(built.pool_info, 0)
    chosen = np.array([select_clients(built.study, seats, round_) for round_ in range(1, 40)])
    assert chosen.shape == (39, 3)
    assert set(chosen.ravel()) == set(np.flatnonzero(seats.takes_part))


def write_table(rows_each):
    rng = np.random.default_rng(0)
    rows = [f"{rng.normal(100, 9)},{i % 2},c{i % 10}" for i in range(10 * rows_each)]
    Path("t.csv").write_text("\n".join(["size,y,client", *rows]))
    return {"data.source": "t.csv", "population.partition": "natural"}


def test_scaling_is_fitted_on_records_that_no_draw_uses():
    built = population(write_table(40))
    drawn = np.concatenate([np.concatenate(built.records(d, range(8))) for d in range(60)])
    aside = np.setdiff1d(np.arange(400), drawn)
    assert (built.scaling, len(aside)) == ("set-aside", 40)
    assert built.dataset.x[aside].mean() == pytest.approx(0, abs=1e-6)


def test_scaling_says_when_it_took_the_whole_file():
    assert population(write_table(12)).scaling == "whole-file"
    raw = population(write_table(12) | {"data.standardize": False})
    assert (raw.scaling, round(raw.dataset.x.mean(), -1)) == ("none", 100)
    assert population(write_table(12) | {"data.scaling": {"size": [100, 9]}}).scaling == "declared"


def test_digits_are_scikit_learns():
    x, y = load_digits(return_X_y=True)
    digits = load_dataset(DataKeys())
    assert np.array_equal(digits.x, x / 16)
    assert np.array_equal(digits.y, y)


def test_cifar10_comes_channels_first_with_both_parts(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    folder, image = Path("cifar-10-batches-py"), np.arange(3072).astype(np.uint8)
    folder.mkdir()
    for label, name in enumerate([*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]):
        (folder / name).write_bytes(pickle.dumps({"data": image[None], "labels": [label]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": [*"abcdefghij"]}))
    dataset = load_dataset(DataKeys(source="cifar10", root="."))
    assert (dataset.y.tolist(), dataset.classes[9]) == ([0, 1, 2, 3, 4, 5], "j")
    assert np.array_equal(dataset.x[5], image.reshape(3, 32, 32))


def test_torchvision_sources_are_read_from_data_root():
    def write(file, array, code=8):
        head = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_bytes(head + array.tobytes())
        Path(f"{file}.gz").write_bytes(gzip.compress(b""))

    images, labels = np.full((3, 28, 28), 7, np.uint8), np.array([4, 5, 6], np.uint8)
    for part, half in (("train", "train"), ("t10k", "test")):
        write(f"MNIST/raw/{part}-images-idx3-ubyte", images)
        write(f"MNIST/raw/{part}-labels-idx1-ubyte", labels)
        write(f"QMNIST/raw/qmnist-{half}-images-idx3-ubyte", images)
        columns = np.c_[labels, [0] * 3, [11, 11, 12], np.zeros((3, 5))].astype(">i4")
        write(f"QMNIST/raw/qmnist-{half}-labels-idx2-int", columns, code=12)
    mnist, qmnist = (load_dataset(DataKeys(source=name, root=".")) for name in ("mnist", "qmnist"))
    assert mnist.x.shape == qmnist.x.shape == (6, 1, 28, 28)
    assert mnist.y.tolist() == qmnist.y.tolist() == [4, 5, 6] * 2
    assert qmnist.client.tolist() == ["11", "11", "12"] * 2


def test_a_failed_download_says_where_to_put_the_files(monkeypatch):
    def offline(self):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.MNIST.download", offline)
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte.* in here/FashionMNIST/raw"):
        load_dataset(DataKeys(source="fashion-mnist", root="here"))


X, Y = np.zeros((6, 2)), np.arange(6) % 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X, "y": Y}, "d.npz"),
        ({"x": X, "y": Y[:4]}, "d.npz"),
        ({"x": Y, "y": Y}, "d.npz"),
        ({"x": np.where(np.eye(6, 2, -3), np.nan, X), "y": Y}, "record 3"),
        ({"x": X + 1e300, "y": Y}, "d.npz"),
        ({"x": X, "y": np.where(Y, np.nan, 1)}, "d.npz"),
        ({"x": X, "y": Y.astype(object)}, "`y`"),
        ({"x": X, "y": Y, "client": X}, "client"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(DataKeys(source="d.npz"))


def test_a_damaged_npz_is_bad_input():
    np.savez_compressed("d.npz", x=np.zeros((4000, 3)), y=np.arange(4000) % 2)
    content = bytearray(Path("d.npz").read_bytes())
    content[60:70] = b"\xff" * 10
    Path("d.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"d\.npz"):
        load_dataset(DataKeys(source="d.npz"))


@pytest.mark.parametrize(("sizes", "advice"), [([50] * 4, []), ([50, 50, 70, 70], [("1", "5")])])
def test_sizes_that_fit_respect_min_records(sizes, advice):
    keys = write_clients("d.npz", sizes) | {"population.partition": "natural"}
    keys |= {"population.clients": 2, "population.samples": 5, "population.min_records": 60}
    with pytest.raises(InputError, match=r"population\.min_records") as error:
        _ = population(keys).pool_info
    assert re.findall(r"clients = (\d+) and samples = (\d+)", str(error.value)) == advice


def test_semantic_clients_need_classes():
    with pytest.raises(InputError, match=r"population\.partition"):
        population({"population.partition": "semantic", "data.task": "unlabelled"})
