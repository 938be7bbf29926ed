"""What makes a study this study: every key that can change a loss, with hashes for paths."""

import json
from collections.abc import Mapping
from typing import Any

from fedcmi_flwr.helpers.digests import file_digest, text_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import KEYS, Study

Identity = dict[str, Any]


def identity_of(study: Study, code: Mapping[str, Code], data_hash: str) -> Identity:
    """Return what must match for a ledger to resume. Keys that do not apply are left out."""
    identity: Identity = {"keys that reach your functions": study.given} if study.given else {}
    for name, key in KEYS.items():
        if not (key.identity and key.applies(study)):
            continue
        value = identity[name] = study.value(name)
        if key.kind == "code" and value in code:
            identity[name] = f"{value.rpartition(':')[2]} in code {code[value].digest}"
        elif key.kind == "path" and value and not key.is_name(value):
            identity[name] = file_digest(value)
    return identity | {"data hash": data_hash}


def difference(stored: Identity, wanted: Identity) -> str | None:
    """Describe the first way in which `wanted` is another study, or return None."""
    for name in wanted | stored:
        old, new = stored.get(name), wanted.get(name)
        if old != new:
            return f"its {name} is {_format(old)}, not {_format(new)}"
    return None


def digest_of(identity: Identity) -> str:
    """Return a short hash of an identity."""
    return text_digest(json.dumps(identity, sort_keys=True))


def _format(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value)
