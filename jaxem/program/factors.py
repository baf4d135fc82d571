"""Each site as a function of one row, split into what varies by row and what does not.

The part that does not vary by row is computed once a pass, in *cells*: one for each value of the
latents and of any index that the data supplies (a *key*, such as the rater).
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.families import gaussian
from jaxem.families.base import log_zero
from jaxem.program import graph
from jaxem.program.algebra import affine, magnitude
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive, is_guard
from jaxem.program.layout import Group, Placed, latent_axis
from jaxem.program.lookups import bare_index, keys_of, lookups
from jaxem.program.rows import one_row_along
from jaxem.program.sites import Site
from jaxem.support.arrays import float_type
from jaxem.support.errors import ModelError
from jaxem.support.tables import Axis, Dims, Kind
from jaxem.support.thresholds import MOST_NEWTON, MOST_NEWTON_IN_LAYERS

MAX_DESIGN = 256
"""The widest regression design, in outputs times coefficients, whose moments are kept."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Factor:
    """A site's density on one row. Its nodes have a dimension for each of `dims`."""

    placed: Placed
    kind: Literal["statistics", "regression", "rows"]
    sliced: tuple[Axis, ...]
    """The axes along which its nodes were cut to one row."""
    x: Node | None
    """The value, transformed for its family; NaN where it is missing or impossible."""
    trials: Node | None
    mask: Node | None
    base: Node | None
    """The part of the log density that no parameter touches."""
    cells: dict[str, Node]
    """The distribution's arguments that do not vary by row, and `local`, which `row` reads."""
    keys: dict[Node, int] = field(default_factory=dict)
    """Data that indexes the cells, with the number of values that each can take."""
    key_values: dict[Node, Node] = field(default_factory=dict)
    """For a key that a latent picks from the row's data, how it is computed."""
    local: Node | None = None
    """A variable that stands for `cells["local"]` in `row`."""
    row: Node | None = None
    """The mean for a regression; otherwise the log density."""
    arguments: dict[str, Node] = field(default_factory=dict)
    """If the parameters reach a log density only through its family's arguments, those."""
    is_lumped: bool = False
    """Whether the log density has fewer elements than parameters, as a summed `factor` has."""
    is_wide: bool = False
    """Whether `local` is too large for a pass to sum its curvature."""
    design: Node | None = None
    magnitude: Node | None = None
    """The size of the terms whose sum is the log density."""
    gaps: int = 0
    """A bound on the missing entries of an event that is partly present; its size if unknown."""
    is_complete: bool = False
    """Whether `x` is known to hold no NaN where it is not masked."""
    poison: Node | None = None
    """NaN where the parameters make an argument invalid, and else 0."""
    exposed: Node | None = None
    """For a latent, where it is masked but read."""

    @property
    def site(self) -> Site:
        return self.placed.site

    @property
    def dims(self) -> Dims:
        return self.placed.dims

    @property
    def indices(self) -> list[Node]:
        """Each key's value on a row."""
        return [self.key_values.get(key, key) for key in self.keys]

    @property
    def nodes(self) -> list[Node]:
        parts = (
            self.x,
            self.trials,
            self.mask,
            self.base,
            self.cells,
            self.row,
            self.design,
            self.magnitude,
            self.poison,
            self.exposed,
        )
        return jax.tree.leaves((parts, self.indices))


def support_of(site: Site) -> Node | None:
    """Where the value lies in the distribution's support."""
    family = site.family
    if family is None:
        return site.supported
    levels = next(iter(site.arguments.values())).shape[-1:]
    fitted = [name for name, node in site.arguments.items() if graph.variables(node, "param")]
    poles = [pole for name, pole in family.poles.items() if name in fitted]

    def inside(x: Any, trials: Any) -> Any:
        x = x.astype(float_type())
        finite = ~jnp.isinf(x).any(tuple(range(-family.event_ndim, 0)))
        for pole in poles:
            finite &= ~pole(x)
        return finite & family.in_support(x, trials if family.has_trials else math.prod(levels))

    return derive(inside, site.value, site.trials)


def missing_in(site: Site) -> Node | None:
    """Where the whole event is missing."""
    if site.value is None or not jnp.issubdtype(site.value.dtype, jnp.floating):
        return None
    event = tuple(range(len(site.shape), len(site.value.shape)))
    return derive(lambda value: jnp.isnan(value).all(event), site.value)


def all_of(masks: Any) -> Node | None:
    masks = list(masks)
    if len(masks) < 2:
        return masks[0] if masks else None
    return derive(lambda *each: jnp.stack(jnp.broadcast_arrays(*each)).all(0), *masks)


def is_gated(site: Site) -> bool:
    """Whether a value outside the support only rules out some latent values or parameters."""
    support = support_of(site)
    return any(mask.reads for mask in site.masks) or bool(support and support.reads)


