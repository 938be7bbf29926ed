"""The true gaps, information terms and bounds of problems small enough to enumerate."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import rel_entr

from fedcmi_flwr.analysis.bounds import gap_bounds
from fedcmi_flwr.analysis.information import Terms, mutual_information, terms
from fedcmi_flwr.helpers.nesting import flatten, plain
from fedcmi_flwr.theory import calculators
from fedcmi_flwr.theory.enumeration import Enumeration, Level, Variable
from fedcmi_flwr.theory.toys import Source, Toy, read_toys

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Exact:
    """The solutions of some toys."""

    toys: tuple[Toy, ...]
    expected: tuple[dict[str, Any], ...]  # for each toy; NaN where a theorem does not apply

    def to_dict(self) -> dict[str, Any]:
        """Return the input with each "expected" filled in. What is not finite is None."""
        return {
            "toys": [
                {**toy.model_dump(exclude_unset=True), "expected": plain(expected)}
                for toy, expected in zip(self.toys, self.expected, strict=True)
            ]
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return one column for each toy, and one row for each dotted key of "expected"."""
        import pandas as pd

        rows = [dict(flatten(expected)) for expected in self.expected]
        return pd.DataFrame(rows, index=[toy.name for toy in self.toys]).T.rename_axis("quantity")


def exact(source: Source) -> Exact:
    """Enumerate each problem of a JSON file, or of its parsed content {"toys": [...]}.

    >>> coin = {"name": "coin", "K": 2, "n": 1, "meta_probs": [1], "client_probs": [[0.5, 0.5]],
    ...         "loss_table": [[0, 1], [1, 0]], "learner": {"type": "erm"}}
    >>> exact({"toys": [coin]}).expected[0]["gap"]
    {'part': 0.0, 'out': 0.25, 'total': 0.25}
    """
    toys = tuple(read_toys(source))
    return Exact(toys, tuple(map(_solve, toys)))


def _solve(toy: Toy) -> dict[str, Any]:
    problem = Enumeration.of(toy)
    part, out = problem.participation(), problem.out_of_sample()
    train, val, unseen = (
        min(float((marginal * problem.loss).sum()), 1.0)
        for marginal in (out.joint.sum(axis=2), out.joint.sum(axis=1), part.joint.sum(axis=1))
    )
    gap = {"part": unseen - val, "out": val - train, "total": unseen - train}
    part_terms, out_terms = _loss_terms(problem, part), _loss_terms(problem, out)
    whole: dict[str, Any] = {
        "info_v": part.divergence.mean,
        "info_u": out.divergence.mean,
        "clients": toy.K,
        "samples": toy.n,
    }
    bounds = {
        **{name: float(value) for name, value in gap_bounds(train, part_terms, out_terms).items()},
        "thm_4_1": _mean_root(part.info) + _mean_root(out.info),
        "cor_4_1": calculators.cor_4_1(**whole).value,
        "cor_5_1": calculators.cor_5_1(train=train, **whole).value,
    }
    return {
        "risk": {"train": train, "val": val, "unseen": unseen},
        "gap": gap,
        "part": _describe(part, part_terms),
        "out": _describe(out, out_terms),
        "gap_bound": bounds,
        "other_bounds": {
            **_one_training_bounds(toy, problem, part, out, bounds["cor_4_1"]),
            **_input_output_bounds(problem, out, gap),
        },
    }


def _loss_terms(problem: Enumeration, level: Level) -> Terms:
    symbols, index = np.unique(problem.loss, return_inverse=True)
    index = index.reshape(problem.loss.shape)
    joint = np.zeros((len(symbols), len(symbols)))
    np.add.at(joint, (index[:, :, None], index[:, None, :]), level.joint)
    return terms(joint, symbols)


def _describe(level: Level, loss_terms: Terms) -> dict[str, float]:
    return {
        **{name: float(value) for name, value in vars(loss_terms).items()},
        "mi_hyp": level.info.mean,
        "sqrt_hyp": _mean_root(level.info),
        "mi_diff_given_row": level.diff_info,
        "mi_hyp_all": level.divergence.mean,
    }


def _one_training_bounds(
    toy: Toy, problem: Enumeration, part: Level, out: Level, cor_4_1: float
) -> dict[str, dict[str, float]]:
    """Evaluate Theorems 4.2 and 4.3. A bound that varies with the supersample is averaged."""

    def mean_bound(events: int) -> float:
        each = toy.failure / events
        levels = (part.divergence, toy.K), (out.divergence, toy.K * toy.n)
        return calculators.hoeffding(toy.K, each / 2) + sum(
            Variable(calculators.level_deviation(kl.values, bits, each), kl.probs).mean
            for kl, bits in levels
        )

    gap, excess = problem.one_training()
    likely_excess = mean_bound(events=4) + calculators.hoeffding(toy.K, toy.failure / 4)
    is_erm = toy.learner.type == "erm"
    return {
        "thm_4_2": {"bound": mean_bound(events=3), "truth": gap.quantile(1 - toy.failure)},
        "thm_4_3": {"bound": cor_4_1 if is_erm else math.nan, "truth": excess.mean},
        "thm_4_3_tail": {
            "bound": likely_excess if is_erm else math.nan,
            "truth": excess.quantile(1 - toy.failure),
        },
    }


def _input_output_bounds(
    problem: Enumeration, out: Level, gap: dict[str, float]
) -> dict[str, dict[str, float]]:
    """Evaluate Theorems C.1 and C.2, with the sub-Gaussian scale 1/2 of a loss in [0, 1]."""
    info = float(mutual_information(problem.training[:, None] * problem.posterior))
    c_1 = calculators.thm_c_1(info=info, clients=problem.K, samples=problem.n).value
    client_kl = np.maximum(rel_entr(problem.population, problem.kinds).sum(axis=1), 0)
    record_info = float(mutual_information(out.joint.sum(axis=2)))
    c_2 = (_mean_root(Variable(client_kl, problem.meta)) + math.sqrt(2 * record_info)) / 2
    return {
        "thm_c_1": {"bound": c_1, "truth": abs(gap["out"])},
        "thm_c_2": {"bound": c_2, "truth": abs(gap["total"])},
    }


def _mean_root(info: Variable) -> float:
    return Variable(np.sqrt(2 * info.values), info.probs).mean
