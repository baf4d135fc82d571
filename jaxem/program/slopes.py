"""The entries of parameters that reach a density only through comparisons or rounding."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxem.program import graph
from jaxem.program.alignment import operand_places, whole
from jaxem.program.graph import Node
from jaxem.program.lookups import extent, lookups
from jaxem.program.sites import Parameter

Box = tuple[range, ...]
"""Along each dimension of an array, a range that holds all the entries that are read."""


class _Read(NamedTuple):
    node: Node
    box: Box
    is_flat: bool
    """Whether the way from here to the density passes a comparison or rounding."""


_FLAT = frozenset({"ceil", "floor", "round", "sign", "stop_gradient"})
_TIED = "simplex", "sphere", "positive_definite", "other"
"""Domains in which an entry follows from others, and so has their slope."""


def without_slope(roots: Any, parameters: Mapping[str, Parameter]) -> Iterator[str]:
    """The names of such parameters, or parts of them.

    A box may be too wide, so it is named only if none of its entries can have a slope.
    """
    reads = list(_reads(roots))
    sloped = _marked(read for read in reads if not read.is_flat)
    for node, box, _ in reads:
        entries = ... if parameters[node.name].domain in _TIED else np.ix_(*box)
        if node not in sloped or not sloped[node][entries].any():
            yield repr(node.name) + f"[{', '.join(map(_as_index, box))}]" * (box != _all_of(node))


def compared(roots: Any) -> list[str]:
    """The parameters that reach these nodes through comparisons or rounding, if not only so."""
    return sorted({read.node.name for read in _reads(roots) if read.is_flat})


def entries_read(roots: Any) -> dict[Node, np.ndarray]:
    """For each parameter that these nodes read, marks on all the entries that they may."""
    return _marked(_reads(roots))


def _marked(reads: Iterable[_Read]) -> dict[Node, np.ndarray]:
    marks: dict[Node, np.ndarray] = {}
    for node, box, _ in reads:
        marks.setdefault(node, np.zeros(node.shape, bool))[np.ix_(*box)] = True
    return marks


def _as_index(part: range) -> str:
    ends = f"{part[0]}:{part[-1] + 1}" + f":{part.step}" * (part.step > 1)
    return ends if len(part) > 1 else str(part[0])


def _reads(roots: Any) -> Iterator[_Read]:
    """One for each way down to a parameter."""
    pending, seen = [(root, _all_of(root), False) for root in graph.leaves(roots)], set()
    while pending:
        node, box, is_flat = step = pending.pop()
        if step in seen or not all(box) or all(variable.op != "param" for variable in node.reads):
            continue
        seen.add(step)
        if node.op == "param":
            yield _Read(*step)
            continue
        is_flat = is_flat or node.op in _FLAT or not graph.is_real(node)
        pending += [(*pair, is_flat) for pair in zip(node.inputs, _boxes(node, box), strict=True)]


def _all_of(node: Node) -> Box:
    return tuple(map(range, node.shape))


def _boxes(node: Node, box: Box) -> list[Box]:
    """What an operation reads of each operand to give this box."""
    boxes = [list(_all_of(operand)) for operand in node.inputs]
    for dim, part in enumerate(box):
        place = whole(node, dim) if len(part) < node.shape[dim] else None
        for operand, there in enumerate((place and operand_places(node, place)) or ()):
            if there and there == whole(node.inputs[operand], there.dim):
                boxes[operand][there.dim] = part
    for dim, part in _cuts(node, box):
        boxes[0][dim] = part
    return list(map(tuple, boxes))


def _cuts(node: Node, box: Box) -> Iterator[tuple[int, range]]:
    """The dimensions along which an operation takes only part of its first operand."""
    settings = node.settings
    if node.op == "slice":
        strides = settings["strides"] or [1] * len(box)
        for dim, (start, stride) in enumerate(zip(settings["start_indices"], strides, strict=True)):
            taken, part = range(start, node.inputs[0].shape[dim], stride), box[dim]
            yield dim, taken[part.start : part.stop : part.step]
    elif node.op == "split":
        start = int(sum(settings["sizes"][: settings["nth"]]))
        yield settings["axis"], range(start, start + node.shape[settings["axis"]])
    elif node.op == "unstack":
        yield settings["axis"], range(settings["nth"], settings["nth"] + 1)
    elif node.op in ("gather", "dynamic_slice"):
        for lookup in lookups(node):
            if ends := extent(lookup.indices):
                low, high = np.clip(ends, 0, lookup.length - 1)
                window = node.inputs[0].shape[lookup.dim] - lookup.length + 1
                yield lookup.dim, range(low, high + window)