def _value_and_base(site: Site) -> tuple[Node | None, Node | None]:
    """A factor's `x` and `base`, on all rows."""
    family = site.family
    if family is None:
        return site.value, None
    gated = is_gated(site) and (site.role != "latent" or family.has_trials)
    event = tuple(range(-family.event_ndim, 0))

    def split(value: Any, trials: Any, inside: Any) -> tuple[Any, Any]:
        x = value.astype(float_type())
        base = family.log_base(x, trials) if family.log_base else None
        if gated:
            base = jnp.where(inside, 0.0 if base is None else base, log_zero())
            x = jnp.where(jnp.expand_dims(inside, event), x, jnp.nan)
        if base is not None:
            base = jnp.where(jnp.isnan(value).all(event), 0, base)
        return family.transform(x) if family.transform else x, base

    x, base = derive(split, site.value, site.trials, support_of(site) if gated else None)
    return (x if gated or family.transform else site.value), base


def _varies(node: Node, dims: Dims) -> bool:
    """Whether it reads data that differ from one element to the next."""
    return bool(graph.variables(one_row_along(node, dims, [axis for axis in dims if axis]), "row"))


def factor_of(
    placed: Placed, group: Group, gaps: int, poison: Node | None, exposed: Node | None
) -> Factor:
    """`poison` and `exposed` are given on all rows."""
    site, dims = placed.site, placed.dims
    if graph.variables((site.masks, site.scale), "param") or (site.scale and site.scale.reads):
        raise ModelError(f"Site {site.name!r} has a mask or weight that is fitted. Make it data.")
    (x, base), mask, missing = _value_and_base(site), all_of(site.masks), missing_in(site)
    if poison and missing and _varies(poison, dims):
        poison = derive(lambda nan, gap: jnp.where(gap, 0, nan), poison, missing)
    whole = {"x": x, "trials": site.trials, "mask": mask, "base": base}
    whole |= {"poison": poison, "exposed": exposed}

    def cut_along(axes: list[Axis]) -> Factor:
        parts, sliced = one_row_along(whole, dims, axes), tuple(sorted(axes))
        factor = Factor(placed=placed, kind="rows", sliced=sliced, cells={}, gaps=gaps, **parts)
        return _with_density(factor, group, axes)

    named = [axis for axis in dims if axis]
    usual = [axis for axis in named if axis.kind >= Kind.TIME]
    factor = cut_along(usual)
    if factor.kind == "statistics" or usual == named or not site.family:
        return factor
    # An index that varies within a row, such as the rater of each slot, can be a key as well.
    finer = cut_along(named)
    return finer if finer.kind == "statistics" else factor


def _with_density(factor: Factor, group: Group, sliced: list[Axis]) -> Factor:
    site, x, trials = factor.site, factor.x, factor.trials
    family = site.family
    limit = max(4096, math.prod(group.sizes[axis] for axis in sliced))
    if family is None:
        return _by_row(factor, one_row_along(site.log_prob, factor.dims, sliced), limit)
    arguments = one_row_along(site.arguments, factor.dims, sliced)
    if not graph.variables((x, trials, factor.base), "param"):
        cells, picked = (arguments, {}) if site.continuous else _with_picked_keys(arguments)
        keys = _keys(cells, max(limit, _num_entries(cells)), flags=True)
        if {v for v in graph.variables(cells) if v.op in ("row", "argument")} <= set(keys):
            return replace(factor, kind="statistics", cells=cells, keys=keys, key_values=picked)
        if isinstance(family, gaussian.Gaussian):
            regression = _regression(factor, arguments, family.spread_name, limit)
            if regression is not None:
                return regression
        fitted = {name: node for name, node in arguments.items() if graph.variables(node, "param")}
        factor = replace(factor, arguments=fitted)

    def log_kernel(arguments: Any, x: Any, trials: Any) -> Any:
        if factor.gaps:
            return gaussian.log_kernel_with_gaps(arguments, x)
        stand_in = 1 if site.continuous else 0
        x = jnp.where(jnp.isnan(x), stand_in, x).astype(float_type())
        return family.log_kernel(arguments, x, trials)

    return _by_row(factor, derive(log_kernel, arguments, x, trials), limit)


def _num_entries(tree: Any) -> int:
    return sum(parameter.size for parameter in graph.variables(tree, "param"))


def _with_picked_keys(arguments: dict[str, Node]) -> tuple[dict[str, Node], dict[Node, Node]]:
    """With a variable for each index that a latent picks from a row, as in `table[words[z]]`."""
    indices = dict.fromkeys(
        bare_index(lookup)[-1]
        for node in graph.walk(arguments)
        if node.op == "gather" and graph.variables(node.inputs[0], "param")
        for lookup in lookups(node)
    )
    picked = [
        index
        for index in indices
        if index.size == 1 and {v.op for v in graph.variables(index)} == {"row", "latent"}
    ]
    keys = dict(zip(graph.placeholders(picked), picked, strict=True))
    cells = graph.substitute(arguments, {index: key for key, index in keys.items()})
    own, picking = (set(map(latent_axis, graph.variables(n, "latent"))) for n in (cells, picked))
    return (cells, keys) if own.isdisjoint(picking) else (arguments, {})


