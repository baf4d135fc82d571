"""Parameters as one unconstrained vector."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from jaxem.compare.record import Arrays, CannotCheck, Record
from jaxem.compare.supports import elementary
from jaxem.compare.thresholds import EDGE, INTERIOR, LONGEST_TURN, TIE_BREAK

_BOUNDED = (
    constraints.interval,
    type(constraints.circular),
    type(constraints.simplex),
    type(constraints.corr_cholesky),
    type(constraints.corr_matrix),
    type(constraints.l1_ball),
)


class _Bijection:
    """NumPyro's own map onto a constraint."""

    def __init__(self, constraint: Any, shape: tuple[int, ...]):
        self.transform = biject_to(constraint)
        self.shape = self.transform.inverse_shape(shape)
        self.size = int(np.prod(self.shape))

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        value = self.transform(free := free.reshape(self.shape))
        return value, jnp.sum(self.transform.log_abs_det_jacobian(free, value))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return self.transform.inv(value).ravel()


class _Simplex:
    """Log ratios to each row's largest fitted entry, leaving out structural zeros."""

    def __init__(self, fitted: np.ndarray, allowed: np.ndarray):
        self.allowed = allowed
        self.pivot = np.arange(fitted.shape[-1]) == fitted.argmax(-1)[..., None]
        self.free = np.nonzero(allowed & ~self.pivot)
        self.size = len(self.free[0])

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.where(self.allowed, 0.0, -jnp.inf).at[self.free].set(free)
        logs = jnp.where(self.allowed, jax.nn.log_softmax(logits), 0.0)
        return jnp.where(self.allowed, jnp.exp(logs), 0.0), logs.sum()

    def unconstrain(self, value: jax.Array) -> jax.Array:
        logs = jnp.log(jnp.maximum(value, np.exp(-EDGE)))
        return (logs - (logs * self.pivot).sum(-1, keepdims=True))[self.free]


class _Angles:
    """The real line wound around the circle, so that no angle lies on an edge."""

    def __init__(self, fitted: np.ndarray):
        self.shape, self.size = fitted.shape, fitted.size
        angles = np.sort(fitted, axis=None)
        gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        self.middle = angles[gaps.argmax()] + gaps.max() / 2 + np.pi  # opposite the widest gap

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _wound(free.reshape(self.shape), 0.0), jnp.zeros(())

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return _wound(value, self.middle).ravel()


def _wound(angle: Any, centre: Any) -> Any:
    """The same angle, within half a turn of `centre`."""
    return centre + (angle - centre + np.pi) % (2 * np.pi) - np.pi


def _narrowed(declared: Any, bounds: tuple[np.ndarray, np.ndarray] | None) -> Any:
    """The constraint that these bounds make, if they make one; otherwise the declared one."""
    if bounds is None or not (bounds[0] < bounds[1]).all():
        return declared
    low, high = bounds
    if np.isfinite(low).all() and np.isfinite(high).all():
        return constraints.interval(low, high)
    if np.isfinite(low).all() and np.isinf(high).all():
        return constraints.greater_than(low)
    if np.isinf(low).all() and np.isfinite(high).all():
        return constraints.less_than(high)
    return declared


class Space:
    """Maps between a dict of constrained parameters and a free vector."""

    def __init__(self, outline: Record, fitted: Arrays):
        self._constraints = outline.constraints
        self._maps: dict[str, _Bijection | _Simplex | _Angles] = {}
        self._zeros: Arrays = {}
        self.priors: dict[str, str] = {}  # "own", "flat" or "normal"
        for name in (name for name in fitted if name in outline.constraints):
            base = _narrowed(elementary(outline.constraints[name]), outline.bounds.get(name))
            value = fitted[name]
            if isinstance(base, type(constraints.simplex)):
                self._zeros[name] = np.broadcast_to(outline.declared.get(name, 1) == 0, value.shape)
                self._maps[name] = _Simplex(value, ~self._zeros[name])
            elif isinstance(base, type(constraints.circular)):
                self._maps[name] = _Angles(value)
            else:
                try:
                    self._maps[name] = _Bijection(base, value.shape)
                except NotImplementedError:
                    raise CannotCheck(f"NumPyro cannot unconstrain site '{name}'") from None
            weak = "flat" if isinstance(base, _BOUNDED) else "normal"
            self.priors[name] = "own" if name in outline.log_probs else weak
        sizes = [part.size for part in self._maps.values()]
        self._ends = np.cumsum(sizes)
        self.size = sum(sizes)
        self.is_normal = np.repeat(np.array(list(self.priors.values()), str), sizes) == "normal"
        self._angles = {name: x for name, x in self._maps.items() if isinstance(x, _Angles)}
        longest = [LONGEST_TURN if name in self._angles else np.inf for name in self._maps]
        self.longest_steps = np.repeat(longest, sizes)
        self._unconstrain = jax.jit(
            lambda params: [part.unconstrain(params[name]) for name, part in self._maps.items()]
        )
        self._constrain = jax.jit(lambda free: self.with_jacobian(free)[0])

    def with_jacobian(self, free: jax.Array) -> tuple[Arrays, jax.Array]:
        """The parameters, and the log Jacobian of those whose prior is on the constrained scale."""
        params, log_jacobian = {}, jnp.zeros(())
        for (name, part), end in zip(self._maps.items(), self._ends, strict=True):
            params[name], term = part.constrain(free[end - part.size : end])
            if self.priors[name] != "normal":
                log_jacobian += term
        return params, log_jacobian

    def numpyro_jacobian(self, params: Arrays) -> jax.Array:
        """The log Jacobian of NumPyro's own bijections, over the sites that have a prior."""
        total = jnp.zeros(())
        for name in (name for name, prior in self.priors.items() if prior == "own"):
            support, value = elementary(self._constraints[name]), params[name]
            if isinstance(support, type(constraints.simplex)):  # Undoing the sticks loses digits.
                total += jnp.log(value).sum()
            else:
                transform = biject_to(support)
                total += jnp.sum(transform.log_abs_det_jacobian(transform.inv(value), value))
        return total

    def wound(self, params: Arrays, centres: Arrays | None = None) -> Arrays:
        """These parameters, or stacks of them, with each angle within half a turn of its centre.

        By default the circle is cut far from all of a site's fitted angles.
        """
        centres = centres or {name: part.middle for name, part in self._angles.items()}
        return {n: _wound(x, centres[n]) if n in self._angles else x for n, x in params.items()}

    def constrain(self, free: np.ndarray) -> Arrays:
        params = jax.device_get(self._constrain(free))
        return {name: params[name] for name in self._maps}

    def unconstrain(self, params: Arrays) -> np.ndarray:
        free = np.concatenate([np.zeros(0), *jax.device_get(self._unconstrain(params))])
        return np.where(np.isinf(free), np.sign(free) * EDGE, free)

    def contains(self, params: Arrays) -> jax.Array:
        """Whether every constraint and structural zero holds."""
        checks = [self._constraints[name](params[name]).all() for name in self._maps]
        checks += [((params[name] == 0) | ~zeros).all() for name, zeros in self._zeros.items()]
        return jnp.array(checks).all()

    def nearby(self, params: Arrays, rng: np.random.Generator) -> Arrays:
        """A point with no ties or zeros, found without knowing the parameters' units."""
        free = self.unconstrain(params)
        free = np.where(self.is_normal, free, free.clip(-INTERIOR, INTERIOR))
        size = np.where(self.is_normal & (free != 0), np.minimum(abs(free), 1), 1)
        return self.constrain(free + TIE_BREAK * size * rng.normal(size=self.size))
