"""Variable elimination over plates: messages go up to the likelihood, posteriors come back down."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxem.estep import markov
from jaxem.estep.choice import Choice
from jaxem.estep.markov import Moves
from jaxem.estep.scaled import scaled
from jaxem.estep.schedule import Schedule, Step
from jaxem.support.tables import Axis, Kind, Sizes, Table, combine, keep, total, union
from jaxem.terms.base import KEY


class Potential(NamedTuple):
    """A log factor. Where a latent is masked it is `uniform`, so that summing it out adds 0.

    Where it is `exposed`, that is masked but read, each of its values has weight 1 instead.
    """

    table: Table
    present: Table | None = None
    uniform: float = 0.0
    exposed: Table | None = None
    key: Table | None = None
    """For a table along `KEY`, the entry that applies to each element."""

    @property
    def absent(self) -> Table:
        return (
            keep(self.exposed, Table.of(0.0), self.uniform)
            if self.exposed
            else Table.of(self.uniform)
        )

    @property
    def dense(self) -> Table:
        table = self.table.take(KEY, self.key) if self.key else self.table
        return combine(jnp.where, self.present, table, self.absent) if self.present else table

    def share(self, posterior: Table) -> Table:
        own = keep(self.present, posterior)
        if self.key is None or KEY in own.axes:
            return own.sum_to(self.table.axes)
        own = own.sum_to([*self.table.axes, *self.key.axes])
        return own.add_at(KEY, self.table.sizes[KEY], self.key)


class Inference(NamedTuple):
    log_likelihood: Table
    """Of each unit."""
    responsibilities: list[Table]
    """For each potential, the weighted posterior of its latents, summed to its table's axes."""
    marginals: dict[Axis, Table]
    trusted: Any


Down = Callable[[Table], tuple[list[Table], Table]]
"""From the posterior of a message's latents to each input's share, and the joint posterior."""


@dataclass(frozen=True)
class Plates:
    sizes: Sizes
    links: Sequence[tuple[Axis, Axis, Table]]
    """Each long-format axis, the axis that owns its rows, and the owner of each row."""

    def physical(self, plates: Collection[Axis]) -> list[Axis]:
        """A table along long-format rows has no separate axis for their owners."""
        return [a for a in plates if not any(p == a and c in plates for c, p, _ in self.links)]

    def up(self, table: Table, plates: Collection[Axis]) -> Table:
        """Sum out every other plate."""
        for child, parent, index in self.links:
            if child in table.axes and child not in plates:
                table = table.add_at(parent, self.sizes[parent], index)
        return table.sum_to(
            [*plates, *(a for a in table.axes if a.kind in (Kind.LATENT, Kind.KEY))]
        )

    def down(self, posterior: Table, axes: Collection[Axis]) -> Table:
        for child, parent, index in self.links:
            if child in axes:
                posterior = posterior.take(parent, index)
        return posterior.spread(axes, self.sizes)


def eliminate(
    schedule: Schedule,
    potentials: list[Potential],
    weight: Table,
    plates: Plates,
    choice: Choice,
    fast: bool = False,
    seeds: Mapping[Axis, Table] | None = None,
) -> Inference:
    """Exact inference for a block of units.

    `weight` runs along the units. `seeds` are further log factors, each on one latent.
    """
    tables = [
        p._replace(table=plates.up(p.table, span.plates))
        for p, span in zip(potentials, schedule.spans, strict=True)
    ]
    ways_down: list[tuple[Down, tuple[Axis, ...]]] = []
    trusted: Any = True
    for i, step in enumerate(schedule.steps):
        inputs = [tables[j] for j in step.inputs]
        inputs += [Potential(seeds[axis]) for axis in step.latents if seeds and axis in seeds]
        if step.chain:
            mask = None if step.chain.mask_of is None else tables[step.chain.mask_of].present
            message, down, exact = _chain(step, inputs, mask, plates, choice.fold_in(i), fast)
            trusted &= exact
            if fast and mask:  # the fast kernel skips masked steps, so nothing may read them
                for exposed in (p.exposed for p in potentials if p.exposed):
                    trusted &= ~exposed.values.any()
        else:
            message, down = _single(step, inputs, plates, choice.fold_in(i))
        ways_down.append((down, message.axes))
        tables.append(Potential(plates.up(message, step.result.plates)))

    consumed = {j for step in schedule.steps for j in step.inputs}
    roots = [j for j in range(len(tables)) if j not in consumed]
    shares = {j: tables[j].share(weight) for j in roots}
    marginals: dict[Axis, Table] = {}
    for i, step in reversed(list(enumerate(schedule.steps))):
        down, axes = ways_down[i]
        parts, posterior = down(plates.down(shares[len(potentials) + i], axes))
        shares.update(zip(step.inputs, parts, strict=False))
        marginals |= {axis: posterior.sum_to([axis, *step.joint.plates]) for axis in step.latents}
    responsibilities = [plates.down(shares[j], p.table.axes) for j, p in enumerate(potentials)]
    log_likelihood = total(tables[j].dense for j in roots).spread(weight.axes, plates.sizes)
    return Inference(log_likelihood, responsibilities, marginals, trusted)


