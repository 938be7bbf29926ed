"""Whether a ledger holds a plan's study, and what its manifest becomes if so."""

from dataclasses import replace

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, Manifest
from fedcmi_flwr.study import identity


def difference(stored: Manifest, wanted: Manifest) -> str | None:
    """The first way in which `wanted` is another study, in words."""
    if len(stored.points) != len(wanted.points):
        return f"it has {len(stored.points)} points, not {len(wanted.points)}"
    for old, new in zip(stored.points, wanted.points, strict=True):
        if found := identity.difference(old.identity, new.identity):
            return found
    return None


def merged(ledger: Ledger, wanted: Manifest) -> Manifest:
    stored = ledger.manifest
    if found := difference(stored, wanted):
        raise InputError(f"{ledger.path} holds a different study: {found}. Choose a new --out.")
    points = [
        replace(new, runs=max(old.runs, new.runs), digest=old.digest or new.digest)
        for old, new in zip(stored.points, wanted.points, strict=True)
    ]
    versions = dict(stored.versions)
    for name, version in wanted.versions.items():
        earlier = versions[name].split(", ") if name in versions else []
        versions[name] = ", ".join(dict.fromkeys([*earlier, version]))
    return replace(wanted, points=points, versions=versions)
