"""The look that all figures share. It is set on each `Axes`, never on matplotlib as a whole."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

INK = "0.15"
MUTED = "0.72"


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    return plt.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def finish(ax: Axes, xlabel: str, ylabel: str, **legend: Any) -> Axes:
    """Label the axes. Names stay plain text, whatever dollar signs they hold."""
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False, fontsize="small", **legend).get_texts():
            text.set_parse_math(False)
    return ax


def legend_above(columns: int) -> dict[str, Any]:
    """For figures that leave no corner free."""
    return {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": min(columns, 4)}


def name_rows(ax: Axes, names: Iterable[Any]) -> None:
    """One row for each name, from the top down."""
    labels = list(map(str, names))
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
