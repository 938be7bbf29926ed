import numpy as np
import pytest
from reading import codes, load

from fedcmi_flwr.data.scaling import standardize, undeclared
from fedcmi_flwr.data.tables.reader import read_table
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

FIRST_TWO = np.arange(2)


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(
        "time,town,fixed,y\n1700000001,a,0.1,0.5\n1700000003,b,0.1,6.5\n1700000007,a,2.1,9.5\n"
    )
    return read_table(path, DataKeys())


def test_only_the_given_rows_are_fitted_and_a_timestamp_keeps_its_seconds(table):
    scaled = standardize(table, DataKeys(), FIRST_TWO)
    expected = np.float32([[-1, 1, 0, 0], [1, 0, 1, 0], [5, 1, 0, 2]])
    np.testing.assert_array_equal(scaled.x, expected, strict=True)
    np.testing.assert_array_equal(scaled.y, np.float32([[-1], [1], [2]]), strict=True)
    assert scaled.label_scale == 3
    assert table.x[0, 0] == 1.7e9


def test_declared_scaling_needs_no_rows(table):
    scaling = {"Time": [1.7e9, 2.0], "y": [0.5, 3.0]}
    assert undeclared(table, DataKeys()) == ["time", "fixed", "y"]
    assert undeclared(table, DataKeys(scaling=scaling)) == ["fixed"]
    scaled = standardize(table, DataKeys(scaling={**scaling, "fixed": [0.0, 1.0]}), np.arange(0))
    assert scaled.x[:, 0].tolist() == [0.5, 1.5, 3.5]
    assert scaled.y[:, 0].tolist() == [0, 2, 3]


def test_a_column_that_varies_only_elsewhere_gets_a_remark(table):
    assert codes(standardize(table, DataKeys(), FIRST_TWO)) == ["only-centred"]
    assert standardize(table, DataKeys(), np.arange(3)).warnings == table.warnings


def test_the_hash_covers_the_labels_units():
    metres, halves = (
        standardize(load(f"a,y\n1,{0.25 * factor}\n2,{0.75 * factor}\n"), DataKeys(), FIRST_TWO)
        for factor in (1, 2)
    )
    np.testing.assert_array_equal(metres.y, halves.y)
    assert metres.hash != halves.hash


@pytest.mark.parametrize(
    ("scaling", "message"),
    [({"town": [0.0, 1.0]}, "'town'.*time, fixed, y"), ({"time": [0.0, 0.0]}, "above 0")],
)
def test_unusable_declarations(table, scaling, message):
    with pytest.raises(InputError, match=message):
        standardize(table, DataKeys(scaling=scaling), FIRST_TWO)
