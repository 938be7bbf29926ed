"""State comes back as it was, or is refused."""

import enum

import numpy as np
import pytest
import torch

from fedcmi_flwr.models.trees import from_arrays, to_arrays


def test_two_names_of_one_thing_stay_so():
    steps, momentum = [1, (2, "a")], np.zeros(2)
    found = from_arrays(to_arrays({"a": steps, "m": [momentum, np.ones(2), momentum], "b": steps}))
    assert found["a"] is found["b"]
    assert found["a"] == steps
    assert found["m"][0] is found["m"][2] is not found["m"][1]


def test_only_a_tensor_that_is_itself_trained_comes_back_so():
    trained = torch.ones(2, requires_grad=True)
    found = from_arrays(to_arrays([trained, trained * 2, torch.zeros(2), trained]))
    assert [own.requires_grad for own in found] == [True, False, False, True]
    assert found[0] is found[3]


def test_an_enum_is_not_taken_for_its_value():
    with pytest.raises(TypeError, match="a Phase"):
        to_arrays([enum.IntEnum("Phase", "WARM COOL").WARM])
