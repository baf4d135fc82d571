"""Which axis each dimension of each site runs along, and which sites form independent units.

A site's density is later tabulated by setting a whole latent array to one value at a time. That
is exact only if each element of the site reads one element of the latent, which is proved here.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from scipy.cluster.hierarchy import DisjointSet

from jaxem.program import graph
from jaxem.program.alignment import arrivals
from jaxem.program.graph import Node
from jaxem.program.jaxprs import derive
from jaxem.program.lookups import clips, fills
from jaxem.program.sites import Site
from jaxem.support.errors import ModelError
from jaxem.support.tables import Axis, Dims, Kind


def latent_axis(node: Node, step: str | None = None) -> Axis:
    """The axis over a latent's values, at its own step of a chain or at another."""
    step = node.settings["step"] if step is None else step
    return Axis(Kind.LATENT, f"{node.name}|{node.settings['scan']}|{step}")


@dataclass(frozen=True, eq=False)
class Placed:
    """A site with its axes named."""

    site: Site
    dims: Dims
    plates: frozenset[Axis]
    """Its own axes, and in long format the axis of the latent that owns its rows."""
    latents: tuple[Node, ...]

    @property
    def own(self) -> Node:
        """The latent that this site samples."""
        return graph.variables(self.site.value, "latent")[0]


@dataclass(frozen=True)
class Link:
    """Long format: entry i of `index` names the element along `parent` that owns row i."""

    child: Axis
    parent: Axis
    index: Node


@dataclass(frozen=True, eq=False)
class Group:
    """Sites that together split into independent units."""

    members: tuple[Placed, ...]
    rows: Axis | None
    units: frozenset[Axis]
    links: tuple[Link, ...]
    sizes: dict[Axis, int]


def _everything(site: Site) -> list[Node]:
    return graph.leaves((site.density, site.value))


def _wide(shape: tuple[int, ...]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size > 1]


def _alias_long_format(sites: list[Site]) -> list[Site]:
    """Replace each `z[item]` by a latent of its own shape that remembers `item`."""
    aliases = {}
    for node in graph.walk(sites):
        if node.op != "gather" or node.inputs[0].op != "latent" or node.inputs[1].reads:
            continue
        latent, index = node.inputs
        picks = list(node.settings["dimension_numbers"].start_index_map)
        one_each = picks == _wide(latent.shape) and len(picks) == 1 and node.size == index.size
        is_plain = not (latent.settings["scan"] or fills(node))
        if one_each and len(_wide(node.shape)) == 1 and is_plain:
            if clips(node):
                index = derive(lambda i, last=latent.size - 1: jnp.clip(i, 0, last), index)
            aliases[node] = graph.alter(latent, (), node.shape, index=index)
    return graph.substitute(sites, aliases)


