from pathlib import Path

import numpy as np

TABLE = Path(__file__).parent / "patients.csv"


def load_data(clinic):
    table = np.loadtxt(TABLE, delimiter=",", skiprows=1)
    rows = table[table[:, 0] == clinic, 1:]
    rows = np.random.default_rng(0).permutation(rows)
    train, test = rows[8:], rows[:8]
    return train, test


def errors(weights, rows):
    return rows[:, :-1] @ weights - rows[:, -1]
