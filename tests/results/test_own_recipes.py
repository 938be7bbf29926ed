"""Results of users' own losses, and of personal and adapted models."""

import pytest
from ledgers import only, personalised, point, with_keys, with_losses, write

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.results import analyze

PRIVATE = {"level": "record", "delta": 1e-5, "mu": 0.2}


def own(planted, ranges, function="task.py:losses"):
    """Each own loss is the planted error, less a half."""

    def make(run):
        return dict.fromkeys(ranges, run.losses["error"] - 0.5)

    return with_keys(with_losses(planted, ranges, make), {"model.losses": function})


def test_an_own_loss_may_be_negative_and_be_called_error(tmp_path):
    ranges = {"shared.x": [None, None], "error": [-0.5, 0.5]}
    planted, ours = own(point(sampling="independent"), ranges), only(tmp_path / "ours", point())
    first = only(tmp_path / "own", planted)
    assert (first.loss, first.scored, first.certificate) == ("shared.x", "shared", None)
    assert "unbounded-loss" in first.codes
    error = only(tmp_path / "own", planted, loss="error")
    assert error.risk["val"].value == pytest.approx(ours.risk["val"].value - 0.5)
    assert 0 < error.gap_bound["fast"].value == pytest.approx(ours.gap_bound["fast"].value)
    assert "certificate-assumptions" in error.codes


def test_an_own_loss_is_not_paired_with_ours_of_that_name(tmp_path):
    points = [point({"train.lr": lr}) for lr in (1, 2, 3)]
    points[1] = own(points[1], {"error": [None, None]})
    points[2] = own(points[2], {"error": [None, None], "more": [None, None]}, "task.py:others")
    analysis = analyze(write(tmp_path, *points))
    assert [(found.point, found.baseline) for found in analysis.comparisons] == [(2, 1)]
    assert "different-losses" in analysis.points[2].codes


def test_a_sweep_may_mix_plain_and_adapted_points(tmp_path):
    write(tmp_path, point({"train.lr": 1}), personalised(point({"train.lr": 2})))
    analysis = analyze(tmp_path)
    plain, adapted = analysis.to_dict()["points"]
    assert (plain["scored"], plain["shared"], adapted["scored"]) == ("shared", None, "adapted")
    assert adapted["shared"] == {"risk": plain["risk"], "gap": plain["gap"]}
    total = plain["gap"]["total"]["value"]
    assert 0 < total == pytest.approx(-2 * analysis.comparisons[0].gap["total"].value)
    rows = analysis.to_frame().set_index(["scored", "quantity", "name"])
    assert rows.value["adapted", "shared_gap", "total"] == total

    shared = analyze(tmp_path, loss="shared.error")
    found = [(p.loss, p.scored, p.shared, p.gap["total"].value) for p in shared.points]
    assert found == [("shared.error", "shared", None, total)] * 2
    assert shared.comparisons[0].gap["total"].value == 0
    with pytest.raises(InputError, match=r"no loss 'shared\.hinge'"):
        analyze(tmp_path, loss="shared.hinge")


@pytest.mark.parametrize(
    ("scored", "personal", "loss", "withheld"),
    [
        ("adapted", [], None, True),
        ("adapted", [], "shared.error", False),
        ("adapted", ["head.*"], "shared.error", True),
        ("personal", ["head.*"], None, True),
    ],
)
def test_privacy_covers_only_a_model_with_nothing_personal(
    tmp_path, scored, personal, loss, withheld
):
    planted = with_keys(personalised(point(privacy=PRIVATE), scored), {"model.personal": personal})
    result = only(tmp_path, planted, loss=loss)
    assert (result.privacy is None) == withheld == ("outside-privacy-guarantee" in result.codes)


def test_the_certificate_is_for_the_model_with_its_adaptation(tmp_path):
    planted = personalised(point(sampling="independent"))
    adapted, shared = (only(tmp_path, planted, loss=loss) for loss in (None, "shared.error"))
    assert 0 < adapted.certificate.unseen == pytest.approx(shared.certificate.unseen / 2)
    assert "certificate-adapted" in adapted.codes
    assert "certificate-adapted" not in shared.codes
