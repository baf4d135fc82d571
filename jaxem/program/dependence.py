"""How the likelihood depends on a parameter: which of its entries vary with the data's axes, and
what multiplies it."""

from collections.abc import Iterator
from typing import Literal

from jaxem.program import graph
from jaxem.program.alignment import Place, operand_places, sources, whole
from jaxem.program.graph import Node
from jaxem.program.layout import Group, unit_plates
from jaxem.program.lookups import Lookup, lookups
from jaxem.program.sites import Site
from jaxem.support.tables import Kind

Path = Literal["row", "group", "design"]
"""Each row or step has an entry of its own; data or a plate say which entry an element reads; or
the entries are weighed by data, or by a matrix whose rows data index."""

_PRODUCTS = frozenset(
    {"conv_general_dilated", "div", "dot_general", "mul", "nested", "pow", "triangular_solve"}
)
_KEEP_AXES = frozenset({"concatenate", "cumsum", "pad", "rev", "slice", "split", "tile"})


def paths_to(prior: Site, group: Group) -> Iterator[Path]:
    """The ways in which a sampled parameter runs along the axes of a group's data."""
    wide = [plate for plate, size in zip(prior.plates, prior.shape, strict=True) if size > 1]
    if not unit_plates(group).isdisjoint(wide):
        yield "row"
    for member in group.members:
        site = member.site
        if not set(site.plates).isdisjoint(set(prior.plates) - {None}):
            yield "group"
        for dim, axis in enumerate(member.dims):
            is_rows = axis is not None and axis.kind >= Kind.TIME
            if axis is None or not (is_rows or site.plates[dim]):
                continue
            length = site.shape[dim]
            lengths = {length, length + (axis.kind == Kind.TIME)} if is_rows else set()
            for root in graph.leaves((site.density, site.value)):
                yield from _follow(root, whole(root, dim), prior.value, lengths)


def _follow(root: Node, start: Place | None, own: Node, lengths: set[int]) -> Iterator[Path]:
    """Follow an axis down to `own`. It is still the rows' while it has one of these lengths."""
    pending, seen = [(root, start, True)], set()
    while pending:
        node, place, in_order = step = pending.pop()
        if place is None or own not in node.reads or step in seen:
            continue
        seen.add(step)
        if node is own:
            yield "row" if in_order and place.length in lengths else "group"
            continue
        places = operand_places(node, place)
        if places is None:
            for operand in node.inputs:
                dims = [place.dim] if node.op in _KEEP_AXES else range(len(operand.shape))
                pending += [(operand, whole(operand, d), in_order) for d in dims if operand.shape]
            continue
        pending += [(*pair, in_order) for pair in zip(node.inputs, places, strict=True)]
        for lookup in lookups(node) if node.op == "gather" else ():
            if _is_by_data(lookup, places[1]):
                counts = in_order and not graph.constants(lookup.indices)
                pending.append((node.inputs[0], whole(node.inputs[0], lookup.dim), counts))
        weights = [n for n, p in zip(node.inputs, places, strict=True) if p and own not in n.reads]
        if node.op == "nested" and any(not n.reads and n.dtype.kind == "i" for n in weights):
            yield "group"  # its body may look the entries up
        is_weighed = any(not each.reads or (node.op != "mul" and not in_order) for each in weights)
        if node.op in _PRODUCTS - {"div", "pow"} and own.size > 1 and is_weighed:
            yield "design"


def _is_by_data(lookup: Lookup, place: Place | None) -> bool:
    return place is not None and any(not n.reads for n, _ in sources(lookup.indices, place))


def multipliers(roots: list[Node], own: Node) -> Iterator[tuple[Node, bool]]:
    """Each parameter that multiplies a function of `own`, and whether that function is affine.

    A multiple of a link is no spread: that of an exponential only shifts its exponent, and that of
    a logistic is a ceiling or a count.
    """
    forms: dict[Node, str] = {own: "affine"}
    for node in graph.walk(roots):
        inner = {forms[operand] for operand in node.inputs if operand in forms}
        if not inner:
            continue
        if node.op in _PRODUCTS and (inner != {"link"} or node.op == "pow"):
            for other in graph.variables([n for n in node.inputs if n not in forms], "param"):
                yield other, inner == {"affine"}
        is_linear = node.op in graph.MOVES | graph.SUMS | {"convert_element_type"}
        keeps_form = len(inner) == 1 and (is_linear or node.op in ("mul", "div", "dot_general"))
        is_link = node.op in ("exp", "logistic")
        forms[node] = "link" if is_link else inner.pop() if keeps_form else "other"
