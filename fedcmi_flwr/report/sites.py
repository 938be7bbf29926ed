"""A pool's sites in words and tables: whether federating pays, and which are worst."""

import math
from collections.abc import Callable, Iterator

import pandas as pd

from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.report.tables import TextTable
from fedcmi_flwr.report.words import MISSING, RIVALS, Digits, plain_name
from fedcmi_flwr.results.objects import Analysis
from fedcmi_flwr.results.sites import LEAST_TO_RANK, TWINS, WAYS, Sites, families, sites

MOST_NAMED, MANY = 3, 20
NO_TWIN = (
    "This study cannot say. Add a point with train.alone = true, in a new ledger, to compare "
    "each site with training alone."
)


def leading(analysis: Analysis) -> Sites | None:
    """The sites of a study that is about them."""
    return next(sites(analysis)) if leads(analysis) else None


def leads(analysis: Analysis) -> bool:
    """Whether the study is about one federation's sites, so that they come first."""
    found = families(analysis)
    if len(found) != 1 or found[0][0]._way == "alone":
        return False
    ((point, twins),) = found
    is_all = len(analysis.points) == 1 + len(twins)
    return is_all and not point.audit and (point._in_blocks or "alone" in twins)


def worth(found: Sites, digits: Digits) -> Iterator[str]:
    point = found.point
    if "alone" not in found.twins:
        yield NO_TWIN
    for twin, change in found.mean_change.items():
        if change.value is None:
            continue
        moved = f"changes a site's {plain_name(point)} by {digits.span(change)} on average"
        if point._best == "zero":
            yield f"Against {RIVALS[twin]}, federating {moved}. Judge it by another metric."
            continue
        sign = -1 if point._best == "highest" else 1
        if twin == "alone":
            verdict = "No, on average." if sign * change.value > 0 else "Yes, on average."
            yield verdict if change.excludes_zero else "These sites cannot tell, on average."
        yield f"Against {RIVALS[twin]}, it {moved}."
        if twin == "alone":
            yield _who_gains(found, sign, digits)


def _who_gains(found: Sites, sign: int, digits: Digits) -> str:
    table = found.table[~found.table.too_small]
    ends = sign * table[["federated_less_alone_low", "federated_less_alone_high"]]
    sides = {"helps": table[(ends < 0).all(axis=1)], "harms": table[(ends > 0).all(axis=1)]}

    def named(rows: pd.DataFrame) -> str:
        if len(rows) > MOST_NAMED:
            return f"{len(rows):,} sites"
        return " and ".join(
            f"{row.site} ({digits.number(row.federated)}, against {digits.number(row.alone)} alone)"
            for row in map(pd.Series, rows.to_dict("records"))
        )

    if not len(table):
        return "Every site is too small to tell by itself."
    chance = f" Chance alone could give about {math.ceil(len(table) / 40):,} of each." * (
        len(table) > MANY
    )
    clear = [f"{verb} {named(rows)}" for verb, rows in sides.items() if len(rows)]
    text = f"it clearly {', and '.join(clear)}" if clear else "no one site clearly gains or loses"
    if len(clear) == 1:
        text += f", and no site clearly {'loses' if len(sides['helps']) else 'gains'}"
    among = f"Of the {len(table):,} that are large enough, " * (len(table) < len(found.table))
    return f"{among or 'Site by site, '}{text}.{chance}"


def worst(found: Sites, digits: Digits) -> Iterator[str]:
    table, way = found.table, found.ranked_by
    ranked = table[table["rank"].notna()]
    if len(ranked):
        top = ranked.head(MOST_NAMED)
        names = (
            f"{site} at {digits.span(own)}"
            for site, own in zip(top.site, estimates(top, way), strict=True)
        )
        yield f"When left out: {', then '.join(names)}."
        low, high = (ranked[f"{way}_{end}"].to_numpy() for end in ("low", "high"))
        if close := int(((low[1:] <= high[0]) & (high[1:] >= low[0])).sum()):
            others = len(ranked) - 1
            some = "all the others" if close == others else f"{close:,} of the other {others:,}"
            yield f"The order is unsure: the first interval overlaps {some}."
    if len(ranked) > MANY:
        yield "Among so many, the worst were also unlucky, and may measure better next time."
    if found.point._best == "lowest" and len(lost := ranked[ranked.trivial < ranked[f"{way}_low"]]):
        yield f"At {_some(lost.site)}, a predictor that ignores its input does clearly better."
    if table.too_small.any():
        yield f"Too small to rank: {_some(table.site[table.too_small])}."
    elif not len(ranked):
        yield "No site can be ranked."


def _some(names: "pd.Series[str]") -> str:
    return ", ".join(names) if len(names) <= MOST_NAMED else f"{len(names):,} sites"


def estimates(table: pd.DataFrame, name: str) -> list[Estimate]:
    rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy().tolist()
    known = ([None if math.isnan(own) else own for own in row] for row in rows)
    return [Estimate(value, None, low, high) for value, low, high in known]


def measured(found: Sites) -> list[str]:
    return [way for way in WAYS if found.table[way].notna().any()]


def tables(found: Sites, digits: Digits, *, most: int, brief: bool = False) -> Iterator[TextTable]:
    """The worst sites. A `brief` table fits a terminal."""
    top, point = found.table.head(most), found.point
    spell: Callable[[Estimate], str] = digits.interval if brief else digits.span

    def cells(names: list[str]) -> dict[str, list[str]]:
        return {name.replace("_", " "): list(map(spell, estimates(top, name))) for name in names}

    ranks = zip(top["rank"], top.too_small, strict=True)
    columns = {
        "site": top.site.tolist(),
        "records": [f"{count:,}" for count in top.records],
        "rank": ["too small" if small else MISSING if pd.isna(r) else str(r) for r, small in ranks],
        **cells([way for way in measured(found) if way != "pooled" or point._way == "pooled"]),
    }
    if not brief and top.trivial.notna().any():
        columns["trivial"] = list(map(digits.number, top.trivial))
    way = found.ranked_by.replace("_", " ")
    caption = (
        f"These are 95% intervals over each site's own records, for these models: other "
        f"training records could move them further. Rank 1 is the worst {way}."
    )
    if top.too_small.any():
        caption += f" A rank needs {LEAST_TO_RANK} records, and more where a class is rare."
    if "trivial" in columns:
        caption += " The trivial predictor gives all records of all sites one answer."
    if len(top) < len(found.table):
        caption += f" These are {len(top)} of {len(found.table):,}; the report's sites.csv has all."
    yield TextTable(f"Each site's {point._loss_name}", columns, 1, caption)
    if found.twins and not brief:
        twins = [twin for twin in TWINS if twin in found.twins]
        names = [f"federated_less_{twin}" for twin in twins] + ["pooled"] * ("pooled" in twins)
        labels = {twin: found.twins[twin].label for twin in twins}
        points = "; ".join(f"{twin} is {label}" for twin, label in labels.items() if twin != label)
        caption = "Paired record by record, and not adjusted for the number of sites."
        caption += f" Here {points}." * bool(points)
        yield TextTable(
            "What federating changes", {"site": columns["site"]} | cells(names), 1, caption
        )
