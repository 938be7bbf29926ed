"""What a real node tells before the rounds, and the sums over its runs that it gives after them."""

import math
import sys
from dataclasses import replace

import numpy as np

from fedcmi_flwr.clients.real.catalog import NodeCatalog, check_allowed, read_own_file
from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.data.survey import survey
from fedcmi_flwr.errors import printable
from fedcmi_flwr.helpers.nesting import under
from fedcmi_flwr.ledger import Role, Run, Table
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.requests import Arrays
from fedcmi_flwr.wire.terms import Description, Introduction, RunsToTally, Terms, scores_file


def introduce(site: Site, job: Job) -> Introduction:
    """Tell the node's name and its columns' sums, or refuse a study that needs more."""
    datasets = {study.data.model_dump_json(): study.data for study in job.studies}
    read = {key: read_own_file(site, keys) for key, keys in datasets.items()}
    for dataset in read.values():
        for line in (*dataset.summary, *(f"Warning: {remark.text}" for remark in dataset.warnings)):
            print(printable(line), file=sys.stderr)  # for whoever runs the node
    for study in job.studies:
        check_allowed(site, study, len(read[study.data.model_dump_json()].y))
    surveys = {key: survey(dataset, site.least) for key, dataset in read.items()}
    columns = {column.name: None for each in surveys.values() for column, _ in each.columns}
    text = "sent this site's name, and the label's common classes with their counts, or its mean"
    if columns:
        text += (
            f". Of each of the columns {', '.join(columns)}: its name, and its common categories "
            "with their counts, or its count, mean and variance"
        )
    site.log(job.study_file.name, f"{text}. Each is over at least {site.least:,} records.")
    return Introduction(site.name, [surveys[s.data.model_dump_json()] for s in job.studies])


def describe(site: Site, job: Job, terms: Terms) -> list[Description]:
    """Tell the size and the form of the node's records at each point, in the agreed schema."""
    job = terms.applied_to(job)
    catalog = NodeCatalog(site, job.studies, terms.points)
    descriptions = []
    for study in job.studies:
        population, rate = catalog.population(study), None
        if study.finds_rate:
            from fedcmi_flwr.clients.rates import default_rate  # torch is slow to import

            # In steps of a half, since it may rest on the one record with the largest inputs.
            halvings = math.log2(default_rate(study, population, job) / study.train.lr)
            rate = study.train.lr * 2.0 ** math.floor(halvings)
        descriptions.append(Description(population.pool_info, rate))
    site.log(
        job.study_file.name,
        f"sent the number of records ({descriptions[0].pool.sizes[0]:,}), their form, a keyed hash "
        "of them, and a safe learning rate. Also the counts of outcomes and of missing values, "
        f"where they are at least {site.least:,}.",
    )
    return descriptions


def tally(site: Site, job: Job, terms: Terms, points: list[RunsToTally]) -> Arrays:
    """Return the sums that need all of a study's runs at once, and delete its clients' state."""
    from fedcmi_flwr.results.site_sums import sum_site  # pandas and scipy are slow to import

    job, by_point = terms.applied_to(job), {}
    for wanted in points:
        folder, study = site.keyed(terms.points[wanted.point].digest), job.studies[wanted.point]
        facts = replace(wanted.facts, pool=[site.name])
        runs = [_kept_run(site, folder, study.evaluated_rounds, *run) for run in wanted.runs]
        by_point[wanted.point] = study.model_dump(), facts, runs
        for file in site.folder.glob(f"{folder}/state-*"):
            file.unlink()
    sums = sum_site(by_point, site.least)
    site.log(
        job.study_file.name,
        f"sent summaries of {sum(len(wanted.runs) for wanted in points):,} finished run(s): each "
        "measure's sums and sums of squares, and calibration in bins. Each is over at least "
        f"{site.least:,} records, and where it sets classes apart, as many of each class.",
    )
    return sums


def _kept_run(
    site: Site, folder: str, rounds: list[int], index: int, draw: int, takes_part: bool
) -> Run:
    """Return a run with this node's records alone, from what it kept of each evaluation."""
    kept = [site.kept(scores_file(folder, index, round_)) for round_ in rounds]
    record, chosen = kept[0]["record"], kept[0]["chosen"]
    losses = {name: np.stack([each[name] for each in kept]) for name in kept[0]}
    losses, zeros = under("loss.", losses), np.zeros(len(record), np.int32)
    role = Role.of(np.full(len(record), takes_part), chosen)
    share = len(record) / np.where(chosen, chosen.sum(), (~chosen).sum())
    table = Table(record, zeros, role, share.astype(np.float32), zeros - 1)
    scores, labels = losses.pop("scores", None), losses.pop("labels", [None])[0]
    groups = under("group.", kept[0])
    return Run(
        index, draw, table, np.array(rounds), losses, scores=scores, labels=labels, groups=groups
    )
