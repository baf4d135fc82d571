"""Figures of a fitted model over its data. `site` may be left out where there is only one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from jaxem.fit import Fit
from jaxem.plot.components import Components, only
from jaxem.plot.style import INK, axes, finish, legend_above
from jaxem.support.arrays import precision
from jaxem.support.errors import ModelError

MAX_POINTS = 5_000


@precision(np.float64)
def density(fit: Fit, site: str | None = None, *, bins: Any = None, ax: Axes | None = None) -> Axes:
    """The fitted density and its components, over a histogram of a site with scalar values.

    Where the distribution differs by row, as in a regression, it is averaged over the rows.
    """
    parts = Components(fit, site)
    seen = ~np.isnan(parts.data)
    if parts.base.event_dim or parts.shares.shape[1:] not in ((), (1,), parts.data.shape):
        raise ModelError(
            f"Site {parts.site!r} has several values for each latent. Use `ellipses` or `profiles`."
        )
    values, weights = parts.data[seen], parts.weights[seen]
    low, high, discrete = values.min(), values.max(), parts.base.support.is_discrete
    grid = low + (high - low or 1) * np.linspace(-0.08, 1.08, 400)
    if discrete:
        grid = np.unique(np.linspace(low, high, 400).round()).astype(int)
    if bins is None:
        bins = _edges(values, weights.sum())
    portions = np.where(seen, parts.weights, 0) / weights.sum()

    def heights(x: jax.Array) -> jax.Array:
        each = parts.each(lambda d: jnp.where(d.support(x), jnp.exp(d.log_prob(x)), 0))
        pairs = zip(each, parts.shares, strict=True)
        return jnp.stack([jnp.where(seen, p * share * portions, 0).sum() for p, share in pairs])

    ax, curves = axes(ax), np.asarray(jax.lax.map(heights, grid)).T
    ax.hist(values, bins, weights=weights, density=True, color="0.86", ec="white", label="data")
    dots: dict[str, Any] = {"marker": "o", "markersize": 3.5} if discrete else {}
    for k, curve in enumerate(curves if len(curves) > 1 else []):
        ax.fill_between(grid, curve, color=f"C{k}", alpha=0.2, linewidth=0)
        ax.plot(grid, curve, color=f"C{k}", linewidth=1.3, label=parts.labels[k], **dots)
    ax.plot(grid, curves.sum(0), color=INK, linewidth=1.6, label="fit", **dots)
    if discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, parts.site, "probability" if discrete else "density")


def _edges(values: np.ndarray, total: float) -> np.ndarray:
    """Bins of whole numbers each hold equally many of them, or the bars would ripple."""
    low, high, count = values.min(), values.max(), int(np.clip(1.7 * np.sqrt(total), 12, 60))
    if (values != values.round()).any():
        return np.histogram_bin_edges(values, count)
    width = max(round((high - low) / count), 1)
    return np.arange(low - 0.5, high + width, width)


@precision(np.float64)
def ellipses(
    fit: Fit, site: str | None = None, *, columns: tuple[int, int] = (0, 1), ax: Axes | None = None
) -> Axes:
    """Two columns of the data, coloured by posterior, and each component at 1 and 2 deviations."""
    parts, pair = Components(fit, site), list(columns)
    size, is_joint = parts.data.shape[-1], type(parts.base) is dist.MultivariateNormal
    if parts.data.ndim < 2 or size < 2 or (parts.base.event_dim and not is_joint):
        raise ModelError(
            f"Site {parts.site!r} has no rows that are multivariate normal, or independent by "
            "column. Use `density` or `profiles`."
        )
    spreads = parts.each(
        lambda d: d.covariance_matrix if is_joint else d.variance[..., None] * np.eye(size)
    )
    means = [_constant(parts, x, (size,))[pair] for x in parts.each(lambda d: d.mean)]
    covariances = [_constant(parts, x, (size, size))[np.ix_(pair, pair)] for x in spreads]

    ax, points = axes(ax, 4.4), parts.data.reshape(-1, size)[:, pair]
    shades = parts.posterior.reshape(-1, len(means)) @ [to_rgb(f"C{k}") for k in range(len(means))]
    stride = -(-len(points) // MAX_POINTS)
    colours: Any = shades[::stride].clip(0, 1) if len(shades) == len(points) else "0.5"
    x, y = points[::stride].T
    ax.scatter(x, y, s=12, c=colours, alpha=0.6, linewidths=0)
    for k, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
        variances, directions = np.linalg.eigh(covariance)
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        for radius in (1, 2):
            width, height = 2 * radius * np.sqrt(variances)
            colour = to_rgb(f"C{k}")
            shape = Ellipse(tuple(mean), width, height, angle=angle, ec=colour, fc=(*colour, 0.08))
            ax.add_patch(shape).set_label(parts.labels[k] * (radius == 1))
        ax.plot(*mean, "+", color=INK, markersize=8)
    xlabel, ylabel = (f"{parts.site}[{column}]" for column in pair)
    return finish(ax, xlabel, ylabel)


def _constant(parts: Components, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    rows = (np.asarray(values) * np.ones(shape)).reshape(-1, *shape)
    if not np.allclose(rows, rows[0], rtol=1e-9, atol=0):
        raise ModelError(f"The components of site {parts.site!r} differ by row: no one ellipse.")
    return rows[0]


@precision(np.float64)
def profiles(
    fit: Fit,
    site: str | None = None,
    *,
    level: int | None = None,
    items: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each class's mean answer to each item, or with `level` its chance of that answer.

    The items lie along the site's last axis, and `items` names them.
    """
    parts = Components(fit, site)
    if parts.data.ndim < 2:
        raise ModelError(f"Site {parts.site!r} has no axis of items. Use `density`.")

    def measure(d: Any) -> Any:
        if level is not None:
            return jnp.exp(d.log_prob(jnp.array(level)))
        if isinstance(d, dist.CategoricalProbs | dist.CategoricalLogits):
            return d.probs @ np.arange(d.probs.shape[-1])
        return d.mean

    ax, size = axes(ax), parts.data.shape[-1]
    for k, values in enumerate(parts.each(measure)):
        means = np.nanmean((np.asarray(values) * np.ones(size)).reshape(-1, size), axis=0)
        ax.plot(means, "o-", color=f"C{k}", label=parts.labels[k])
    is_binary = parts.base.support.is_discrete and not parts.base.event_dim
    is_binary = is_binary and not parts.base.support(2).any()
    if level is not None or is_binary:
        ax.set_ylim(-0.04, 1.04)
    ax.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    if items is not None:
        ax.set_xticks(range(size), items, parse_math=False)
    chance = f"P({parts.site} = {1 if level is None else level})"
    ylabel = chance if level is not None or is_binary else f"mean of {parts.site}"
    return finish(ax, "item", ylabel, **legend_above(len(parts.labels)))


def states(
    fit: Fit,
    site: str | None = None,
    *,
    sequence: int | tuple[int, ...] = 0,
    filtered: bool = False,
    times: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The probability of each state over time, stacked, in one of the sequences.

    `times` places the steps. If there are fewer of them than steps, the rest is padding.
    """
    site = only(fit.latent_sites, site, "latent")
    posterior = np.asarray(fit.posterior(site, filtered=filtered))
    if posterior.ndim > 2:
        posterior = posterior[:, *np.atleast_1d(sequence)]
    if posterior.ndim != 2:
        raise ModelError(f"Site {site!r} is not one sequence. Give `sequence` an index per plate.")
    ax, times = axes(ax, 2.8), np.arange(len(posterior)) if times is None else np.asarray(times)
    count = posterior.shape[1]
    ax.stackplot(
        times,
        posterior[: len(times)].T,
        labels=[f"{site} {k}" for k in range(count)],
        colors=[f"C{k}" for k in range(count)],
        step="mid",
        alpha=0.8,
        linewidth=0,
    )
    ax.margins(0)
    ylabel = "filtered probability" if filtered else "posterior probability"
    return finish(ax, "time", ylabel, **legend_above(count))
