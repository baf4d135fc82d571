"""Operations that hold programs of their own: loops, solves, and calls with a derivative rule.

Their programs are graphs too, so they can be compared, and cut to one row like any other.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxem.program import graph
from jaxem.program.graph import Node, is_real

OUTPUT, CONDITION = -1, -2
"""Where a body's result goes, if it is not the next value of an operand."""


@dataclass(frozen=True)
class Body:
    """A function as a graph. Argument i stands for operand i, modulo the number of operands."""

    arguments: tuple[Node, ...]
    results: tuple[Node, ...]

    def __call__(self, *values: Any) -> list[Any]:
        return graph.evaluate(list(self.results), dict(zip(self.arguments, values, strict=True)))

    @staticmethod
    def of(arguments: Sequence[Node], results: Sequence[Node]) -> "Body":
        """These results, as a function of these arguments in this order."""
        fresh = graph.placeholders(arguments)
        renamed = graph.substitute(tuple(results), dict(zip(arguments, fresh, strict=True)))
        return Body(tuple(fresh), renamed)


@dataclass(frozen=True)
class Nested:
    bodies: tuple[Body, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        """For each result of a body, the operand whose shape and place it takes, or OUTPUT."""
        return (self.output,)

    @property
    def output(self) -> int:
        """The target that the operation returns."""
        return OUTPUT

    def is_stacked(self, target: int) -> bool:
        """Whether an operand or the output has a first axis that the bodies do not see."""
        return False

    def rebuilt(self, change: Callable[[Body], Body]) -> Self:
        return replace(self, bodies=tuple(map(change, self.bodies)))

    def __call__(self, *operands: Any) -> Any:
        raise NotImplementedError

    def node(self, like: Any, operands: Sequence[Node]) -> Node:
        return graph.node("nested", like.shape, like.dtype, operands, _apply, call=self)


def _apply(*operands: Any, call: Nested) -> Any:
    return call(*operands)


@dataclass(frozen=True)
class Scan(Nested):
    """Its operands are the carries, then the series, then what all steps share.

    It returns the stack of the body's last result if that is no carry, and else the first carry.
    """

    carries: int
    series: int
    length: int
    reverse: bool

    @property
    def targets(self) -> tuple[int, ...]:
        return (*range(self.carries), OUTPUT)[: len(self.bodies[0].results)]

    @property
    def output(self) -> int:
        return OUTPUT if OUTPUT in self.targets else 0

    def is_stacked(self, target: int) -> bool:
        return target == OUTPUT or self.carries <= target < self.carries + self.series

    def __call__(self, *operands: Any) -> Any:
        count, end = self.carries, self.carries + self.series

        def step(carry: list[Any], current: Any) -> tuple[list[Any], list[Any]]:
            results = self.bodies[0](*carry, *current, *operands[end:])
            return results[:count], results[count:]

        start, series = list(operands[:count]), operands[count:end]
        last, stacked = lax.scan(step, start, series, self.length, self.reverse)
        return (stacked or last)[0]


@dataclass(frozen=True)
class While(Nested):
    """Its operands are the carries, then what all steps share. It returns the first carry.

    The body's last result says whether to go on; under `vmap`, for each member of the batch.
    """

    @property
    def targets(self) -> tuple[int, ...]:
        return (*range(len(self.bodies[0].results) - 1), CONDITION)

    @property
    def output(self) -> int:
        return 0

    def _run(self, *operands: Any) -> Any:
        count = len(self.targets) - 1

        def step(carry: list[Any]) -> list[Any]:
            *new, going = self.bodies[0](*carry, *operands[count:])
            return [
                jnp.where(going.reshape(going.shape + (1,) * (a.ndim - going.ndim)), a, b)
                for a, b in zip(new, carry, strict=True)
            ]

        def goes_on(carry: list[Any]) -> Any:
            return self.bodies[0](*carry, *operands[count:])[-1].any()

        return lax.while_loop(goes_on, step, list(operands[:count]))[0]

    def __call__(self, *operands: Any) -> Any:
        """JAX cannot reverse such a loop, so its slope is a product with the forward Jacobian."""
        if not is_real(self.bodies[0].results[0]):
            return self._run(*operands)
        loop = jax.custom_jvp(lambda *values: self._run(*values))

        def slope(values: Any, tangents: Any) -> tuple[Any, Any]:
            moving = [i for i, each in enumerate(tangents) if type(each) is not SymbolicZero]
            jacobians = jax.jacfwd(self._run, moving)(*values)
            parts = (
                jnp.tensordot(jacobian, tangents[i], jnp.ndim(values[i]))
                for i, jacobian in zip(moving, jacobians, strict=True)
            )
            result = loop(*values)
            return result, sum(parts, jnp.zeros_like(result))

        loop.defjvp(slope, symbolic_zeros=True)
        return loop(*operands)


@dataclass(frozen=True)
class Solve(Nested):
    """A linear system in the last operand. Its bodies multiply, solve, and solve the transpose."""

    @property
    def output(self) -> int:
        return len(self.bodies[0].arguments) - 1

    def __call__(self, *operands: Any) -> Any:
        multiply, *solvers = (
            lambda *given, body=body: body(*operands[:-1], given[-1])[0] for body in self.bodies
        )
        return lax.custom_linear_solve(multiply, operands[-1], *solvers)


@dataclass(frozen=True)
class Custom(Nested):
    """A function with its own derivative rule.

    The second body is the rule, from operands and their tangents, with the function's calls to
    itself inlined. That keeps it finite, so it serves to compare rules and to prove things of them.
    """

    rule: Callable[[], Body] = field(compare=False)
    """Traces the rule with those calls kept, so that higher derivatives follow it too."""

    def rebuilt(self, change: Callable[[Body], Body]) -> Self:
        return replace(super().rebuilt(change), rule=functools.cache(lambda: change(self.rule())))

    def __call__(self, *operands: Any) -> Any:
        function = jax.custom_jvp(lambda *values: self.bodies[0](*values)[0])

        @function.defjvp
        def _(values: Any, tangents: Any) -> tuple[Any, Any]:
            real = (t if is_real(v) else v for v, t in zip(values, tangents, strict=True))
            return function(*values), self.rule()(*values, *real)[0]

        return function(*map(jnp.asarray, operands))
