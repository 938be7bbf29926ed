"""The report as one self-contained HTML page."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from fedcmi_flwr.errors import printable
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, Manifest, PointEntry
from fedcmi_flwr.report.answer import LEARNING
from fedcmi_flwr.report.formatting import describe_leaks, notes_of
from fedcmi_flwr.report.tables import Tables, audit_tables, subject
from fedcmi_flwr.report.validation import opening, validation_tables, warnings_of
from fedcmi_flwr.results.objects import Analysis, Sites
from fedcmi_flwr.study.display_names import format_value
from fedcmi_flwr.study.keys import FOR_APPS, KEYS

CHIEF_KEYS = ("seed", "data.source", "model.name", "strategy.name", "train.rounds")
MOST_ROWS = 200  # in the table of sites
MOST_LACKING = 5  # clients named beside a column's missing values


def render(
    name: str,
    analyses: Sequence[Analysis],
    pools: Sequence[Sites],
    figures: dict[str, list[dict[str, Any]]],
) -> str:
    """Return the page.

    Args:
        name: What to call results that have no ledger.
        analyses: The pooled analysis, and any by the paper's estimator.
        pools: The sites to show.
        figures: By section, each figure's "caption", "width" and "png".
    """
    analysis, tables = analyses[0], Tables(analyses[0])
    manifest = Ledger(analysis.ledger).manifest if analysis.ledger else None
    validation = analysis.validation
    return fill(
        "page",
        name=manifest.name if manifest else name,
        subject="internal-external cross-validation" if validation else subject(analysis),
        answer=opening(analysis),
        validation_tables=list(validation_tables(validation, MOST_ROWS)) if validation else [],
        point_count=len(analysis.points),
        sites_lead=bool(analysis.leading_sites),
        open_rounds=any(point.codes & LEARNING.keys() for point in analysis.points),
        pools=[(sites.point, list(tables.sites(sites))) for sites in pools],
        warnings=warnings_of(*analyses),
        notes=notes_of(*analyses, warnings=False),
        figures=figures,
        main_tables=list(tables.main()),
        gap_tables=list(tables.other_gaps()),
        comparison_tables=list(tables.comparisons()),
        has_baseline=analysis.baseline is not None,
        guarantee_tables=list(tables.guarantees()),
        bound_tables=[table for each in analyses for table in Tables(each).bounds(every=True)],
        audits=[
            (point.label, describe_leaks(point.audit), list(audit_tables(point.audit, top=10)))
            for point in analysis.points
            if point.audit
        ],
        setup=_setup(manifest) if manifest else {},
    )


def fill(template: str, **values: Any) -> str:
    """Fill one of the templates beside this file. Whatever is put into it stays text."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["code"] = _mark_code
    return environment.get_template(template).render(values)


def _read_template(name: str) -> str:
    # The templates are HTML. They end in .md because Flower bundles only a few kinds of file.
    return resources.files(__package__).joinpath(f"{name}.jinja.md").read_text(encoding="utf-8")


def _mark_code(text: str) -> Markup:
    """Escape a text, and mark what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _setup(manifest: Manifest) -> dict[str, list[str]]:
    """Return what was measured, as the distinct values that each row has among the points."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in manifest.points:
        for name, value in _setup_of(entry).items():
            if value:
                counts[name][value] += 1
    rows = {name: list(values) for name, values in counts.items()}
    for name, values in counts.items():
        if values.total() < len(manifest.points):
            rows[name].append("otherwise the default")
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return rows | {"Versions": [versions]}


def _setup_of(entry: PointEntry) -> dict[str, str]:
    """Return what a point read, its chief keys, and the others that are not at their defaults."""
    facts = entry.facts
    rows = {
        "Clients": f"a pool of {len(facts.pool)}" if facts.pool else "made anew for each draw",
        "Clients left out": ", ".join(facts.left_out),
        "Features": ", ".join(facts.features),
        "Missing values": _missing(facts.missing),
        "Scaling": facts.scaling,
    }
    for name, key in KEYS.items():
        if entry.study.get("app") and not name.startswith(FOR_APPS):
            continue
        value = dig(entry.study, name)
        if value is not None and (name in CHIEF_KEYS or value != key.default):
            is_path = key.kind != "value" and isinstance(value, str)
            rows[name] = Path(value).name if is_path else format_value(value)  # a page is passed on
    return rows


def _missing(counts: list[list[Any]]) -> str:
    """Format, by column, the count and the clients that lack the most.

    >>> _missing([["chol", "va", 56], ["chol", "zurich", 123], ["age", "", 1]])
    'chol: 179 (zurich 123, va 56). age: 1'
    """
    columns: dict[str, Counter[str]] = defaultdict(Counter)
    for column, client, count in counts:
        columns[column][client] += count

    parts = []
    for column, clients in columns.items():
        named = [f"{name} {count:,}" for name, count in clients.most_common(MOST_LACKING) if name]
        if len(clients) > MOST_LACKING:
            named.append(f"and {len(clients) - MOST_LACKING:,} more")
        where = f" ({', '.join(named)})" if named else ""
        parts.append(f"{column}: {clients.total():,}{where}")
    return ". ".join(parts)
