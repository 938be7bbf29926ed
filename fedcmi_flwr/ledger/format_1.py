"""A point of a format 1 manifest, in the form of format 2. Its runs are read as they are."""

from typing import Any

from fedcmi_flwr.helpers.nesting import dig, flatten

# How a diverged run's reason starts, if its losses were finite and yet were not kept.
DISCARDED = "its training loss rose"
_DESIGNS: dict[str, dict[str, Any]] = {
    "fresh": {},
    "mirror": {"paired": True},
    "paper": {"repeats": True},
    "audit": {"unit": "run", "audit": True},
    "split": {"unit": "run", "supersample": False},
}
# Opacus's hooks need contiguous images, and a layer's first axis to be the records.
_GRADIENTS = {"linear": "sound", "mlp": "sound", "mnist-cnn": "wrong", "cifar-cnn": "wrong"}


def upgraded(point: dict[str, Any]) -> dict[str, Any]:
    study, facts = point["study"], dict(point["facts"])
    facts |= {"training_loss": [*facts["losses"]][-1], "design": _DESIGNS[study["design"]["kind"]]}
    if study["privacy"]["level"] == "record":
        facts["gradients"] = _GRADIENTS.get(study["model"]["name"], "unchecked")
    # Its identity left out the keys that were at their defaults.
    keys = {
        f"{name}.{key}": value
        for name in study
        if name != "seed"
        for key, value in study[name].items()
    }
    hashes = {key: value for key, value in point["identity"].items() if isinstance(value, str)}
    identity = {"seed": study["seed"], **keys, **hashes}
    return point | {
        "facts": facts,
        "identity": identity,
        "settings": _trained(point["settings"], study),
    }


def _trained(settings: dict[str, Any], study: dict[str, Any]) -> dict[str, Any]:
    """The settings, with what trained in place of any swept value that `--set` overrode."""

    def is_true(key: str, value: Any) -> bool:
        if isinstance(value, dict):
            return all(is_true(*pair) for pair in flatten(value, f"{key}."))
        # A setting has a path as it was typed, and the study has all of it.
        return dig(study, key) == value or str(dig(study, key)).endswith(
            f"/{str(value).lstrip('~./')}"
        )

    return {
        key: value if is_true(key, value) else dig(study, key) for key, value in settings.items()
    }