class _Naming:
    """Gathers the dimensions of sites into axes: by plate, and by the latents that they read."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.same = DisjointSet()
        self.parents: dict[Hashable, tuple[Hashable, Node]] = {}
        self.owners = {
            latent_axis(graph.variables(site.value, "latent")[0]): i
            for i, site in enumerate(sites)
            if site.role == "latent"
        }
        for i, site in enumerate(sites):
            for dim in _wide(site.shape):
                self.same.add((i, dim))
            exempt = self._follow_latents(i, site)
            for dim in set(_wide(site.shape)) - exempt:
                if site.step == "rest" and dim == 0:
                    self._join((i, dim), ("time", site.scan))
                elif site.plates[dim]:
                    self._join((i, dim), ("plate", site.plates[dim], site.shape[dim]))

    def _join(self, left: Hashable, right: Hashable) -> None:
        self.same.add(left)
        self.same.add(right)
        self.same.merge(left, right)

    def _follow_latents(self, i: int, site: Site) -> set[int]:
        """Join the site's dimensions to its latents'. Returns those that leave their plate."""
        exempt = set()
        for latent in graph.variables(_everything(site), "latent"):
            step = latent.settings["step"]
            is_inside = site.step == "rest" and site.scan == latent.settings["scan"]
            if step in ("rest", "previous") and not is_inside:
                raise ModelError(
                    f"Site {site.name!r} reads {latent.name!r} from outside its `scan`. "
                    "Sample it inside the step that it belongs to."
                )
            owner = self.owners[latent_axis(latent, "rest" if step == "previous" else None)]
            for latent_dim in _wide(latent.shape):
                dim = _lined_up(site, latent, latent_dim)
                if "index" in latent.settings:
                    (owner_dim,) = _wide(self.sites[owner].shape)
                    child = "long", latent.settings["index"]
                    self._join((i, dim), child)
                    self.parents[child] = (owner, owner_dim), latent.settings["index"]
                    if site.plates[dim] == self.sites[owner].plates[owner_dim]:
                        exempt.add(dim)
                else:
                    self._join((i, dim), (owner, latent_dim))
                if step == "previous" and latent_dim > 0:
                    self._join_first_step(latent, owner, latent_dim)
        return exempt

    def _join_first_step(self, latent: Node, owner: int, dim: int) -> None:
        first = self.owners[latent_axis(latent, "first")]
        if self.sites[first].shape != self.sites[owner].shape[1:]:
            raise ModelError(
                f"Site {latent.name!r} changes shape after the first step of its `scan`. "
                "Put it in a plate over the sequences."
            )
        self._join((first, dim - 1), (owner, dim))

    def dims(self, i: int) -> list[Any]:
        """A representative for each dimension of a site."""
        site = self.sites[i]
        found = [self.same[i, dim] if size > 1 else None for dim, size in enumerate(site.shape)]
        named = [each for each in found if each is not None]
        owners = [self.parent(each) for each in named if self.parent(each) is not None]
        if len({*named, *owners}) < len(named) + len(owners):
            raise _interacts(site, "a latent")
        return found

    def parent(self, axis: Any) -> Any:
        links = [link for child, link in self.parents.items() if self.same[child] == axis]
        if len({(self.same[parent], index) for parent, index in links}) > 1:
            site = next(self.sites[m[0]] for m in self.same.subset(axis) if isinstance(m[0], int))
            raise _interacts(site, "a latent")
        return self.same[links[0][0]] if links else None


def _lined_up(site: Site, latent: Node, latent_dim: int) -> int:
    readers = [node for node in _everything(site) if latent in node.reads]
    for dim in _wide(site.shape):
        reached = {d for node in readers for source, d in arrivals(node, dim) if source is latent}
        if reached == {latent_dim}:
            return dim
    raise _interacts(site, repr(latent.name))


def _interacts(site: Site, latent: str) -> ModelError:
    return ModelError(
        f"Site {site.name!r} cannot be shown to read {latent} only in its own row: its elements "
        "may depend on several elements of the latent, so the rows interact. Keep the site in the "
        "latent's plate, give its other axes a plate or `to_event`, write long format as "
        "`theta[z[item]]`, and apply solvers or other whole-array functions before indexing."
    )


def lay_out(sites: list[Site]) -> list[Group]:
    """Name the axes of the sites, and split them into groups that share no row."""
    sites = _alias_long_format(sites)
    naming = _Naming(sites)
    dims = [naming.dims(i) for i in range(len(sites))]
    size = {a: n for i, s in enumerate(sites) for a, n in zip(dims[i], s.shape, strict=True) if a}
    plates = [{b for a in each if a for b in (a, naming.parent(a)) if b} for each in dims]
    latents = [graph.variables(_everything(site), "latent") for site in sites]
    time = {a for a in size if any(m[0] == "time" for m in naming.same.subset(a))}
    children = {a for a in size if naming.parent(a)}

    linked = DisjointSet(range(len(sites)))
    for i, read in enumerate(latents):
        for latent in read:
            for step in ("first", "rest") if latent.settings["scan"] else ("",):
                linked.merge(i, naming.owners.get(latent_axis(latent, step), i))
    rows: dict[int, Any] = {}
    for members in sorted(linked.subsets(), key=lambda each: (not latents[min(each)], min(each))):
        candidates = set.intersection(*(plates[i] for i in members)) - time - children
        fitted = {dims[i][d] for i in members for d in _along_parameters(sites[i])}
        taken = set(rows.values())
        ranked = [a for a in size if a in candidates]
        best = max(ranked, key=lambda a: (a in taken, a not in fitted, size[a]), default=None)
        rows |= dict.fromkeys(members, best)

    groups = []
    for root in dict.fromkeys(rows[i] for i in range(len(sites))):
        members = [i for i in range(len(sites)) if rows[i] == root]
        used = [a for a in size if any(a in plates[i] for i in members)]
        kinds = dict.fromkeys(time, Kind.TIME) | dict.fromkeys((root, *children), Kind.ROWS)
        axis = {a: Axis(kinds.get(a, Kind.PLATE), str(list(size).index(a))) for a in used}
        placed = tuple(
            Placed(
                sites[i],
                tuple(axis.get(a) for a in dims[i]),
                frozenset(axis[a] for a in plates[i]),
                tuple(latents[i]),
            )
            for i in members
        )
        links = {
            Link(axis[naming.same[child]], axis[naming.same[parent]], index)
            for child, (parent, index) in naming.parents.items()
            if naming.same[child] in axis
        }
        sizes = {axis[a]: size[a] for a in used}
        sizes |= {latent_axis(z): z.settings["size"] for each in placed for z in each.latents}
        by_child = tuple(sorted(links, key=lambda link: link.child))
        group = Group(placed, axis.get(root), frozenset(), by_child, sizes)
        groups.append(replace(group, units=_units(group)))
    return groups


def _along_parameters(site: Site) -> list[int]:
    return [
        dim
        for dim in _wide(site.shape)
        for node in _everything(site)
        if any(source.op == "param" and d is not None for source, d in arrivals(node, dim))
    ]


def top_member(group: Group) -> Placed:
    return min(group.members, key=lambda member: (len(member.plates), member.site.step == "rest"))


def unit_plates(group: Group) -> set[str]:
    """The names of the plates over a group's rows. One with a single row has no axis."""
    pairs = [set(zip(m.site.plates, m.dims, strict=True)) for m in group.members]
    named = {plate for each in pairs for plate, a in each if plate and a and a.kind == Kind.ROWS}
    single = {plate for plate, axis in set.intersection(*pairs) if plate and axis is None}
    return single if single and (group.rows is None or _is_by_column(group)) else named


def _is_by_column(group: Group) -> bool:
    """Whether what stands for its rows runs along a parameter."""
    return any(m.dims[d] == group.rows for m in group.members for d in _along_parameters(m.site))


def hold_units(groups: list[Group]) -> list[bool]:
    """Which groups hold the independent units, and are not terms that stand beside them."""

    def standing(group: Group) -> int:
        if all(member.site.role == "factor" for member in group.members):
            return 2 * bool(unit_plates(group) and not _is_by_column(group))
        return 2 if group.rows or unit_plates(group) else 1

    best = max(map(standing, groups))
    return [standing(group) == best for group in groups]


def _units(group: Group) -> frozenset[Axis]:
    """The axes whose elements are independent and that weights may vary along."""
    shared = frozenset.intersection(*(member.plates for member in group.members))
    children = {link.child for link in group.links}
    shared = frozenset(a for a in shared if a.kind != Kind.TIME and a not in children)
    top = top_member(group)
    if any(member.latents for member in group.members):
        return shared
    weighted = () if top.site.scale is None else _wide(top.site.scale.shape)
    return shared & {group.rows, *(top.dims[dim] for dim in weighted)}