def _single(
    step: Step, inputs: list[Potential], plates: Plates, choice: Choice
) -> tuple[Table, Down]:
    others = sorted({*step.joint.latents, *plates.physical(step.joint.plates)} - set(step.latents))
    dims = (*step.latents, *others)
    message, conditional = choice(total(p.dense for p in inputs).full(dims, plates.sizes), 0)

    def down(above: Table) -> tuple[list[Table], Table]:
        posterior = Table.of(conditional, dims) * above
        return [p.share(posterior) for p in inputs], posterior

    return Table.of(message, others), down


def _chain(
    step: Step,
    inputs: list[Potential],
    mask: Table | None,
    plates: Plates,
    choice: Choice,
    fast: bool,
) -> tuple[Table, Down, Any]:
    """Flatten the joint state and everything that the chain is repeated over, for `markov`."""
    chain = step.chain
    assert chain is not None
    sizes, time, state = {chain.time: 1, **plates.sizes}, chain.time, step.latents
    batch = tuple(
        sorted({*step.joint.latents, *step.joint.plates} - {time, *state, *chain.previous})
    )
    is_move = [bool(set(chain.previous) & set(p.table.axes)) for p in inputs]
    # The kernels mask the moves themselves, which spares a table of every move at every step.
    masked = [p for p, moves in zip(inputs, is_move, strict=True) if moves and p.present]
    skips = fast and choice.mode == "sum"
    inputs = [
        p._replace(present=None) if mask and moves else p
        for p, moves in zip(inputs, is_move, strict=True)
    ]
    first, *others = [p for p, moves in zip(inputs, is_move, strict=True) if moves] or [
        Potential(Table.of(0.0))
    ]
    # They also choose among a few matrices, if each chain has the same to choose from.
    key = None if others or first.present or set(batch) & set(first.table.axes) else first.key
    moves = first.table if key else total(p.dense for p in (first, *others))
    sizes |= moves.sizes
    emission = total(p.dense for p, moves in zip(inputs, is_move, strict=True) if not moves)
    if mask and not skips:
        emission += keep(mask.map(jnp.logical_not), total(p.absent for p in masked))

    def flat(table: Table, *groups: tuple[Axis, ...]) -> Any:
        values = table.full([axis for group in groups for axis in group], sizes)
        return values.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    def named(values: Any, *groups: tuple[Axis, ...]) -> Table:
        axes = [axis for group in groups for axis in group]
        return Table.of(values.reshape([sizes[axis] for axis in axes]), axes)

    spans = (
        (KEY,) if key else (time,) * (time in moves.axes),
        chain.previous,
        state,
        batch * bool(set(batch) & set(union(moves))),
    )
    arrays = (
        Moves(flat(moves, *spans), flat(key, (time,), batch) if key else None),
        flat(emission, (time,), state, batch),
    )
    present = flat(mask, (time,), batch) if mask else None
    trusted: Any = True
    if choice.mode == "filter":
        outer = math.prod(sizes[axis] for axis in batch if axis.kind == Kind.LATENT)
        message, forward = markov.filtered(*arrays, present, outer)
    elif skips:
        message, forward, trusted = scaled(*arrays, flat(mask or Table.of(True), (time,), batch))
    else:
        message, forward = markov.in_logs(*arrays, present, choice)

    def down(above: Table) -> tuple[list[Table], Table]:
        states, pairs = forward(flat(above, chain.first, batch))
        posterior, paired = named(states, (time,), state, batch), named(pairs, *spans)
        parts = [
            p.share(paired if moves else posterior)
            for p, moves in zip(inputs, is_move, strict=True)
        ]
        if mask and skips:
            posterior = combine(jnp.where, mask, posterior, posterior.reduce(jnp.mean, state))
        return parts, posterior

    return named(message, chain.first, batch), down, trusted
