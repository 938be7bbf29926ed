"""The paper's estimator (Appendix H): plug-in information in each cell, averaged over cells.

It is here for reproduction. A cell has few runs, so sampling noise counts as information. That
bias is far larger than the standard error, so its estimates have no intervals.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis import symbols
from fedcmi_flwr.analysis.bounds import fast
from fedcmi_flwr.analysis.information import Floats, differences, mutual_information
from fedcmi_flwr.analysis.intervals import Ends, Estimate, leave_each_out, sum_by_draw
from fedcmi_flwr.analysis.pooled import Cmi, pooled

Bits = NDArray[Any]
SHUFFLES = 3


def paper(selected: Floats, V: Bits, U: Bits, draw: NDArray[Any], loss_range: Ends | None) -> Cmi:
    """The terms and the `sqrt` and `fast` bounds. `selected` comes from `losses_by_role`.

    The participation level has a cell for each pair of clients, which holds their first held-out
    losses in every run. The out-of-sample level has a cell for each pair of records in each draw.
    """
    low, high = loss_range or (0.0, 1.0)
    train, val, unseen = unit = (selected - low) / (high - low)
    alphabet = symbols.alphabet(unit, even=True)  # which keeps the differences few
    _, group = np.unique(draw, return_inverse=True)
    by_draw = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    u = np.where(V[:, :, None], U[:, :, 1], U[:, :, 0])
    part = _columns(val[:, :, 0], unseen[:, :, 0], V, alphabet)
    outs = [_columns(train[runs], val[runs], u[runs], alphabet) for runs in by_draw]
    trained = sum_by_draw(train.mean(axis=(1, 2)), draw)

    def statistics(
        single: Floats, diff: Floats, out: Floats, trained: Floats, runs: Floats
    ) -> dict[tuple[str, str], Floats]:
        part_single, part_diff, part_sqrt = _per_cell(single, diff).mean(axis=-1)
        out_single, out_diff, out_sqrt = out.T / runs
        values = {
            ("participation", "mi_single"): part_single,
            ("participation", "mi_diff"): part_diff,
            ("participation", "sqrt"): part_sqrt,
            ("out_of_sample", "mi_single"): out_single,
            ("out_of_sample", "mi_diff"): out_diff,
            ("out_of_sample", "sqrt"): out_sqrt,
        }
        if loss_range:
            risk = trained / runs
            values["bound", "sqrt"] = (part_sqrt + out_sqrt) * (high - low)
            unseen_at_most = fast(fast(risk, out_single), part_single)
            values["bound", "fast"] = (unseen_at_most - risk) * (high - low)
        return values

    def estimate(client_bits: Bits, record_bits: Bits) -> dict[tuple[str, str], Estimate]:
        pair = group[:, None] * V.shape[1] + np.arange(V.shape[1])
        tables = _tables(part, pair, len(by_draw) * V.shape[1], client_bits)
        single, diff = (table.reshape(len(by_draw), -1, *table.shape[1:]) for table in tables)
        out = [
            _out_of_sample(columns, V[runs], record_bits[runs])
            for columns, runs in zip(outs, by_draw, strict=True)
        ]
        sums: list[Any] = [single, diff, out, trained, np.bincount(group)]
        rows = statistics(*map(leave_each_out, sums))
        return {key: Estimate.from_replicates(rows[key]).without_interval() for key in rows}

    cmi = Cmi.from_estimates(estimate(V, u))
    if not loss_range:
        return cmi
    # Runs that share a draw and a V get the same new V, so the design stays what it was.
    _, same = np.unique(np.column_stack([group, V]), axis=0, return_inverse=True)
    rng = np.random.default_rng(0)
    shuffled = [
        estimate(rng.integers(2, size=V.shape)[same.ravel()], rng.integers(2, size=u.shape))
        for _ in range(SHUFFLES)
    ]
    reference = pooled(selected, draw, loss_range).gap_bound
    bias = {
        name: {
            "over_pooled": (cmi.gap_bound[name].value or 0.0) - (reference[name].value or 0.0),
            "by_chance": sum(each["bound", name].value or 0.0 for each in shuffled) / SHUFFLES,
        }
        for name in ("sqrt", "fast")
    }
    return replace(cmi, bias=bias)


def has_repeats(V: Bits, draw: NDArray[Any]) -> bool:
    """Whether any client takes part twice in one draw. If not, no out-of-sample cell can vary."""
    return bool(max(sum_by_draw(V, draw).max(), sum_by_draw(1 - V, draw).max()) > 1)


# Column 0's loss, and column 1's less column 0's: each as shares, with its number of symbols.
Columns = list[tuple[list[symbols.Share], int]]


def _columns(inside: Floats, outside: Floats, bit: Bits, alphabet: Floats) -> Columns:
    first, second = np.where(bit, outside, inside), np.where(bit, inside, outside)
    values, index = differences(alphabet)
    diff = [replace(s, index=index[s.index]) for s in symbols.pairs(first, second, alphabet)]
    return [(symbols.split(first, alphabet), len(alphabet)), (diff, len(values))]


def _tables(columns: Columns, cell: NDArray[Any], cells: int, bit: Bits) -> list[Floats]:
    """Both contingency tables [cells, bit, symbol]."""
    return [
        symbols.count(shares, 2 * cell + bit, 2 * cells, size).reshape(cells, 2, size)
        for shares, size in columns
    ]


def _out_of_sample(columns: Columns, V: Bits, u: Bits) -> Floats:
    """One draw's three averages of `_per_cell`, each cell counting once for each of its runs."""
    _, clients, samples = u.shape
    took_part, client = np.unique(2 * np.arange(clients) + V, return_inverse=True)
    cell = client.reshape(-1, clients, 1) * samples + np.arange(samples)
    single, diff = _tables(columns, cell, len(took_part) * samples, u)
    return _per_cell(single, diff) @ single.sum(axis=(1, 2)) / (clients * samples)


def _per_cell(single: Floats, diff: Floats) -> Floats:
    """Each cell's mi_single, mi_diff and term of Theorem G.1."""
    mi_diff = mutual_information(diff)
    return np.array([mutual_information(single), mi_diff, np.sqrt(2 * mi_diff)])
