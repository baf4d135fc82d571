"""Figures of how EM climbs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxem.fit import Fit
from jaxem.plot.style import INK, MUTED, axes, finish, legend_above
from jaxem.support.errors import ModelError


def history(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The objective by step, for the winning run and for the first steps of every start.

    Where the starts raced on a subsample, they are scaled to end level with the winner.
    """
    ax, own = axes(ax), np.asarray(fit.history)
    tracks, sound = np.array(fit.starts.history), np.asarray(fit.starts.sound)
    ends, kind = np.asarray(fit.starts.objective), "starts"
    if len(tracks) == 1:
        tracks = tracks[:0]
    elif sound.any() and not np.isclose(ends[sound], own[-1], rtol=1e-3).any():
        tracks, kind = tracks * own[-1] / ends[sound].max(), "starts, scaled from a subsample"
    names = {True: kind, False: "failed or collapsed starts"}
    for track, is_sound in zip(tracks, sound.tolist(), strict=False):
        moves = np.flatnonzero(np.diff(track))
        style = "-" if is_sound else ":"
        track = track[: moves.max(initial=-1) + 2]
        ax.plot(track, style, color=MUTED, linewidth=0.9, label=names.pop(is_sound, None))
    label = "winning run" if len(tracks) else None
    ax.plot(own, "o-", color="C0", markersize=3.5 * (len(own) < 80), label=label)

    # Declared values can start so far down that they would flatten all else.
    later = np.concatenate([own[1:], tracks[:, 1:2].ravel()])
    later = later[np.isfinite(later)]
    if later.size and (span := own[-1] - later.min()) > 0 and ax.dataLim.height > 12 * span:
        ax.set_ylim(later.min() - 0.1 * span, own[-1] + 0.1 * span)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.ticklabel_format(axis="y", useOffset=False)
    return finish(ax, "step", _objective_name(fit), loc="lower right")


def bound(
    fit: Fit, start: Mapping[str, Any] | None = None, *, num_steps: int = 3, ax: Axes | None = None
) -> Axes:
    """Plain EM steps from `start` (by default the first start), each with its lower bound.

    An E-step builds a bound that touches the objective, and the M-step moves to its top. With more
    than one number to fit, the figure is a cut along the path through the steps.
    """
    if num_steps < 1:
        raise ValueError(f"`num_steps` must be at least 1; got {num_steps}.")
    fit._require_unchanged()
    em = fit.em if start is None else replace(fit.em, init_params=start)
    states = [em.init(jax.random.key(0), *fit.args, **fit.kwargs)]
    for _ in range(num_steps):
        states.append(em.update(states[-1], *fit.args, **fit.kwargs)[0])
    steps = [em.get_params(state) for state in states]
    path = np.array([np.concatenate(list(map(np.ravel, jax.tree.leaves(p)))) for p in steps])
    lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
    if not (lengths > 0).all():
        raise ValueError("EM does not move at every step. Give another `start`, or fewer steps.")
    knots = np.concatenate([[0], np.cumsum(lengths)])
    grid = np.union1d(np.linspace(-0.2, 1.4, 100) * knots[-1], knots)

    def at(distance: float) -> dict[str, Any]:
        leg = int(np.clip(np.searchsorted(knots, distance) - 1, 0, num_steps - 1))
        share = (distance - knots[leg]) / lengths[leg]
        return jax.tree.map(lambda a, b: a + share * (b - a), steps[leg], steps[leg + 1])

    def height(anchor: dict[str, Any], params: dict[str, Any]) -> float:
        try:
            return float(replace(fit, params=anchor).lower_bound(params))
        except ModelError:  # past the edge of the parameter space
            return np.nan

    ax, points = axes(ax), [at(distance) for distance in grid]
    x, marks, xlabel = grid, knots, "distance along EM's path"
    if path.shape[1] == 1:
        x = np.ravel([jax.tree.leaves(point) for point in points])
        marks, xlabel = path[:, 0], next(iter(fit.params))
    curve = np.array([height(point, point) for point in points])
    touches = [height(step, step) for step in steps]
    ax.plot(x, curve, color=INK, linewidth=2, label=_objective_name(fit))
    for t in range(num_steps):
        below, colour = [height(steps[t], point) for point in points], f"C{t}"
        top = height(steps[t], steps[t + 1])
        ax.plot(x, below, color=colour, linewidth=1.3, label=f"bound {t + 1}")
        ax.plot(marks[[t + 1, t + 1]], [top, touches[t + 1]], ":", color=colour)
        ax.plot(marks[t], touches[t], "o", color=colour, zorder=3)
        ax.plot(marks[t + 1], top, "^", color=colour, markerfacecolor="white", zorder=3)
    ax.plot(marks[-1], touches[-1], "o", color=INK, zorder=3)
    span = np.nanmax(curve) - touches[0]
    if span > 0:
        ax.set_ylim(touches[0] - 0.3 * span, touches[0] + 1.1 * span)
    ax.ticklabel_format(useOffset=False)
    return finish(ax, xlabel, _objective_name(fit), **legend_above(num_steps + 1))


def _objective_name(fit: Fit) -> str:
    has_prior = not np.isclose(fit.objective, fit.log_likelihood, rtol=1e-9, equal_nan=True)
    return "log-likelihood + log prior" if has_prior else "log-likelihood"
