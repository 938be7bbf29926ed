"""A model gets the data's sizes where it asks for them, and keeps its other defaults."""

import pytest
from studies import Stack, own, warned

NET = """
    def build({signature}):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}), nn.Linear({width}, 10))
"""


def model(signature, width):
    return {"model": {"name": own(NET.format(signature=signature, width=width)) + ":build"}}


@pytest.mark.parametrize(
    ("signature", "width", "expected"),
    [
        ("hidden=(7, 5), num_classes=10", "hidden[0]", 7),
        ("channels=[7], outputs=2", "channels[0] + outputs", 17),
        ("layers=None, classes=10", "(layers or [7])[0]", 7),
        ("width=7, depth=2", "width + depth", 9),
        ("shape, hidden=7, num_classes=10", "hidden + shape[0]", 71),
        ("input_shape, dropout=0.5, *, outputs", "int(dropout * outputs)", 5),
        ("input_shape=(1, 28, 28), hidden_dim=7", "hidden_dim + len(input_shape)", 8),
        ("in_dims=None, out_dim=2", "in_dims[0] + out_dim", 74),
        ("a, b", "a[0] + b", 74),
        ("*sizes", "sizes[0][0] + sizes[1]", 74),
        ("shape, k=10", "k", 10),
    ],
)
def test_only_arguments_that_ask_for_the_datas_sizes_get_them(signature, width, expected):
    stack = Stack(model(signature, width))
    assert stack.plan.points[0].layout.shapes["1.weight"] == (expected, 64)
    assert not stack.plan.trials[0].warnings


def test_a_default_that_may_mean_something_else_is_replaced_with_a_warning():
    found = warned(model("dims=(7, 5), k=3", "k"))
    assert "`dims` was given a record's shape, (64,), in place of its default, (7, 5)" in found
    assert "`k` was given the number of outputs, 10, in place of its default, 3" in found


def test_a_model_may_change_its_options():
    source = """
        def build(widths):
            widths.append(10)
            return nn.Sequential(*map(nn.Linear, [64, *widths], widths))
    """
    stack = Stack({"model": {"name": f"{own(source)}:build", "options": {"widths": [7]}}})
    assert list(stack.plan.points[0].layout.shapes.values()) == [(7, 64), (7,), (10, 7), (10,)]
