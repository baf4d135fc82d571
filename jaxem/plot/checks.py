"""Figures of a selection and of a comparison."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxem.checking.selection import Selection
from jaxem.compare import Comparison
from jaxem.compare.report import entry_name
from jaxem.plot.style import MUTED, axes, finish, legend_above, name_rows


def criteria(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """The criterion of each candidate, in the order given, with failed ones last."""
    names = [name for name in selection.fits if name in selection.scores]
    ax = axes(ax, 1.2 + 0.3 * (len(names) + len(selection.failures)))
    for row, name in enumerate(names):
        score, is_best = selection.scores[name], name == selection.best
        ax.hlines(row, selection.scores[selection.best], score, color=MUTED, linewidth=1)
        ax.plot(score, row, "o", color="C1" if is_best else "C0")
        note = f"{score:.1f}" + ", best" * is_best
        ax.annotate(note, (score, row), (7, 0), textcoords="offset points", va="center", size=8)
    for row in range(len(names), len(names) + len(selection.failures)):
        ax.text(0.02, row, "failed", transform=ax.get_yaxis_transform(), va="center", color="C3")
    ax.margins(x=0.12)
    ax.ticklabel_format(axis="x", useOffset=False)
    name_rows(ax, [*names, *selection.failures])
    return finish(ax, f"{selection.criterion.upper()} (lower is better)", "")


def marginals(comparison: Comparison, site: str | None = None, *, ax: Axes | None = None) -> Axes:
    """EM's estimate over the NUTS marginal of each entry of a site.

    With no site, all are shown, each in units of its own posterior standard deviation.
    """
    if not comparison.samples:
        raise ValueError(f"This comparison holds no NUTS draws. {comparison.reason}")
    if site is not None and site not in comparison.samples:
        raise ValueError(f"{site!r} is not among the parameters {list(comparison.samples)}.")
    draws: dict[str, np.ndarray] = {}
    for name in comparison.samples if site is None else [site]:
        draws |= _entries(name, comparison.samples[name])
    rows = [row for row in comparison.rows if row.name in draws and not np.isnan(row.r_hat)]
    ax = axes(ax, 1.6 + 0.36 * len(rows))
    for place, row in enumerate(rows):
        centre, unit = (row.mean, row.sd) if site is None else (0.0, 1.0)
        values = (draws[row.name] - centre) / unit
        counts, edges = np.histogram(values, 32, tuple(np.quantile(values, [0.001, 0.999])))
        floor, first = place + 0.4, place == 0
        tops = floor - 0.8 * counts / counts.max()
        ax.stairs(tops, edges, baseline=floor, fill=True, color=MUTED, label="NUTS" * first)
        ax.plot([(row.em - centre) / unit] * 2, [floor, floor - 0.8], "C3", label="EM" * first)
    name_rows(ax, [row.name for row in rows])
    xlabel = site or "standard deviations from the posterior mean"
    return finish(ax, xlabel, "", **legend_above(2))


def _entries(name: str, draws: Any) -> dict[str, np.ndarray]:
    """The draws of each entry, named as in the table, where a pytree is one vector."""
    if not hasattr(draws, "shape"):
        draws = np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(draws)])
    return {entry_name(name, i): np.asarray(draws)[:, *i] for i in np.ndindex(draws.shape[1:])}
