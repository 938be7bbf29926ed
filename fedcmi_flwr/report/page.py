"""The report as one self-contained HTML page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedcmi_flwr.ledger import Manifest
from fedcmi_flwr.report import sites, tables, words
from fedcmi_flwr.report.answer import answer
from fedcmi_flwr.report.findings import DOUBTS
from fedcmi_flwr.report.forest import MOST_SITES
from fedcmi_flwr.report.markup import fill
from fedcmi_flwr.report.tables import ROOM_ON_A_PAGE
from fedcmi_flwr.results import Analysis
from fedcmi_flwr.results.objects import describe, spell
from fedcmi_flwr.results.sites import Sites, families
from fedcmi_flwr.study.keys import TrainKeys

MOST_LACKING = 5  # clients named beside a column's missing values
MOST_OPEN = 2  # figures of the gaps that are not folded away


def render(
    manifest: Manifest,
    analyses: Sequence[Analysis],
    pools: Sequence[Sites],
    figures: dict[str, list[dict[str, Any]]],
) -> str:
    analysis = analyses[0]
    rows, sites_lead = tables.Tables(analysis, ROOM_ON_A_PAGE), sites.leads(analysis)
    notes = list(dict.fromkeys(note for each in analyses for note in words.notes(each)))
    bounds = (tables.Tables(each, ROOM_ON_A_PAGE).bounds(every=True) for each in analyses)
    return fill(
        "page",
        name=manifest.name,
        subject=tables.subject(analysis),
        answer=answer(analysis, pools[0] if sites_lead else None),
        point_count=len(analysis.points),
        sites_lead=sites_lead,
        is_doubted=any(point.codes & DOUBTS.keys() for point in analysis.points),
        pools=[(own.point, list(sites.tables(own, rows.digits, most=MOST_SITES))) for own in pools],
        pool_count=len(families(analysis)),
        comparisons=list(words.comparisons(words.beyond_blocks(analysis))),
        warnings=[note.text for note in notes if note.warning],
        notes=[note.text for note in notes if not note.warning],
        figures=figures,
        MOST_OPEN=MOST_OPEN,
        gap_tables=list(rows.gaps()),
        open_tables=rows.first_count,
        guarantee_tables=list(rows.guarantees()),
        bound_tables=[table for own in bounds for table in own],
        client_tables=list(rows.percentiles()),
        audits=[
            (p.label, words.leaks(p.audit), list(tables.audit(p.audit, top=10)))
            for p in analysis.points
            if p.audit
        ],
        setup=_setup(manifest),
    )


def _setup(manifest: Manifest) -> dict[str, list[str]]:
    """What was measured, as the distinct values that each fact has among the points."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in manifest.points:
        study, facts = entry.study, entry.facts
        if "data" not in study:  # of arrays
            found["Losses"][f"as given in {manifest.name}"] += 1
            found["Clients"][f"a pool of {len(facts.pool)}" if facts.pool else "not named"] += 1
            continue
        data, model = study["data"], study["model"]
        left_out = facts.left_out and f"{len(facts.left_out)}: {', '.join(facts.left_out)}"
        rows = {
            "Data": Path(data["source"]).name,
            "Text": data.get("text")
            and f"{data['text']}, by {data.get('tokenizer') or 'characters'}",
            "Partition": study["population"]["partition"],
            "Clients": f"a pool of {len(facts.pool)}" if facts.pool else "made anew for each draw",
            "Clients left out": left_out,
            "Embedding": facts.embedding and Path(facts.embedding).name,
            "Features": ", ".join(facts.features),
            "Missing values": _missing(facts.missing),
            "Scaling": facts.scaling != "none" and facts.scaling,
            "Design": study["design"]["kind"],
            "Model": Path(model["name"]).name,
            "Own losses": model.get("losses") and Path(model["losses"]).name,
            "Personal tensors": ", ".join(model.get("personal") or ()),
            "Strategy": _named(study["strategy"]),
            "Method": _named(study.get("method"), usual="sgd"),
            "Optimizer": _named(study.get("optimizer"), usual="SGD"),
            "Training": _training(study["train"]),
            "Adaptation": facts.scored == "adapted" and _adaptation(study),
            "Privacy": study["privacy"]["level"] != "none" and describe(study["privacy"]),
            "Seed": str(study["seed"]),
        }
        for name, value in rows.items():
            if value:
                found[name][value] += 1
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return {
        name: [*values] + ["not at every point"] * (values.total() < len(manifest.points))
        for name, values in found.items()
    } | {"Versions": [versions]}


def _missing(counts: list[list[Any]]) -> str:
    """By column, the count and the clients that lack the most.

    >>> _missing([["chol", "va", 56], ["chol", "zurich", 123], ["age", "", 1]])
    'chol: 179 (zurich 123, va 56). age: 1'
    """
    columns: dict[str, Counter[str]] = defaultdict(Counter)
    for column, client, count in counts:
        columns[column][client] += count

    def clients(own: Counter[str]) -> str:
        named = [f"{name} {count:,}" for name, count in own.most_common(MOST_LACKING) if name]
        more = [f"and {len(own) - MOST_LACKING:,} more"] * (len(own) > MOST_LACKING)
        return f" ({', '.join(named + more)})" * bool(named)

    return ". ".join(f"{name}: {own.total():,}{clients(own)}" for name, own in columns.items())


def _named(section: dict[str, Any] | None, usual: str = "") -> str:
    """A name with its options, or nothing at its default. An old ledger lacks the section."""
    text = spell(section | {"name": Path(section["name"]).name}) if section else usual
    return "" if text == usual else text


def _adaptation(study: dict[str, Any]) -> str:
    adapt = study["evaluate"].get("adapt") or study["train"]["epochs"]
    how = Path(adapt).name if isinstance(adapt, str) else f"{adapt} epoch" + "s" * (adapt != 1)
    return f"{how}, by each client before it is scored"


def _training(train: dict[str, Any]) -> str:
    usual, always = TrainKeys().model_dump(), ("rounds", "epochs", "batch_size", "lr")
    return describe({k: v for k, v in train.items() if k in always or v != usual.get(k)})
