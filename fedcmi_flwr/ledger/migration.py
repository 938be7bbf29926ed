"""Reading ledgers of formats 1 and 2 as format 3. Their files are never changed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.helpers.nesting import dig, flatten
from fedcmi_flwr.remarks import Remark

Keys = dict[str, Any]

STORED_WARNING = "stored-warning"  # the code of any warning from before warnings had codes
FORMAT_1_DESIGNS: dict[str, Keys] = {
    "fresh": {},
    "mirror": {"paired": True},
    "paper": {"repeats": True},
    "audit": {"unit": "run", "audit": True},
    "split": {"unit": "run", "supersample": False},
}
REPORT_TABLES = re.compile(r"(results|clients|sites|curves|comparisons|audit-\w+)\.csv")
REPORT_FIGURES = re.compile(
    r"(sweep|privacy|points?|sites|overlay|learning|rounds|clients|labels|records)"
    r"(-[a-z]+)?(-\d+)?\.(png|pdf|svg)"
)


def upgrade_point(point: Keys, format: int) -> Keys:
    """Return a manifest's point in the current format."""
    if format == 1:
        point = _to_format_2(point)
    if format <= 2:
        point = _to_format_3(point)
    return point


def upgrade_run(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the arrays of a run of format 1 or 2 in the current format."""
    warnings = [Remark(STORED_WARNING, str(text)) for text in arrays.get("warnings", ())]
    absent_in_format_1 = {"untrained": np.array(0.0), "digest": np.array("")}
    upgraded = {**absent_in_format_1, **arrays, "warnings": np.array(warnings, str)}
    if "scores" in arrays and (arrays["labels"].ndim == 1 or "loss.error" in arrays):
        # They were probabilities: of the classes, or of each of several labels.
        with np.errstate(divide="ignore"):
            others = 0 if arrays["labels"].ndim == 1 else np.log1p(-arrays["scores"])
            upgraded["scores"] = np.log(arrays["scores"]) - others
    return upgraded


def unlisted_report_files(folder: Path) -> list[str]:
    """Return the paths in a folder of a report of format 1 or 2, which kept no list of them."""
    page = folder / "report.html"
    if not (page.is_file() and b"fedcmi" in page.read_bytes()):
        return []
    tables = [file for file in folder.glob("*.csv") if REPORT_TABLES.fullmatch(file.name)]
    files = [
        page,
        *folder.glob("tables.tex"),
        *(table for table in tables if table.read_bytes().startswith(b'"point",')),
        *(file for file in folder.glob("figures/*") if REPORT_FIGURES.fullmatch(file.name)),
    ]
    return [file.relative_to(folder).as_posix() for file in files]


def _to_format_2(point: Keys) -> Keys:
    study, facts = point["study"], dict(point["facts"])
    facts["training_loss"] = list(facts["losses"])[-1]
    facts["design"] = FORMAT_1_DESIGNS[study["design"]["kind"]]
    if study["privacy"]["level"] == "record" and study["model"]["name"] not in ("linear", "mlp"):
        facts["gradients"] = "wrong"
    is_standardized = facts["classes"] is None and facts["scaling"] != "none"
    if study["strategy"]["name"].lower() == "qfedavg" and is_standardized:
        facts["invalid"] = "it gave QFedAvg losses in other units than the updates"
    # `--set` could override a swept value without changing the point's label.
    settings = {
        key: value if _was_trained(study, key, value) else dig(study, key)
        for key, value in point["settings"].items()
    }
    return point | {"facts": facts, "settings": settings}


def _to_format_3(point: Keys) -> Keys:
    facts = dict(point["facts"])
    if facts.pop("gradients", "sound") != "sound":
        facts["invalid"] = "its per-record gradients were wrong for many models"
    if any("keeps values outside its weights" in text for text in facts["warnings"]):
        facts["invalid"] = "it let values pass between clients and runs through the model"
    if "invalid" in facts:
        facts["invalid"] = f"an earlier fedcmi trained this study, and {facts['invalid']}"
    facts["warnings"] = [Remark(STORED_WARNING, text) for text in facts["warnings"]]
    for only_for_resuming in ("fingerprint", "trial"):
        facts.pop(only_for_resuming, None)
    return point | {"facts": facts}


def _was_trained(study: Keys, key: str, value: Any) -> bool:
    """Return whether the study has this value. Its paths are absolute, and a label's as typed."""
    if isinstance(value, dict):
        return all(_was_trained(study, *pair) for pair in flatten(value, f"{key}."))
    trained = dig(study, key)
    return trained == value or str(trained).endswith(f"/{str(value).lstrip('~./')}")
