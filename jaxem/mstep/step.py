"""One M-step. Blocks of parameters are updated in turn, so the expected log joint never falls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.mstep import newton
from jaxem.mstep.coordinates import Coordinates, Params
from jaxem.mstep.rules import RULES
from jaxem.mstep.updates import Method, Update
from jaxem.program import graph
from jaxem.program.sites import Site
from jaxem.terms.base import Cells, Statistics, Term, epsilon
from jaxem.terms.scope import Scope


def log_prior(priors: list[Site], scope: Scope) -> Array:
    densities = graph.evaluate([prior.log_prob for prior in priors], scope.known)
    return sum((density.sum() for density in densities), jnp.zeros(()))


@dataclass(frozen=True)
class Expectation:
    """Q: the expected log joint as a function of the parameters, from one pass's statistics."""

    scope: Callable[[Params], Scope]
    priors: list[Site]
    anchors: Mapping[Term, Cells]
    statistics: Mapping[Term, Statistics]

    def __call__(self, params: Params, varying: list[str]) -> Array:
        """Q, less the terms that none of the `varying` parameters touch."""
        scope = self.scope(params)
        priors = [
            p
            for p in self.priors
            if any(v.op == "param" and v.name in varying for v in p.log_prob.reads)
        ]
        parts = (
            term.expected(term.cells(scope), anchor, self.statistics[term])
            for term, anchor in self.anchors.items()
            if not set(varying).isdisjoint(term.parameters)
        )
        return sum(parts, log_prior(priors, scope))

    @property
    def blur(self) -> Array:
        return sum((term.blur(own) for term, own in self.statistics.items()), jnp.zeros(()))

    def along(self, params: Params, coordinates: Coordinates) -> Callable[[Array], Array]:
        return lambda x: self(params | coordinates.values(x), list(coordinates.charts))


class Proposal(NamedTuple):
    params: Params
    straight: Array
    """Coordinates left alone because the density is piecewise linear in them."""
    idle: Array
    """Coordinates held back from running off to infinity for a gain below rounding."""
    out_of_reach: Any = 0.0
    """The gain that Newton saw on the statistics, but was kept from by a kink or an edge."""


def maximise(
    q: Expectation,
    params: Params,
    updates: Mapping[str, Update],
    coordinates: Coordinates,
    reach: Array,
) -> Proposal:
    """`reach` bounds the gain that one numerical step may aim for."""

    def using(method: Method) -> list[str]:
        return [name for name, update in updates.items() if update.method == method]

    closed = using("closed form")
    means = [name for name in closed if updates[name].uses[0].quantity.startswith("mean")]
    for name in means:
        params = params | {name: _closed_form(q, params, name, updates[name], coordinates)}
    params = _newton_step(q, params, coordinates.only(using("least squares")), jnp.inf, 0).params
    for name in (name for name in closed if name not in means):
        params = params | {name: _closed_form(q, params, name, updates[name], coordinates)}
    block = coordinates.only(using("statistics"))
    out_of_reach = jnp.zeros(())
    if block.size:
        x, out_of_reach = newton.maximise(
            q.along(params, block), block.inside(block.locate(params)), block, reach
        )
        params = params | block.values(block.inside(x))
    params, *marks, _ = _newton_step(q, params, coordinates.only(using("rows")), reach, 16 * q.blur)
    places = np.flatnonzero(
        coordinates.constant({n: u.method == "rows" for n, u in updates.items()})
    )
    straight, idle = (jnp.zeros(coordinates.size, bool).at[places].set(mark) for mark in marks)
    return Proposal(params, straight, idle, out_of_reach)


def is_straight(gradient: Array, curvature: Array) -> Array:
    return abs(jnp.diagonal(curvature)) <= 64 * epsilon() * abs(gradient)


def _newton_step(
    q: Expectation, params: Params, block: Coordinates, reach: Any, least: Any
) -> Proposal:
    """One step, which is exact for a quadratic."""
    if not block.size:
        return Proposal(params, jnp.zeros(0, bool), jnp.zeros(0, bool))
    x = block.inside(block.locate(params))
    gradient, curvature = newton.derivatives(q.along(params, block), x, block)
    # One rounding for both uses: XLA would compute each afresh, and they could disagree.
    gradient, curvature = jax.lax.optimization_barrier((gradient, curvature))
    own = abs(jnp.diagonal(curvature))
    straight = is_straight(gradient, curvature)
    idle = (gradient * jnp.sign(x) > own / 4) & (gradient**2 < least * own)
    moving = ~straight & ~idle
    step = newton.ascent(gradient * moving, curvature * moving * moving[:, None], reach)
    step = block.restrained(block.tangent(x, step))
    return Proposal(params | block.values(block.inside(x + step)), straight, idle & ~straight)


def _closed_form(
    q: Expectation, params: Params, name: str, update: Update, coordinates: Coordinates
) -> Array:
    quantity, link = update.uses[0].quantity, update.uses[0].link
    rule, old, scope = RULES[quantity], params[name], q.scope(params)
    batch = old.shape[: old.ndim - rule.event_ndim]
    parts = []
    for use in update.uses:
        sums = rule.sums(
            use.term, use.term.cells(scope), q.anchors[use.term], q.statistics[use.term]
        )
        parts.append([_pool(each, use.index, batch, rule.event_ndim) for each in sums])
    if update.prior and update.prior.conjugate:
        arguments = graph.evaluate(update.prior.arguments, scope.known)
        parts.append(list(update.prior.conjugate.pseudo_data[quantity, link](arguments, old)))
    top, bottom = (sum(each) for each in zip(*parts, strict=True))
    chart = coordinates.charts[name]
    if update.domain == "simplex":
        top = jnp.where(chart.detail, top, 0)
    return rule.solve(jnp.asarray(top), jnp.asarray(bottom), link, old)


def _pool(sums: Array, index: np.ndarray, batch: tuple[int, ...], event_ndim: int) -> Array:
    """Add each cell's sums to the entry that it reads: the transpose of the selection."""
    event = sums.shape[index.ndim :] if event_ndim else ()
    sums = jnp.broadcast_to(sums, index.shape + event).reshape(-1, *event)
    if not np.array_equal(index.ravel(), np.arange(math.prod(batch))):
        sums = jax.ops.segment_sum(sums, index.ravel(), math.prod(batch))
    return sums.reshape(batch + event)
