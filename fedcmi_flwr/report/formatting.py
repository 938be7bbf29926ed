"""Numbers, names and notes as people read them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fedcmi_flwr.analysis.intervals import Estimate, half_width
from fedcmi_flwr.results.notes import Note
from fedcmi_flwr.results.objects import Analysis, AuditResult, PointResult

GAP_NAMES = {"participation": "participation gap", "out_of_sample": "out-of-sample gap"}
SCORED = {
    "shared": "the shared model",
    "personal": "the model with each client's personal tensors",
    "adapted": "the model as each client adapts it",
}
SCOPES = {
    "these_sites": "for these sites, weighted by their size",
    "beyond_pool": "for new sites like these, each counting once",
}
MISSING = "-"


@dataclass(frozen=True)
class Digits:
    """One precision for numbers that are read together."""

    spec: str = ".3f"

    @classmethod
    def of_risks(cls, points: Iterable[PointResult]) -> "Digits":
        """Return the precision that gives the largest risk three or four digits."""
        values = [abs(risk.value or 0) for point in points for risk in point.risk.values()]
        power = math.floor(math.log10(max(values) or 1))
        if not -5 < power < 6:
            return cls(".2e")
        return cls(f".{2 - power if power < 0 else max(3 - power, 0)}f")

    def showing_signs(self, estimates: Iterable[Estimate]) -> "Digits":
        """Add up to three digits, so that no value or end of an interval is rounded to zero.

        >>> Digits().showing_signs([Estimate(0.002, None, 0.0003, 0.004)]).spec
        '.4f'
        """
        numbers = [abs(x) for e in estimates for x in (e.value, e.low, e.high) if x]
        if not self.spec.endswith("f"):
            return self
        places = int(self.spec[1:-1])
        needed = (math.floor(-math.log10(2 * number)) + 1 for number in numbers if number > 1e-12)
        return Digits(f".{min(max([places, *needed]), places + 3)}f")

    def number(self, value: float | None) -> str:
        return MISSING if value is None or math.isnan(value) else format(value, "z" + self.spec)

    def plus_minus(self, estimate: Estimate) -> str:
        """Format a value and its interval's longer side, where there is no room for both ends.

        >>> Digits().plus_minus(Estimate(0.047, 0.005, 0.037, 0.057))
        '0.047 ± 0.010'
        """
        if (side := half_width(estimate)) is None:
            return self.number(estimate.value)
        return f"{self.number(estimate.value)} ± {self.number(side)}"

    def interval(self, estimate: Estimate, *, brief: bool = False) -> str:
        """Format a value and both ends of its interval, which need not be symmetric."""
        if estimate.low is None:
            return self.number(estimate.value)
        value, low, high = map(self.number, (estimate.value, estimate.low, estimate.high))
        return f"{value} ({low}{'–' if brief and estimate.low >= 0 else ' to '}{high})"


def percent(share: float) -> str:
    return f"{100 * share:.8g}%"


def either(texts: Iterable[str]) -> str:
    """Join the distinct texts with "or"."""
    return " or ".join(dict.fromkeys(texts))


def loss_name(points: Iterable[PointResult]) -> str:
    return either(point.loss_name for point in points)


def scope_of(points: Iterable[PointResult]) -> str:
    """Say whom the reported risks and gaps are about, if any point has a design of blocks."""
    scopes = (point.reported.scope for point in points)
    return either(SCOPES[scope] for scope in scopes if scope in SCOPES)


def listed(items: Sequence[str], most: int = 4) -> str:
    """Join the first few items into a phrase, and count the rest.

    >>> listed(["a", "b", "c"]), listed(["a, b", "c"]), listed("abcdef")
    ('a, b and c', 'a, b; and c', 'a, b, c, d and 2 more')
    """
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most:,} more"]
    comma, last = ("; ", "; and ") if any("," in item for item in items) else (", ", " and ")
    return last.join(filter(None, [comma.join(items[:-1]), *items[-1:]]))


def describe_leaks(audit: AuditResult) -> str:
    records = f"{audit.flagged['records']:,} of {len(audit.records):,} records"
    clients = f"{audit.flagged['clients']:,} of {len(audit.clients):,} clients"
    return f"The losses give away {records}, and {clients}."


def notes_of(*analyses: Analysis, warnings: bool) -> list[Note]:
    """Return each warning or each other note once, naming its points unless it holds for all."""
    notes = []
    for analysis in analyses:
        labels = defaultdict(list)
        for point in analysis.points:
            for note in dict.fromkeys(point.notes):
                labels[note].append(point.label)
        for note, where in labels.items():
            is_general = len(where) == len(analysis.points)
            text = note.text if is_general else f"At {listed(where)}: {note.text}"
            notes.append(replace(note, text=text))
    return [note for note in dict.fromkeys(notes) if note.warning == warnings]
