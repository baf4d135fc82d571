"""The objective around a fit: its units, its symmetries, and where else a maximum could lie."""

from collections.abc import Callable

import jax
import numpy as np

from jaxem.checking.relabel import find_symmetries
from jaxem.compare.density import Density
from jaxem.compare.record import Arrays
from jaxem.compare.space import Space
from jaxem.compare.surface import Surface
from jaxem.compare.thresholds import JOINT_ERRORS, MAX_RETREATS, POSTERIOR_STEPS


class Terrain:
    """What starts and weak priors are made from. All vectors are free parameters.

    The surface is that of `objective`, which may add a Jacobian to the posterior's `density`.
    `within_space` is the same objective, but NaN outside the constraints.

    Attributes:
        fitted: the fit.
        origin: the same, pulled in from any boundary.
        steps: about a standard error in each coordinate there.
        centre, spread: the plausible region, whichever labels the components have.
    """

    def __init__(
        self,
        density: Density,
        objective: Callable[[Arrays], jax.Array],
        space: Space,
        params: Arrays,
        within_space: Callable[[Arrays], float],
        rng: np.random.Generator,
    ):
        self.density, self.space, self._rng = density, space, rng
        self.fitted = space.unconstrain(params)
        self.surface = Surface(
            lambda free: objective(space.with_jacobian(free)[0]), self.fitted, space.longest_steps
        )
        self.origin = self.surface.inside(self.fitted)
        self.steps = self.surface.steps(self.origin)
        self.symmetries = find_symmetries(within_space, space.constrain(self.near()))
        inner = space.constrain(self.origin)
        copies = [
            space.unconstrain(symmetry.permute(inner, np.roll(symmetry.labels, shift)))
            for symmetry in self.symmetries
            for shift in range(len(symmetry.labels))
        ] or [self.origin]
        self.centre = np.mean(copies, axis=0)
        self.spread = np.hypot(np.std(copies, axis=0), self._after_one_observation())

    def near(self, num_steps: float = POSTERIOR_STEPS) -> np.ndarray:
        """A random point about so many steps from the origin, with a finite density."""
        for size in num_steps * 0.5 ** np.arange(MAX_RETREATS):
            free = self.origin + size * self.steps * self._rng.normal(size=self.space.size)
            if np.isfinite(self.surface(free)[0]):
                return free
        return self.origin

    def far(self) -> np.ndarray:
        """A random point of the plausible region."""
        return self.centre + self.spread * self._rng.normal(size=self.space.size)

    def _after_one_observation(self) -> np.ndarray:
        """How uncertain each coordinate would be with a single observation."""
        count, is_normal = self.density.num_observations, self.space.is_normal
        # Where the surface is no parabola, extrapolating one overshoots.
        limits = [self.surface.reach(self.origin, i, count / 2) for i in range(self.space.size)]
        spread = np.minimum(self.steps * np.sqrt(count), np.abs(limits))
        # Correlated coefficients are far less certain together than one at a time.
        together = self.surface.marginal_errors(self.origin, self.steps, is_normal)
        spread[is_normal] = np.maximum(spread[is_normal], JOINT_ERRORS * together)
        return spread
