"""`data.transform` reaches training batches alone, and a training function may ask for `client`."""

from pathlib import Path

import numpy as np
import pytest
from studies import losses, own, train, weights, write_clients

from fedcmi_flwr import InputError

CODE = """
    def same(x):
        return x

    def noisy(x):
        return x + torch.randn_like(x)

    def blank(x):
        return 0 * x

    def centred(x):
        return x - x.mean(0)

    def shorter(x):
        return x[1:]

    def by_index(model, loader):
        assert not loader.dataset[:][0].any() and not next(iter(loader))[0].any()
        next(model.parameters()).data += 1

    def named(model, loader, client):
        assert len(loader.dataset) > 0 and client.startswith("c")
        with open("seen.txt", "a") as file:
            print(client, float(loader.dataset[0][0][0]), file=file)
        next(model.parameters()).data += 0.01
"""


def test_a_transform_changes_training_and_repeats():
    file = own(CODE)
    assert np.allclose(weights({"data.transform": f"{file}:same"}), weights(), atol=1e-5)
    noisy = weights({"data.transform": f"{file}:noisy"})
    assert np.array_equal(noisy, weights({"data.transform": f"{file}:noisy"}))
    assert not np.allclose(noisy, weights(), atol=1e-3)


def test_scoring_sees_no_transform():
    blanked = train({"data.transform": f"{own(CODE)}:blank", "train.lr": 0.0}, "blanked")
    assert blanked.manifest.points[0].facts.trainer == "sequential"
    assert np.allclose(losses(blanked), losses(train({"train.lr": 0.0})), atol=1e-5)


def test_a_training_function_gets_transformed_records():
    file = own(CODE)
    keys = {"data.transform": f"{file}:blank", "method.name": f"{file}:by_index"}
    assert np.isfinite(weights(keys)).all()


def test_a_private_transform_cannot_mix_records():
    file, private = own(CODE), {"privacy.level": "record"}
    centred, blank = (
        weights({"data.transform": f"{file}:{name}", **private}) for name in ("centred", "blank")
    )
    assert np.array_equal(centred, blank)


def test_a_transform_must_keep_the_records():
    with pytest.raises(InputError, match=r"data\.transform"):
        train({"data.transform": f"{own(CODE)}:shorter"})


def test_a_function_gets_its_clients_name():
    keys = write_clients("clients.npz", [14] * 12) | {"method.name": f"{own(CODE)}:named"}
    train(keys | {"design.runs": 4})
    data = np.load("clients.npz")
    seen = [line.split() for line in Path("seen.txt").read_text().splitlines()]
    assert len({name for name, _ in seen}) > 8
    for name, first_feature in seen:
        assert data["client"][np.abs(data["x"][:, 0] - float(first_feature)).argmin()] == name
