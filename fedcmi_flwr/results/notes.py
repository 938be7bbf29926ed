"""Every note on a point, by its code: why a number is null, or what limits one that is not."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """Why a number is null, or a true remark about one that is not."""

    code: str  # what programs read in place of the text
    text: str
    warning: bool = False  # whether it is shown beside the answer


WARNINGS = {
    "diverged": "{count} run(s) diverged (run {index}: {reason}). There are no risks or gaps, "
    "since any runs that held together would flatter the setting. Try a lower learning rate, such "
    "as train.lr, in a new ledger.{remedy}",
    "invalid": "There are no results, since {reason}. Train the study again, in a new ledger.",
    "unfinished": "The study is unfinished, with {count} run(s) to go. Repeat the `fedcmi run` "
    "command to resume it.",
    "different-losses": "The points differ in model.losses. Their numbers compare only if a loss "
    "of one name measures the same thing in all.",
    "not-learned": "The model is not clearly better than {rival}, even on its training records. "
    "Small gaps then mean nothing: a model that ignores its data has none.",
    "memorized": "On held-out records the model is not clearly better than {rival}. It does better "
    "on its training records, so its out-of-sample gap shows what it memorised, and a small "
    "participation gap does not mean that it serves new clients well.",
    "undertrained": "{evidence} A model that has learned little has small gaps whatever the "
    "method. Raise the number of rounds or the learning rate, in a new ledger.",
    "no-intervals": "There are no intervals from only {count} {unit}(s). Add runs.",
    "few-draws": "A verdict needs {needed} independent {unit}s, and there are {count}.",
    "no-client-in-both-roles": "There is no participation gap, since no client has both taken part "
    "and been unseen. Raise design.runs.",
    "small-pool": "The clients come from a fixed pool of {count}. The intervals describe that "
    "small pool, and say little about new clients, however many runs there are.",
    "no-audit": "There is no audit: it needs {needed} runs.",
    "paper-without-repeats": "The `paper` estimator gives no information or bounds here, since no "
    'client trains repeatedly on one draw. Use the pooled estimator, or design.kind = "paper".',
    "outside-privacy-guarantee": "The privacy limits are withheld: {reason}.",
    "privacy-covers-updates": "Epsilon is {epsilon:.3g} for one training, and over all the study's "
    "runs {total}. It covers the model updates alone: the losses that nodes report have no noise.",
    "privacy-at-coordinator": "The coordinator adds client-level noise, from the study's seed. It "
    "protects nothing from the coordinator, or from anyone who knows that seed.",
    "tuned-at-edge": "Tuning chose {values}, at the edge of what it tried. A better value may lie "
    "beyond, so widen [tune], in a new ledger.",
    "pilot-runs": "These are pilot runs. The best of them is flattered by being picked, so report "
    "the ledger that holds this one.",
    "epsilon-exceeds-claim": "The attack on {level} shows an epsilon of at least {limit:.3g}, and "
    "the claim is {claim:.3g}. That happens to a true claim in at most 5% of audits.",
    "margin-missed": "{text}",
}
NOTES = {
    "client-means": "The information in V is that of each client's mean loss. It is usually more "
    "than that of one record's loss, which runs with tables or records give.",
    "needs-tables": "The information in U and the bounds need each record's loss, or each client's "
    "whole table of losses on a grid that covers them.",
    "needs-records": "These runs hold no single record's loss, which would add {results}.",
    "role-not-scored": "No client's training records were scored, so there is no training risk "
    "and no out-of-sample gap.",
    "still-learning": "{evidence} The gaps and any ranking of methods hold for this round only.",
    "blocks": "Blocks differ only in the deal of the folds, so the JSON's `risk` and `gap` and the "
    "curves have no intervals. The intervals shown here are those of `reported`.",
    "percentile-intervals": "Of the percentiles across clients, only the quartiles of a design "
    "that draws a supersample have intervals. No other was found to hold.",
    "one-draw": "An audit has one draw. Its intervals are over runs, and describe that draw only.",
    "trained-alone": "Each client trained alone and is scored on its own model. So nothing is "
    "measured on unseen clients, and there is no participation gap, bound, certificate or audit.",
    "centred": "The gaps are centred: the sampling noise of which records were held out is taken "
    "from them. So they differ a little from the differences of the risks.",
    "missing-roles": "Up to {share:.1%} of the clients, by count or by size, were never unseen or "
    "never took part. Each risk is of those that had that role, and the participation gap of those "
    "that had both, so it is not the risks' difference. Raise design.runs to measure them all.",
    "fixed-pool": "The clients come from a fixed pool of {count}. The intervals describe that "
    "pool, not clients beyond it, and more runs do not change that.",
    "beyond-pool": "The results beyond the pool take its {count} measured client(s) to be a random "
    "sample of the clients that matter, which clusters of one data set are not.",
    "few-sites": "An interval for the wider population needs {needed} measured clients.",
    "no-new-client-interval": "A 95% interval for one new client needs {needed} measured clients.",
    "clients-left-out": "{count} client(s) had too few records to be drawn. No number here, a "
    "certificate included, says anything about clients that small.",
    "higher-is-better": "A higher {name} is better. Its gaps are signed so that positive is worse.",
    "best-at-zero": "The {name} is best at 0, and above 0 the model predicts too little. Sites "
    "that err in opposite directions cancel in a mean, and a positive gap need not be worse.",
    "best-at-one": "The {name} is best at 1, and needs 10 records of each class at a site. Sites "
    "that err in opposite directions cancel in a mean, and a positive gap need not be worse.",
    "not-a-mean": "The {name} is no mean over records, so it has no CMI bound or certificate.",
    "metric-undefined": "{count:,} of {clients:,} clients have no {name} in one of their roles, as "
    "where they have too few records of a class.",
    "no-supersample": "This design has no CMI terms or bounds: they need a supersample, which "
    'design.kind = "fresh" or "mirror" gives.',
    "unbounded-loss": "The sqrt, fast, js and kl bounds are left out: {reason}. The pooled "
    "estimator's chi2 and moment bounds need no range.",
    "bounds-restate-gap": "On 0-1 loss the pooled bounds are functions of the measured losses. "
    "They restate the measured gap, and neither predict nor confirm it.",
    "continuous-loss": "This loss has many values, so sampling noise inflates the information and "
    "the bounds, the more so the smaller the gap. The lower ends of their intervals allow for "
    "that. The chi2 and moment bounds have no interval, since a few rare losses may decide them.",
    "paper-estimator": "The `paper` estimator is for reproduction. It has few runs for each term, "
    "so it counts sampling noise as information, and has no intervals.",
    "audit-is-no-proof": "Low leakage here does not prove privacy: the audit attacks the loss "
    "alone, and the weights or the updates may reveal more. Nor does a low limit on epsilon.",
    "no-certificate": "There is no certificate: {reason}.",
    "no-mean-certificate": "There is no certificate for new clients' mean loss: {reason}.",
    "no-tail-certificate": "A certificate for nine new clients in ten needs {needed:,} unseen "
    "clients in a run, and there are fewer. In a supersample, population.clients sets them.",
    "certificate-assumptions": "The certificate is as true as what the study declares: {declared}.",
    "certificate-unweighted": "The certificate counts each client once, so it limits the "
    "unweighted risk.",
    "certificate-adapted": "The certificate holds for the model together with its adaptation: a "
    "new client must adapt it in the same way, on as much data.",
    "certificate-personal": "The certificate holds for what a new client gets with no adaptation: "
    "the model with the participants' mean in place of its personal tensors.",
    "no-privacy-limits": "The privacy limits are left out: {reason}.",
    "privacy-limits": "The privacy limits are formulas on the declared noise, known before "
    "training, and a limit of {span:g} says nothing.",
    "privacy-is-simulated": "With seeded noise and stored losses this measures a private "
    "algorithm: it is not a private release.",
    "tuned": "The results are those of the tuned values. Pilot runs chose them, on {set_aside} "
    "that no result includes. The intervals do not cover what other pilot runs might have chosen.",
    "few-non-members": "The likelihood-ratio attack has no rate where under one false positive "
    "is expected. More runs, clients or records give one.",
    "margin-met": "{text}",
}


def note(code: str, *, warning: bool = False, **values: object) -> Note:
    """Return the note of that code with its values filled in, as a warning if it is asked to be."""
    return Note(code, (NOTES | WARNINGS)[code].format(**values), warning or code in WARNINGS)
