"""Under a heavy tail, every design warns, and nothing calls an interval 95%."""

import numpy as np
import pytest
from ledgers import only, point, pool_point, said, with_losses, write

from fedcmi_flwr import report

ENDLESS = {"error": [0.0, None]}


def lognormal(planted, spread):
    def make(run):
        rng = np.random.default_rng(run.index)
        return {"error": rng.lognormal(0, spread, (2, len(run.table.role)))}

    return with_losses(planted, ENDLESS, make)


@pytest.mark.parametrize(("spread", "heavy"), [(0.2, False), (2, True)])
@pytest.mark.parametrize("case", ["pooled", "paper", "split", "alone"])
def test_every_design_and_estimator_warns(tmp_path, case, spread, heavy):
    planted = point(runs=16, alone=case == "alone")
    if case == "split":
        planted = pool_point([100] * 10, lambda rng, client, role: 0 * client, runs=4)
    estimator = "paper" if case == "paper" else "pooled"
    result = only(tmp_path, lognormal(planted, spread), estimator=estimator)
    assert said(result, "heavy tail", warning=True) == heavy
    assert ("95% interval" in result._repr_html_()) != heavy


def test_no_caption_of_the_page_or_the_latex_says_95_percent(tmp_path):
    points = [lognormal(point({"train.lr": lr}, runs=16), 2) for lr in (0.1, 0.2)]
    page = report.write(write(tmp_path, *points))
    for file in (page, tmp_path / "tables.tex"):
        text = file.read_text(encoding="utf-8").replace("\\%", "%")
        assert "95% interval" not in text
        assert "rough intervals (the loss has a heavy tail)" in text
