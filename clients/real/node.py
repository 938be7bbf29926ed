"""Training and scoring on a real node, which keeps its records' losses and its client's state."""

import hmac
from dataclasses import replace

import numpy as np

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.clients.real.catalog import NodeCatalog
from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.clients.real.sums import sums_of
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Reply, Request
from fedcmi_flwr.wire.terms import Terms, scores_file

TICKET = "state.ticket"  # all that the server holds of a client's state: its file's name


class RealNode(Node):
    """One client, for one message.

    Args:
        saved_round: That of the server's checkpoint, from which a study may have to go on.
    """

    def __init__(self, site: Site, job: Job, terms: Terms, saved_round: int) -> None:
        job = terms.applied_to(job)
        super().__init__(job, NodeCatalog(site, job.studies, terms.points))
        self._site, self._terms, self._saved_round = site, terms, saved_round
        self._shares_records = terms.wants_records and site.share == "records"

    def reply(self, requests: list[Request], *, training: bool) -> list[Reply]:
        requests = [self._as_run_here(request) for request in requests]
        pairs = list(zip(requests, super().reply(requests, training=training), strict=True))
        replies = [(self._trained if training else self._scored)(*pair) for pair in pairs]
        text = self._describe(requests, replies) if training else self._describe_scores(requests)
        self._site.log(self.job.study_file.name, f"round {requests[0].round}: sent {text}")
        return replies

    def secured(self, context: Context) -> Context:
        key = hmac.digest(self._site.secret, b"noise", "sha256")
        return (
            replace(context, noise_key=key) if context.study.privacy.level == "record" else context
        )

    def _as_run_here(self, request: Request) -> Request:
        """Put the client's state in place of its ticket, and train with the node's own noise."""
        (seat,) = request.seats
        arrays = dict(request.by_seat.get(seat, {}))
        if (ticket := arrays.pop(TICKET, None)) is not None:
            arrays |= self._site.kept(self._state_file(request, *ticket.tolist()))
        if self.job.studies[request.point].privacy.level == "record":
            request = replace(request, setup=replace(request.setup, trainer="sequential"))
        return replace(request, by_seat={seat: arrays} if arrays else {})

    def _trained(self, request: Request, reply: Reply) -> Reply:
        (seat,) = request.seats
        arrays, kept = dict(reply.arrays), reply.by_seat.get(seat, {})
        if reply.finite and not self._shares_records:  # a first batch may be a single record
            arrays["loss"] = self.worker(request).training_loss(request)
            if not np.isfinite(arrays["loss"]).all():
                return Reply({name: np.zeros_like(a) for name, a in arrays.items()}, finite=False)
        if state := prefixed("state.", under("state.", kept)):
            self._site.keep(self._state_file(request, request.round), state)
            self._forget_old_states(request)
            kept = {name: kept[name] for name in kept if name not in state}
            kept[TICKET] = np.array([request.round])
        return Reply(arrays, {seat: kept} if kept else {}, reply.finite)

    def _state_file(self, request: Request, round_: int | str) -> str:
        study = self._site.keyed(self._terms.points[request.point].digest)
        return f"{study}/state-{request.run}-{round_}.npz"

    def _forget_old_states(self, request: Request) -> None:
        """Keep the state that the checkpoint names, and those that came after it."""
        files = self._site.folder.glob(self._state_file(request, "*"))
        by_round = {int(file.stem.rpartition("-")[2]): file for file in files}
        for round_ in sorted(round_ for round_ in by_round if round_ <= self._saved_round)[:-1]:
            by_round[round_].unlink()

    def _scored(self, request: Request, reply: Reply) -> Reply:
        if self._shares_records:
            return reply
        point, (seat,) = self._terms.points[request.point], request.seats
        self._site.keep(
            scores_file(self._site.keyed(point.digest), request.run, request.round), reply.arrays
        )
        losses = under("loss.", reply.arrays)
        if self.job.studies[request.point].evaluate.scores:
            del losses["scores"], losses["labels"]
        seed = self._site.seed(self.job.studies[request.point].seed)
        rng = generator(seed, Purpose.ROUNDING, request.run, request.round, seat)
        grids = {name: np.array(grid) for name, grid in point.grids.items()}
        return Reply(sums_of(losses, reply.arrays["chosen"], grids, rng), finite=reply.finite)

    def _describe(self, requests: list[Request], replies: list[Reply]) -> str:
        fewest = min(len(self.worker(sent).seats_of(sent)[0].trained) for sent in requests)
        numbers = max(reply.arrays["update"].size for reply in replies)
        text = (
            f"{len(replies):,} model update(s) of up to {numbers:,} numbers, each with its mean "
            f"loss, and each trained on at least {fewest:,} records"
        )
        names = {name for reply in replies for kept in reply.by_seat.values() for name in kept}
        if "personal" in names:
            text += "; also this site's personal weights"
        if any(name.startswith("send.") for name in names):
            text += "; also the arrays that the study's training method sends"
        return f"{text}."

    def _describe_scores(self, requests: list[Request]) -> str:
        models = f"under {len(requests):,} model(s)"
        if self._shares_records:
            has_scores = any(self.job.studies[sent.point].evaluate.scores for sent in requests)
            what = (
                "row number, losses, prediction and LABEL"
                if has_scores
                else "row number and losses"
            )
            return f'EACH RECORD\'S {what} {models}, as share="records" allows.'
        seats = [self.worker(sent).seats_of(sent)[0] for sent in requests]
        sizes = {size for s in seats for size in (len(s.trained), len(s.records) - len(s.trained))}
        has_tables = any(self._terms.points[sent.point].grids for sent in requests)
        what = "sums and tables" if has_tables else "sums"
        return f"{what} of losses {models}, each over at least {min(sizes - {0}):,} records."
