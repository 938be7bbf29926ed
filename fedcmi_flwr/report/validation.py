"""The answer and the tables for a cross-validation over sites, in a clinician's words."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pandas as pd

from fedcmi_flwr.analysis.calibration import LEAST_OF_A_CLASS
from fedcmi_flwr.analysis.intervals import Estimates
from fedcmi_flwr.report.answer import LEARNING, Answer, Sentences, Writer, answer
from fedcmi_flwr.report.formatting import MISSING, Digits, listed, notes_of
from fedcmi_flwr.report.tables import TextTable
from fedcmi_flwr.results.notes import Note
from fedcmi_flwr.results.objects import Analysis, Sites, Validation

SHORT_NAMES = {"observed_over_expected": "O:E", "calibration_slope": "slope"}
MEANINGS = {
    "auc": "AUC is how often a record with the event is ranked above one without: 0.5 is a guess.",
    "observed_over_expected": "O:E is observed over expected events, and is best at 1.",
    "calibration_slope": "A slope below 1 means too extreme predictions, and above 1 too cautious.",
    "brier": "The Brier score is the squared error of the predicted risks, so lower is better.",
    "rmse": "RMSE is the typical error, in the outcome's units.",
    "r2": "R² is the share of the outcome's variance over all sites that the model explains.",
}
# By measure and side of 1, what that says of a site.
MISCALIBRATIONS = {
    ("observed_over_expected", "above"): "There are clearly more events than predicted (O:E) at",
    ("observed_over_expected", "below"): "There are clearly fewer at",
    ("calibration_slope", "below"): "Predictions are too extreme (slope) at",
    ("calibration_slope", "above"): "Predictions are too cautious (slope) at",
}
MOST_NAMED = 8
TWO_PLACES = Digits(".2f")


def opening(analysis: Analysis) -> Answer:
    """Return the answer that the terminal, the page and a notebook open with."""
    return _answer(analysis, analysis.validation) if analysis.validation else answer(analysis)


def warnings_of(*analyses: Analysis) -> list[Note]:
    """Return the warnings that stand beside that answer, in its words."""
    warnings = notes_of(*analyses, warnings=True)
    return _in_site_words(warnings) if analyses[0].validation else warnings


def _answer(analysis: Analysis, validation: Validation) -> Answer:
    """Put a validation into words. A question that has no answer is left out."""
    first = next(iter(validation.measures.values()))
    assert first.findings
    assert first.findings.sites
    writer, ranked = Writer(first, first.findings), first.findings.sites
    if validation.miscalibrated:  # whose answer names the sites that are too small
        ranked = replace(ranked, too_small=[])
    questions: dict[str, Iterable[str]] = {
        "What was tested?": _tested(validation),
        "How will it do at a new site?": _new_site(validation),
        "Where is it miscalibrated?": _miscalibrated(validation),
        "Do sites gain from federating?": _federating(validation.federating, writer),
        "Which sites are worst?": writer.worst_sites(ranked),
    }
    parts = [(question, " ".join(sentences)) for question, sentences in questions.items()]
    values = [
        f"{_name(sites)} {_digits(sites).number(sites.point.reported['unseen'].value)}"
        for sites in validation.tables.values()
    ]
    headline = (
        f"At sites that it never saw, the model of {validation.outcome} has {listed(values)}."
    )
    for code in analysis.points[writer.point.point].codes & LEARNING.keys():
        headline += f" {LEARNING[code][0]}"
    explained = dict.fromkeys([*validation.measures, validation.federating.loss])
    legend = [*map(MEANINGS.__getitem__, explained), "Brackets hold 95% intervals."]
    return Answer(headline, [(ask, text) for ask, text in parts if text], " ".join(legend))


def _tested(validation: Validation) -> Sentences:
    outcome, counts = validation.outcome, f"{validation.records:,} records"
    if validation.event is not None:
        outcome += f" = {validation.event}"
    if validation.events is not None:
        counts += (
            f" and {validation.events:,} events ({validation.events / validation.records:.1%})"
        )
    yield f"The outcome is {outcome}, and the model is {validation.model}."
    yield f"There are {validation.sites:,} sites, with {counts}."
    yield "Each site was left out of training, then scored: internal-external cross-validation."


def _new_site(validation: Validation) -> Sentences:
    overall = [
        f"{_name(sites)} {_digits(sites).interval(sites.point.reported['unseen'])}"
        for sites in validation.tables.values()
    ]
    yield f"Left out, and weighted by their size, these sites have {listed(overall)}."
    pooled, observed = [], []
    for sites in validation.tables.values():
        number, name = _digits(sites).number, _name(sites)
        if effects := sites.point.random_effects:
            ends = effects.new_site.low, effects.new_site.high
            pooled.append((effects.sites, f"{name} {' to '.join(map(number, ends))}"))
        elif (beyond := sites.point.beyond_pool) and (seen := beyond.observed):
            observed.append((seen.probability, f"{name} {number(seen.low)} to {number(seen.high)}"))
    if pooled:
        yield (
            f"By random-effects pooling of {pooled[0][0]:,} sites, 19 in 20 new ones like them "
            f"truly have {listed([text for _, text in pooled])}."
        )
    elif observed:
        yield (
            f"The sites measured {listed([text for _, text in observed])}. A new one like them "
            f"measures in such a range with probability {min(observed)[0]:.0%}."
        )


def _federating(analysis: Analysis, by_first_measure: Writer) -> Sentences:
    if not (analysis.findings and analysis.findings.sites):
        return
    yield from Writer(analysis, analysis.findings).federating(analysis.findings.sites)
    sites = by_first_measure.findings.sites
    if analysis.loss == "brier" and sites and (change := sites.changes.get("alone")):
        yield f"AUC, which ignores calibration, changes by {by_first_measure.interval(change)}."


def _miscalibrated(validation: Validation) -> Sentences:
    if not validation.miscalibrated:
        return
    sentences = [
        f"{words} {_sites_with_values(sites)}."
        for (name, side), words in MISCALIBRATIONS.items()
        if (sites := validation.miscalibrated[name][side])
    ]
    table = validation.tables["observed_over_expected"].table
    too_small = table.site[table["rank"].isna()].tolist()
    judged = len(table) - len(too_small)
    if judged:
        yield from sentences or ["At no site is O:E or the slope clearly off 1."]
    if sentences and judged >= 10:
        yield "One site in twenty would be named by chance."
    if too_small:
        yield f"There are too few events or non-events to judge or rank {listed(too_small)}."


def _sites_with_values(sites: Estimates) -> str:
    return listed(
        [f"{site} ({TWO_PLACES.number(e.value)})" for site, e in sites.items()], MOST_NAMED
    )


def _name(sites: Sites) -> str:
    return SHORT_NAMES.get(sites.point.loss, sites.point.loss_name)


def _digits(sites: Sites) -> Digits:
    return Digits.of_risks([sites.point]) if sites.point.loss == "rmse" else TWO_PLACES


def validation_tables(validation: Validation, most: int) -> Iterator[TextTable]:
    """Yield the sites, the largest first, and then their pooling and any groups."""
    tables = validation.tables
    every = next(iter(tables.values())).table.sort_values("records", ascending=False, kind="stable")
    top, caption = every.head(most), "Each site as it did when left out, with 95% intervals."
    columns = {
        "site": [f"{row.site} *" if pd.isna(row.rank) else row.site for row in top.itertuples()]
    }
    for name in ("records", "events") if validation.event is not None else ("records",):
        columns[name] = [MISSING if pd.isna(count) else f"{count:,}" for count in top[name]]
    for sites in tables.values():
        by_site = dict(zip(sites.table.site, sites.estimates("left_out", len(every)), strict=True))
        columns[_name(sites)] = [
            _digits(sites).interval(by_site[site], brief=True) for site in top.site
        ]
    if top["rank"].isna().any():
        lacks = f"under {LEAST_OF_A_CLASS} events or non-events"
        if validation.event is None:
            lacks = "too few records"
        caption += f" A site marked * has {lacks}, and is not ranked."
    if len(top) < len(every):
        caption += f" These are the {len(top)} largest of {len(every):,}, and sites.csv has all."
    yield TextTable("The sites", columns, 1, caption)
    yield from _pooling(tables.values())
    yield from _groups(tables.values())


def _pooling(tables: Iterable[Sites]) -> Iterator[TextTable]:
    rows = [
        {
            "measure": _name(sites),
            "sites": f"{pooled.sites:,}",
            "mean": _digits(sites).interval(pooled.mean),
            "tau": f"{pooled.tau:.2f} ({pooled.scale})",
            "a new site": " to ".join(map(_digits(sites).number, vars(pooled.new_site).values())),
        }
        for sites in tables
        if (pooled := sites.point.random_effects)
    ]
    if rows:
        caption = (
            "By REML, with Hartung-Knapp intervals. Tau is the spread between sites, on that scale."
        )
        yield TextTable.of_rows("Random-effects pooling", rows, 1, caption)


def _groups(tables: Iterable[Sites]) -> Iterator[TextTable]:
    rows: dict[str, dict[str, str]] = {}
    for sites in tables:
        for group in sites.point.groups:
            name = f"{group.column} = {group.value}"
            row = rows.setdefault(name, {"group": name, "records": f"{group.records:,}"})
            row[_name(sites)] = _digits(sites).interval(group.risk["unseen"])
    if rows:
        caption = "Left out, as a mean over the sites that have enough of a group's records."
        yield TextTable.of_rows("By group", list(rows.values()), 1, caption)


def _in_site_words(notes: Iterable[Note]) -> list[Note]:
    """Say "site" for "client", except in a key or a quoted name."""
    word = re.compile(r"(?<![\w.'`\"])([Cc])lient(?=s?\b)")
    return [
        replace(note, text=word.sub(lambda match: "Site" if match[1] == "C" else "site", note.text))
        for note in notes
    ]
