"""How the scripts print their tables and save their figures."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt

matplotlib.use("Agg")

FIGURES = Path(__file__).parent / "figures"


def heading(text: str) -> None:
    print(f"\n{text}\n{'=' * len(text)}", flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """The first column is set left, and the others right."""
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def panels(count: int, width: float = 4.6, height: float = 3.7):
    """A figure and its row of axes."""
    size, gaps = (width * count, height), {"wspace": 0.06}
    return plt.subplots(1, count, figsize=size, layout="constrained", gridspec_kw=gaps)


def save(figure, name: str) -> None:
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=110)
    plt.close(figure)
    print(f"Saved {FIGURES / name}.png", flush=True)
