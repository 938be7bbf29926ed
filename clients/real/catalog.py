"""A real node's records, which come from its own file whatever the study's source says."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.data.scaling import is_standardized, standardize
from fedcmi_flwr.data.sources import lacks_alphabet, load_node
from fedcmi_flwr.data.survey import conform
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.catalog import NO_ROWS, Catalog, check_scaling
from fedcmi_flwr.sampling.designs import Mask, design_of
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.sampling.populations import Population, events_in, least_records
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import KEYS, Study
from fedcmi_flwr.wire.terms import PointTerms


@dataclass(frozen=True, eq=False)
class OwnFile(Population):
    """One client, in whichever seat the server gives it. Its study has the node's secret seed."""

    site: Site

    def records(self, draw: int, seats: Iterable[int]) -> list[Rows]:
        return [design_of(self.study).records(len(self.dataset.y), draw, seat) for seat in seats]

    def selected(self, run: int, seat: int, size: int) -> Mask:
        return design_of(self.study).split(self.study.seed, run, seat, size, self.site.least)

    def name_of(self, run: int, seat: int) -> str:
        return self.site.name

    @property
    def data_hash(self) -> str:
        return self.site.keyed(self.dataset.hash)

    @cached_property
    def pool_info(self) -> PoolInfo:
        dataset, site = self.dataset, self.site
        return replace(
            self._bare_info(),
            names=(site.name,),
            sizes=(len(dataset.y),),
            minimums=(site.least,),
            events=(events_in(dataset, slice(None), site.least),),
            warnings=tuple(self._remarks()),
            missing=tuple((column, site.name, count) for column, _, count in dataset.missing),
            has_records=site.share == "records",
        )

    def _remarks(self) -> Iterator[Remark]:
        if self.dataset.warnings:  # they may quote values, and so stay here
            yield Remark("node-log", "Its own output has remarks about its data.")
        if len(self.dataset.y) < 2 * self.site.least and not self.study.design.is_supersample:
            text = "It has under twice its min-records, so it holds none out and has no val risk."
            yield Remark("small-node", text)


class NodeCatalog(Catalog):
    """A real node's populations, in the schema that the nodes agreed on at each point."""

    def __init__(self, site: Site, studies: Sequence[Study], terms: Sequence[PointTerms]) -> None:
        super().__init__()
        pairs = zip(studies, terms, strict=True)
        self._site = site
        self._agreements = {study.data.model_dump_json(): t.agreement for study, t in pairs}

    def _build(self, study: Study) -> Population:
        site, dataset = self._site, read_own_file(self._site, study.data)
        check_allowed(site, study, len(dataset.y))
        dataset = conform(dataset, self._agreements[study.data.model_dump_json()], site.least)
        with _kept_private():
            check_scaling(study, dataset)
            if is_scaled := is_standardized(dataset, study.data):
                dataset = standardize(dataset, study.data, NO_ROWS)
        private = study.model_copy(update={"seed": site.seed(study.seed)})
        return OwnFile(private, dataset, "declared" if is_scaled else "none", site)


def read_own_file(site: Site, keys: DataKeys) -> Dataset:
    """Return a node's records, not yet scaled."""
    if lacks_alphabet(site.data, keys):
        raise InputError(
            "all nodes must number their characters alike, so list them in data.alphabet, or "
            "name a data.tokenizer"
        )
    with _kept_private():
        dataset = load_node(site.data, keys, has_others=site.client is not None)
        if site.client is None:
            return dataset
        if dataset.client is None or site.client not in dataset.client:
            raise InputError(f"no record of data.client is {site.client!r}, as --node-config says")
        return dataset.take(np.flatnonzero(dataset.client == site.client))


def check_allowed(site: Site, study: Study, records: int) -> None:
    """Refuse a study that needs more than the node has or allows."""
    minimum = f"it has min-records={site.least}"
    if records < site.least:
        raise InputError(f"{minimum}, and fewer records than that")
    if records < least_records(study):
        raise InputError(
            f"it has too few records: {records}, and population.samples or "
            f"population.min_records needs {least_records(study)}"
        )
    facts = design_of(study).facts
    if (facts.audit or facts.repeats) and site.share == "sums":
        raise InputError(
            f'design.kind = "{study.design.kind}" needs each record\'s loss, and it has '
            'share="sums". Only the node can allow more, by share="records".'
        )
    if facts.supersample and study.population.samples < site.least:
        raise InputError(
            f"{minimum}, and population.samples = {study.population.samples} asks for sums over "
            "fewer. Raise population.samples."
        )


@contextmanager
def _kept_private() -> Iterator[None]:
    """Print an error that may quote a cell, and tell the server only which keys it names."""
    try:
        yield
    except InputError as error:
        print(error, file=sys.stderr)
        named = dict.fromkeys(key for key in re.findall(r"data\.\w+", str(error)) if key in KEYS)
        about = f", and names {', '.join(named)}" if named else ""
        raise InputError(f"its data cannot be used. Its own output says why{about}.") from None
