"""Proofs that a program treats each row alone, so that its rows can be split or padded."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxem.program import Description, graph
from jaxem.program.alignment import Place, operand_places, whole
from jaxem.program.graph import Node
from jaxem.program.layout import Group
from jaxem.program.lookups import lookups
from jaxem.program.read import Constants, Program
from jaxem.program.sites import Site
from jaxem.support.errors import ModelError
from jaxem.support.tables import Kind
from jaxem.support.thresholds import SAME_IN_BATCHES

_JOINS = frozenset({"concatenate", "reshape", "tile"})
"""These only put whole arrays one after another, which does not depend on where batches end."""


def _is_argument(node: Node) -> bool:
    """The first constant is the trace's anchor, and the array arguments follow."""
    return node.op == "constant" and node.settings["is_argument"]


def _uses(
    roots: list[tuple[Node, Place | None]], through: bool
) -> Iterator[tuple[Node, Place | None, bool]]:
    """Follow the rows down: each node, where they lie in it, and whether it treats each alone.

    With `through`, follow them through joins too, and into each table that an index reads.
    """
    pending, seen = list(roots), set()
    while pending:
        node, place = step = pending.pop()
        if step in seen or node.op == "latent":
            continue
        seen.add(step)
        places = operand_places(node, place) if place else (None,) * len(node.inputs)
        yield node, place, places is not None or _is_argument(node)
        below = list(zip(node.inputs, places or (None,) * len(node.inputs), strict=True))
        if through and node.op == "gather" and places and places[1]:
            table, index = node.inputs
            dims = [each.dim for each in lookups(node) if places[0] is None]
            below = [(table, whole(table, dim)) for dim in dims] or below[:1]
            below += [(index, places[1])] * bool(graph.constants(index))
        elif through and place and node.op in _JOINS and places is None:
            is_along = (n for n in node.inputs if place.dim < len(n.shape))
            below = [(n, whole(n, place.dim)) for n in is_along if n.shape[place.dim] > 1]
        pending += below


def _along_rows(site: Site, dim: int) -> list[tuple[Node, Place | None]]:
    nodes = graph.leaves((site.density, site.value, site.scale))
    return [(node, whole(node, dim) if node.shape else None) for node in nodes]


def row_arguments(description: Description) -> dict[int, int]:
    """The row dimension of each array argument that has one; empty if rows interact."""
    group, *others = description.groups
    if others or group.links or group.rows is None:
        return {}
    roots = [r for m in group.members for r in _along_rows(m.site, m.dims.index(group.rows))]
    roots += [(n, None) for n in graph.leaves((description.priors, description.parameters))]
    dims: dict[int, int | None] = {}
    for node, place, is_alone in _uses(roots, through=False):
        dim = place and place.dim
        if not is_alone or (_is_argument(node) and place and place != whole(node, dim)):
            return {}
        if _is_argument(node) and dims.setdefault(node.settings["position"] - 1, dim) != dim:
            return {}
    return {position: dim for position, dim in dims.items() if dim is not None}


def require_separable(description: Description, saw_values: bool, varying: set[int]) -> None:
    """Refuse a program whose calls on batches do not add up to one call on all their rows.

    `varying` has the positions of the array arguments that are not the same in every batch.
    """
    for group, has_units in zip(description.groups, description.resampled, strict=True):
        sites = [member.site for member in group.members]
        behind = graph.constants([(site.density, site.value, site.scale) for site in sites])
        read = {node.settings["position"] - 1 for node in behind if _is_argument(node)}
        if not (read & varying or (has_units and (read or saw_values))):
            raise ModelError(
                f"Site {sites[-1].name!r} reads nothing that differs by batch, so it would count "
                "once for each. Make it a prior, as a `sample` site, or give each batch its share."
            )
        for site in _summarising(group):
            raise not_separable(site)


def not_separable(site: Site) -> ModelError:
    return ModelError(
        f"Site {site.name!r} reads a statistic of the rows, such as their mean, count or order, "
        "which would be that of each batch and not of all the data. Compute it outside the model."
    )


def _summarising(group: Group) -> Iterator[Site]:
    """The sites in which one row reads others, or its own place among them."""
    counts = {size for axis, size in group.sizes.items() if axis.kind == Kind.ROWS}
    for member in group.members:
        dims = [dim for dim, axis in enumerate(member.dims) if axis and axis.kind == Kind.ROWS]
        roots = [root for dim in dims for root in _along_rows(member.site, dim)]
        uses = list(_uses(roots, through=True))
        along = {node for node, place, _ in uses if place}
        for node, place, _ in uses:
            counts_along = node.op == "iota" and place and place.dim == node.settings["dimension"]
            is_position = counts_along and place and place.length in counts
            has_rows = node in along or not counts.isdisjoint(node.shape)
            if is_position or (_is_argument(node) and not place and has_rows):
                yield member.site


@functools.lru_cache(maxsize=64)
def differing_site(left: Program, right: Program) -> Site | None:
    """A site that differs by more than its size, as one does that computes with the row count."""
    pairs = zip(left.unpack()[1], right.unpack()[1], strict=False)
    return next((a for a, b in pairs if _numbers(a) != _numbers(b)), None)


def _numbers(site: Site) -> set[Node]:
    """Its real literals. Zeros and whole-numbered indices come and go with the shapes."""
    literals = (n for n in graph.walk(site) if n.op == "literal" and n.dtype.kind == "f")
    return {node for node in literals if node.settings["value"].any()}


def site_unlike_its_parts(
    program: Program, constants: Constants, parts: list[tuple[Program, Constants]]
) -> Site | None:
    """A site with data that is neither the same in each part of the rows, nor theirs joined."""
    sites = zip(program.unpack()[1], *(each.unpack()[1] for each, _ in parts), strict=False)
    for site, *own in sites:
        pieces = [_arrays(each, known) for each, (_, known) in zip(own, parts, strict=True)]
        arrays = _arrays(site, constants)
        if any(len(each) != len(arrays) for each in pieces) or not all(
            map(_joins, arrays, *pieces)
        ):
            return site
    return None


def _arrays(site: Site, constants: Constants) -> list[np.ndarray]:
    return jax.device_get([constants[node] for node in graph.constants(site)])


def _joins(array: np.ndarray, *parts: np.ndarray) -> bool:
    cut = [dim for dim, size in enumerate(array.shape) if parts[0].shape[dim : dim + 1] != (size,)]
    candidates = [np.concatenate(parts, cut[0])] if len(cut) == 1 else parts
    return all(
        each.shape == array.shape and np.allclose(each, array, SAME_IN_BATCHES, 0, equal_nan=True)
        for each in candidates
    )
