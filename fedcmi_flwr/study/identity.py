"""What makes a study this study: every key that can change a loss, with hashes for paths."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fedcmi_flwr.helpers.digests import file_digest, text_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import KEYS, Study

Identity = dict[str, Any]
AS_IT_IS = (0.0, 1.0)  # the mean and sd of a label that is not standardized


def identity_of(
    study: Study,
    code: Mapping[str, Code],
    data_hash: str,
    label_scaling: Sequence[float] = AS_IT_IS,
) -> Identity:
    """Keys that do not apply are left out, so that dropping one from the file changes nothing."""
    identity: Identity = {"keys that reach your functions": study.given} if study.given else {}
    for name, key in KEYS.items():
        if not (key.identity and key.applies(study)):
            continue
        value = identity[name] = study.value(name)
        if key.kind == "code" and value in code:
            own, stem = code[value], name.removesuffix(".name")
            identity[name] = f"{value.rpartition(':')[2]} in code {own.digest}"
            finer = {f"{stem}.digest": own.fine_digest, f"{stem}.sources": own.sources_digest}
            identity |= {name: digest for name, digest in finer.items() if digest}
        elif key.kind == "path" and value and not key.is_name(value):
            identity[name] = file_digest(value)
    return identity | data_identity(data_hash, label_scaling)


def data_identity(data_hash: str, label_scaling: Sequence[float]) -> dict[str, str]:
    """The hash is of the standardized label, so it alone would miss a change of units."""
    mean, sd = label_scaling
    scale = {"label's scale": f"{sd:.6g} around {sd * round(mean / sd, 4) + 0:.6g}"}
    return {"data hash": data_hash} | ({} if (mean, sd) == AS_IT_IS else scale)


def difference(stored: Identity, wanted: Identity) -> str | None:
    """The first way in which `wanted` is another study, in words."""
    for name, new in wanted.items():
        stem = name.removesuffix(".name")
        if all(f"{stem}.digest" in own for own in (stored, wanted)):
            continue  # a callable's own digest is better than the one in its name
        old = stored.get(name)
        if old != new:
            return f"its {name} is {_spelled(old)}, not {_spelled(new)}"
    return None


def digest_of(identity: Identity) -> str:
    return text_digest(json.dumps(identity, sort_keys=True))


def _spelled(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