def _by_row(factor: Factor, log_density: Node, limit: int) -> Factor:
    cut = _cut(factor, log_density, {}, limit)
    if not cut.local:
        return cut
    entries = _num_entries(log_density)
    is_lumped = math.prod(factor.site.shape) < entries and factor.site.step != "first"
    return replace(
        cut, magnitude=magnitude(log_density), is_lumped=is_lumped, is_wide=_is_wide(cut)
    )


def _is_wide(factor: Factor) -> bool:
    """Newton's method gains least on a network, in which fitted matrices multiply each other."""
    assert factor.local is not None
    products = (node for node in graph.walk(factor.row) if node.op == "dot_general")
    has_layers = any(all(factor.local in each.reads for each in node.inputs) for node in products)
    return factor.local.size > (MOST_NEWTON_IN_LAYERS if has_layers else MOST_NEWTON)


def _regression(
    factor: Factor, arguments: dict[str, Node], spread: str, limit: int
) -> Factor | None:
    cut = _cut(factor, arguments["loc"], {spread: arguments[spread]}, limit)
    mean, local = cut.row, cut.local
    assert mean is not None
    if not set(graph.variables(arguments[spread], "row")) <= set(cut.keys):
        return None
    if local is None:
        return replace(cut, kind="regression")
    outputs = math.prod(mean.shape[len(factor.dims) :])
    if affine(mean, [local]) is None or outputs * local.size > MAX_DESIGN:
        return None
    others = graph.frontier(mean, lambda node: local not in node.reads)

    def jacobian(*values: Any) -> Any:
        known = dict(zip(others, values, strict=True))
        return jax.jacfwd(lambda u: graph.evaluate(mean, known | {local: u}))(
            jnp.zeros(local.shape)
        )

    return replace(cut, kind="regression", design=derive(jacobian, *others))


def _cut(factor: Factor, row: Node, cells: dict[str, Node], limit: int) -> Factor:
    """Split `row` where values that depend on parameters first meet a row's data.

    Derivatives are then needed only for those few values, and not for every parameter.
    """
    keys = _keys((row, cells), limit, flags=False)
    own = factor.placed.own if factor.site.role == "latent" else None

    # What an untaken branch of `cond` computes can be NaN, which a cell would hand on.
    in_branches: set[Node] = set()
    for node in graph.walk(row):
        if is_guard(node) or not in_branches.isdisjoint(node.inputs):
            in_branches.add(node)

    def is_local(node: Node) -> bool:
        repeats = node.op == "broadcast_in_dim" and node.size > node.inputs[0].size
        by_row = any(
            (v.op == "row" and v not in keys)
            or (own and v.op == "latent" and latent_axis(v) == latent_axis(own))
            for v in node.reads
        )
        is_real = jnp.issubdtype(node.dtype, jnp.floating)
        return is_real and not (repeats or by_row or node in in_branches)

    parts = [node for node in graph.frontier(row, is_local) if graph.variables(node, "param")]
    parameters = graph.variables(row, "param")
    if sum(node.size for node in parts) >= sum(node.size for node in parameters):
        parts = parameters
    keys = {key: size for key, size in keys.items() if key in graph.variables((parts, cells))}
    if not parts:
        return replace(factor, row=row, cells=cells, keys=keys)
    flat = derive(lambda *each: jnp.concatenate([a.ravel() for a in each]), *parts)
    (local,) = graph.placeholders([flat])
    ends = np.cumsum([node.size for node in parts])

    def unflatten(u: Any) -> list[Any]:
        return [u[end - n.size : end].reshape(n.shape) for n, end in zip(parts, ends, strict=True)]

    row = graph.substitute(row, dict(zip(parts, derive(unflatten, local), strict=True)))
    return replace(factor, row=row, local=local, cells=cells | {"local": flat}, keys=keys)


def _keys(tree: Any, limit: int, flags: bool) -> dict[Node, int]:
    """As many one-to-a-row indices, and perhaps booleans, as give at most `limit` cells."""
    bounds = keys_of(tree)
    rows = [v for v in graph.variables(tree) if v.op in ("row", "argument") and v.size == 1]
    bounds |= {node: 2 for node in rows if flags and node.dtype == bool}
    keys: dict[Node, int] = {}
    for node in sorted((node for node in rows if node in bounds), key=bounds.__getitem__):
        if math.prod(keys.values()) * bounds[node] <= limit:
            keys[node] = bounds[node]
    return keys
