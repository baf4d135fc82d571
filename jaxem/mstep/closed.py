"""One parameter's closed-form maximum: its cells' sums, plus its prior's pseudo-data, solved."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.mstep.coordinates import Params
from jaxem.mstep.expectation import Q
from jaxem.mstep.rules import RULES
from jaxem.program import graph


def closed_form(q: Q, params: Params, name: str) -> tuple[Array, tuple[Array, Array]]:
    """The new value, and the two sums whose ratio it is."""
    update, old, scope = q.problem.plan.updates[name], params[name], q.problem.scope(params)
    quantity, link = update.uses[0].quantity, update.uses[0].link
    rule = RULES[quantity]
    batch, parts = old.shape[: old.ndim - rule.event_ndim], []
    for use in update.uses:
        term = use.term
        sums = rule.sums(term, q.cells(term, params), q.anchors[term], q.statistics[term])
        parts.append([_pool(each, use.index, batch, rule.event_ndim) for each in sums])
    if update.prior and update.prior.conjugate:
        arguments = graph.evaluate(update.prior.arguments, scope.known)
        parts.append(list(update.prior.conjugate.pseudo_data[quantity, link](arguments, old)))
    top, bottom = (jnp.asarray(sum(each)) for each in zip(*parts, strict=True))
    if update.domain == "simplex":  # a structural zero gets nothing, even from a prior
        top = jnp.where(q.problem.details[name], top, 0)
    return rule.solve(top, bottom, link, old), (top, bottom)


def _pool(sums: Array, index: np.ndarray, batch: tuple[int, ...], event_ndim: int) -> Array:
    """Add each cell's sums to the entry that it reads: the transpose of the selection."""
    event = sums.shape[index.ndim :] if event_ndim else ()
    sums = jnp.broadcast_to(sums, index.shape + event).reshape(-1, *event)
    entries, index = np.arange(math.prod(batch)), index.ravel()
    if len(entries) == 1:  # one entry for all cells needs no scatter, which is slow to compile
        sums = jnp.where((index == 0).reshape(-1, *[1] * len(event)), sums, 0).sum(0)
    elif not np.array_equal(index, entries):
        sums = jax.ops.segment_sum(sums, index, len(entries))
    return sums.reshape(batch + event)
