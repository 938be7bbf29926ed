"""`design.margin`: where a study looks, where it stops, and what it says of that."""

import json
from pathlib import Path

import numpy as np
import pytest
from studies import SMALL, job, losses, own, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.analysis.stopping import first_count, next_count
from fedcmi_flwr.api import dry_run
from fedcmi_flwr.results.stopping import stopping_of

QUICK = {"train.rounds": 2, "train.epochs": 1, "evaluate.count": 1}
KEYS = QUICK | {"design.margin": 0.06}


def counts(is_within, least=16, most=512):
    seen = [first_count(least, most)]
    while (wanted := next_count(seen[-1], least, most, is_within)) > seen[-1]:
        seen.append(wanted)
    return seen


def stops(ledger):
    assert all(ledger.finished(at) == [*range(p.runs)] for at, p in enumerate(entries(ledger)))
    return [(point.runs, point.stopped) for point in entries(ledger)]


def entries(ledger):
    return ledger.manifest.points


def reach(point):
    gaps = (point.gap[name] for name in ("participation", "out_of_sample"))
    return max(max(g.high - g.value, g.value - g.low) for g in gaps if g.value is not None)


def test_the_rule_looks_at_fixed_counts_and_checks_a_good_look_on_8_more_draws():
    assert counts(lambda draws: True) == [24]
    assert counts(lambda draws: draws >= 24) == [24, 32]
    assert counts(lambda draws: draws >= 50) == [24, 32, 48, 64, 72]
    assert counts(lambda draws: draws in (32, 64, 72)) == [24, 32, 40, 48, 64, 72]
    assert counts(lambda draws: False, most=200) == [24, 32, 48, 64, 96, 128, 192, 200]
    assert counts(lambda draws: True, least=100) == [108]
    assert counts(lambda draws: True, most=20) == [20]


def test_a_study_stops_within_its_margin_with_the_runs_of_a_fixed_count():
    events = []
    ledger = train(KEYS, listener=events.append)
    ((runs, why),), (point,) = stops(ledger), fedcmi_flwr.analyze(ledger.path).points
    assert why == "margin"
    assert runs in (32, 40, 56, 72, 104)
    assert reach(point) == pytest.approx(entries(ledger)[0].reach)
    assert reach(point) <= 0.06
    assert point.to_dict()["stopping"]["reason"] == "margin"
    assert any("design.margin" in event.text for event in events if event.kind == "note")
    shares = [event.value for event in events if event.kind == "progress"]
    assert shares == sorted(shares)
    assert shares[-1] == 1
    fixed = train(QUICK | {"design.runs": runs}, "fixed")
    np.testing.assert_allclose(losses(ledger), losses(fixed), atol=1e-5)


def test_where_it_stops_depends_on_neither_memory_nodes_nor_interruptions():
    whole = stops(train(KEYS, "whole"))
    assert stops(train(KEYS, "small", memory=0.0005, nodes=3)) == whole
    seen = set()

    def stop_once(event):
        if event.kind in ("progress", "note") and (event.text, event.value) not in seen:
            seen.add((event.text, event.value))
            raise KeyboardInterrupt

    for _ in range(40):
        try:
            ledger = train(KEYS, listener=stop_once, checkpoint_every=0)
            break
        except KeyboardInterrupt:
            continue
    assert len(seen) > 6
    assert stops(ledger) == whole
    assert np.array_equal(losses(ledger), losses("whole"))


def test_the_cap_is_said_and_can_be_raised_and_a_looser_margin_trains_nothing():
    ledger = train(KEYS | {"design.max_runs": 20})
    assert stops(ledger) == [(20, "max_runs")]
    assert "design.max_runs" in stopping_of(entries(ledger)[0]).text
    assert stops(train(KEYS)) == (whole := stops(train(KEYS, "whole")))
    assert stops(train(KEYS | {"design.margin": 0.5})) == whole
    assert stopping_of(entries(train(QUICK))[0]) is None
    Path("whole/manifest.json").unlink()
    assert stops(train(KEYS, "whole")) == whole


def test_points_that_share_draws_stop_together_and_others_by_themselves():
    sweep = {"sweep": [{"population.clients": [4, 24], "train.lr": [0.0, 0.3]}]}
    ledger = train(KEYS | sweep)
    few, few_too, many, many_too = stops(ledger)
    assert few == few_too
    assert many == many_too == (24, "margin")
    assert few[0] > 24
    assert [own.runs for own in fedcmi_flwr.analyze(ledger.path).comparisons] == [few[0], 24]


def test_a_point_that_diverges_stops_and_holds_no_other_back():
    keys = write_clients("d.npz", [15] * 10, regression=True) | QUICK
    keys |= {"model.name": "linear", "design.margin": 100.0, "sweep": [{"train.lr": [0.01, 1e30]}]}
    assert stops(train(keys)) == [(48, "margin"), (48, "diverged")]  # 24 mirrored pairs


@pytest.mark.parametrize(
    "keys",
    [{"design.kind": "split"}, {"train.alone": True}, {"model.losses": "own.py:losses"}],
    ids=["split", "alone", "own losses"],
)
def test_it_goes_by_the_gaps_that_the_analysis_reports(keys):
    own("""
        def losses(model, batch):
            x, y = batch
            return {"mine": nn.functional.cross_entropy(model(x), y, reduction="none")}
    """)
    keys = write_clients("d.npz", [15] * 10) | QUICK | {"design.kind": "fresh"} | keys
    ledger = train(keys | {"design.margin": 1e-4, "design.max_runs": 26})
    assert stops(ledger) == [(26, "max_runs")]
    (point,) = fedcmi_flwr.analyze(ledger.path).points
    assert entries(ledger)[0].reach == pytest.approx(reach(point))


@pytest.mark.parametrize("kind", ["paper", "audit", "crossval"])
def test_a_design_that_cannot_stop_is_refused(kind):
    with pytest.raises(InputError, match=r"design\.margin"):
        job(KEYS | {"design.kind": kind})


def test_the_dry_run_gives_the_least_and_the_most_and_fit_trains_once():
    text = dry_run(job(KEYS | {"design.max_runs": 100}), lambda event: None)
    assert "up to 100 in 1 point(s); 24 to train" in text
    assert "may add up to 76 runs" in text
    file = fedcmi_flwr.fit(SMALL, "model.npz", set=KEYS, quiet=True)
    assert json.loads(str(np.load(file)["description"]))["outputs"] == 10
