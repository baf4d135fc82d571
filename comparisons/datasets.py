"""Load the tables in `data/` and the right answers that go with them."""

import csv
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

DATA = Path(__file__).parent / "data"


def load(name: str) -> dict[str, np.ndarray]:
    """A table's columns by name: integers, floats with NaN for an empty cell, or text."""
    with (DATA / f"{name}.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, map(_parse, zip(*rows, strict=True)), strict=True))


def matrix(name: str, *columns: str) -> np.ndarray:
    """The named columns of a table side by side, or all of them."""
    table = load(name)
    return np.column_stack([table[column] for column in columns or table])


@cache
def reference(case: str) -> dict[str, Any]:
    """One entry of `reference.json`; `data/README.md` explains its fields."""
    return json.loads((DATA / "reference.json").read_text())[case]


def _parse(cells: tuple[str, ...]) -> np.ndarray:
    for number in (int, float):
        try:
            return np.array([number(cell or "nan") for cell in cells])
        except ValueError:
            continue
    return np.array(cells)
