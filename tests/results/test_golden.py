"""Stored ledgers keep their results. After a change that is meant, run this file to record them."""

import json
from pathlib import Path

import pytest

from fedcmi_flwr import analyze

TESTS = Path(__file__).parents[1]
GOLDEN = TESTS / "golden" / "results.jsonl"
LEDGERS = ["1/split", "1/client-privacy", "2/adapted", "2/audit", "2/compared", "2/crossval"]
CASES = [*((ledger, None) for ledger in LEDGERS), ("2/scores", "auc")]


def leaves(value, path=""):
    """Yield each value by its path, except for wording and for all but a list's first items."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:8]):
            yield from leaves(item, f"{path}.{key}")
    elif not path.endswith((".text", ".label")):
        yield path, float(f"{value:.9g}") if isinstance(value, float) else value


def results(ledger, loss):
    return dict(leaves(analyze(TESTS / "formats" / ledger, loss=loss).to_dict()))


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_stored_ledger_keeps_its_results(case):
    expected, actual = json.loads(GOLDEN.read_text().splitlines()[case]), results(*CASES[case])
    for path, value in expected.items():
        wanted = pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value
        assert actual[path] == wanted, path


if __name__ == "__main__":
    GOLDEN.write_text("".join(json.dumps(results(*case)) + "\n" for case in CASES))
