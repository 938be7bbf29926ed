"""Writes a file of digits for each node of compose.nodes.yml: `python split_digits.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

x, y = load_digits(return_X_y=True)
folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
for node, rows in enumerate(np.array_split(np.argsort(y, kind="stable"), 4)):
    np.savez(folder / f"node-{node}.npz", x=x[rows] / 16, y=y[rows])
