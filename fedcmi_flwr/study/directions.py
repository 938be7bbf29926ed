"""Whether lower or higher is better in each of a user's losses, settled before training."""

import json
import re
from collections.abc import Sequence

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.keys import Study, is_reference

_SCORES = re.compile(
    r"\b(acc|accuracy|auc|auroc|auprc|correct|dice|f1|hits?|iou|miou|precision|psnr|r2|recall"
    r"|reward|sensitivity|specificity|ssim)\b"
)
_REVERSED = re.compile(r"\b(err|error|loss|minus|neg|negative|not)\b|^-|1 ?-")


def check_directions(study: Study, losses: Sequence[str]) -> None:
    """Refuse a study that leaves open, or gets wrong, which way one of its losses is better.

    Args:
        losses: The names that the user's `model.losses` gives, with the one to train on first.
    """
    declared = study.evaluate.higher_is_better
    if declared is None:
        if scores := [name for name in losses if is_called_a_score(name)]:
            raise undeclared_scores(scores, "is the name of a score")
        return
    if unknown := set(declared) - set(losses):
        raise InputError(
            f"evaluate.higher_is_better: there is no loss `{min(unknown)}`, only "
            f"{', '.join(losses)}"
        )
    if losses[0] in declared and not is_reference(study.method.name):
        raise InputError(
            f"evaluate.higher_is_better: `{losses[0]}` comes first in model.losses, so training "
            "would lower it. Put the loss to train on first."
        )


def undeclared_scores(names: Sequence[str], evidence: str) -> InputError:
    """Return the error that asks whether higher is better in these losses."""
    return InputError(
        f"evaluate.higher_is_better: `{names[0]}` of model.losses {evidence}. If higher is better, "
        f"set evaluate.higher_is_better = {json.dumps(list(names), ensure_ascii=False)}. If lower "
        "is better in every loss, set it to []. Runs that have finished are kept."
    )


def is_called_a_score(name: str) -> bool:
    """Return whether a name suggests that higher is better.

    >>> [is_called_a_score(name) for name in ("valAcc", "top5_accuracy", "dice_loss", "mae")]
    [True, True, False, False]
    """
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(_SCORES.search(words)) and not _REVERSED.search(words)
