"""Changes that no key, hash or digest of code shows, and that still make another study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import own, train, warned

from fedcmi_flwr import InputError

TABLE = {
    "data": {"source": "table.csv", "label": "y", "task": "regression"},
    "population.partition": "iid",
    "train.lr": 0.01,
}
READS_A_FILE = """
    from pathlib import Path

    def train(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), float(Path("rate.txt").read_text()))
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
"""


def write_table(scale=1, shift=0):
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 400))
    pd.DataFrame({"a": a, "y": (a + noise) * scale + shift}).to_csv("table.csv", index=False)


@pytest.mark.parametrize("units", [{"scale": 1024}, {"shift": 273}])
def test_a_label_in_other_units_is_another_study(units):
    write_table()
    train(TABLE)
    write_table(**units)
    with pytest.raises(InputError, match="different study: its label's scale"):
        train(TABLE)


def test_own_losses_are_told_that_their_label_is_standardized():
    write_table(scale=10)
    file = own("def losses(model, batch): return {'absolute': (model(batch[0])[:, 0]).abs()}")
    assert "gets the label standardized" in warned(TABLE | {"model.losses": f"{file}:losses"})


def test_a_change_in_a_file_that_a_function_reads_is_another_study():
    keys = {"method.name": f"{own(READS_A_FILE)}:train"}
    Path("rate.txt").write_text("0.1")
    train(keys)
    assert len(train(keys | {"design.runs": 3}).runs(0)) == 3
    Path("rate.txt").write_text("0.11")
    with pytest.raises(InputError, match="your functions trained otherwise"):
        train(keys | {"design.runs": 4})
