"""A model gets the data's sizes and inputs where it asks for them, and keeps its other defaults."""

from pathlib import Path

import numpy as np
import pytest
from studies import Stack, own, weights

NET = """
    def build({signature}):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}), nn.Linear({width}, 10))
"""


@pytest.mark.parametrize(
    ("signature", "width", "expected"),
    [
        ("hidden=(7, 5), num_classes=3", "hidden[0] + num_classes", 10),
        ("channels=[7], outputs=2", "channels[0] + outputs", 17),
        ("layers=None, classes=10", "(layers or [7])[0]", 7),
        ("width=7, depth=2", "width + depth", 9),
        ("shape, hidden=7, num_classes=10", "hidden + shape[0]", 71),
        ("input_shape, dropout=0.5, *, outputs", "int(dropout * outputs)", 5),
        ("input_shape=(1, 28, 28), hidden_dim=7", "hidden_dim + len(input_shape)", 8),
        ("input_shape, out_channels=32", "out_channels", 32),
        ("in_dims=(5,), out_dim=2", "in_dims[0] + out_dim", 7),
        ("a, b", "a[0] + b", 74),
        ("*sizes", "sizes[0][0] + sizes[1]", 74),
        ("shape, k=3", "k", 3),
        ("shape, num_classes=2", "num_classes", 10),
        ("n_classes, width=2", "n_classes + width", 12),
        ("outputs, input_shape", "outputs + input_shape[0]", 74),
        ("vocabulary=9", "vocabulary", 9),
    ],
)
def test_only_arguments_that_ask_for_the_datas_sizes_get_them(signature, width, expected):
    file = own(NET.format(signature=signature, width=width))
    stack = Stack({"model": {"name": f"{file}:build"}})
    assert stack.plan.points[0].layout.shapes["1.weight"] == (expected, 64)


def test_a_model_may_change_its_options():
    source = """
        def build(widths):
            widths.append(10)
            return nn.Sequential(*map(nn.Linear, [64, *widths], widths))
    """
    stack = Stack({"model": {"name": f"{own(source)}:build", "options": {"widths": [7]}}})
    assert list(stack.plan.points[0].layout.shapes.values()) == [(7, 64), (7,), (10, 7), (10,)]


TEXTS = """
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 2)
        def forward(self, input_ids, kinds=None, attention_mask=None):
            assert kinds is None
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            return (self.table(input_ids) * mask[..., None]).mean(1)

    class Unmasked(Bag):
        def forward(self, x):
            return super().forward(x)

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner
        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    def wrapped(): return Wrapper(Bag())
    def wrapped_unmasked(): return Wrapper(Unmasked())
"""


@pytest.mark.parametrize(
    ("name", "batch", "same_as"),
    [
        ("wrapped", {}, "Bag"),
        ("wrapped", {"attention_mask": "mask", "input_ids": "x"}, "Bag"),
        ("Bag", {"ids": "x", "attention_mask": "mask"}, "Bag"),
        ("wrapped_unmasked", {}, "Unmasked"),
    ],
)
def test_a_mask_reaches_every_model_that_can_take_it(name, batch, same_as):
    rows = [f"{'abcde'[row % 5] * (1 + row % 7)},{row % 2}" for row in range(120)]
    Path("t.csv").write_text("\n".join(["text,label", *rows]))
    file = own(TEXTS)

    def trained(name, batch):
        data = {"source": "t.csv", "text": "text", "label": "label", "length": 8, "batch": batch}
        data["duplicates"] = "keep"
        model = {"name": f"{file}:{name}"}
        return weights({"data": data, "population.partition": "iid", "model": model})

    assert not np.allclose(trained("Bag", {}), trained("Unmasked", {}), atol=1e-3)
    np.testing.assert_allclose(trained(name, batch), trained(same_as, {}), atol=1e-6)
