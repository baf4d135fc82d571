"""The objective over free parameters: its scale in each coordinate, and gradient ascent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.compare import thresholds
from jaxem.compare.program import describe
from jaxem.compare.record import CannotCheck


class Peak(NamedTuple):
    value: float
    free: np.ndarray


class Surface:
    """A function to maximise. Units come from the function itself, so none are assumed."""

    def __init__(
        self,
        objective: Callable[[jax.Array], jax.Array],
        start: np.ndarray,
        longest_steps: Any = np.inf,
    ):
        self._longest_steps = longest_steps
        # NaN padding (0 times NaN) and a `while_loop` defeat only reverse mode, and a
        # `custom_vjp` only forward mode.
        modes = {
            False: jax.value_and_grad(objective),
            True: lambda free: (objective(free), jax.jacfwd(objective)(free)),
        }
        causes = []
        for forward_mode, evaluate in modes.items():
            self.forward_mode, self._evaluate = forward_mode, jax.jit(evaluate)
            try:
                if np.isfinite(self(start)[1]).all():
                    return
            except (TypeError, ValueError, NotImplementedError) as error:
                causes.append(f" ({describe(error)})")
        raise CannotCheck(
            f"the objective has no finite gradient at EM's parameters{''.join(causes[:1])}"
        )

    def __call__(self, free: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._evaluate(free)
        return float(value), np.asarray(gradient)

    def reach(
        self, free: np.ndarray, index: int, change: float, halvings: int = thresholds.STEP_HALVINGS
    ) -> float:
        """The shortest signed move of one coordinate that changes the value so much, or inf."""
        level, unit = self(free)[0], np.arange(len(free)) == index
        low, high, found = -thresholds.MAX_LOG2_MOVE, thresholds.MAX_LOG2_MOVE, np.inf
        for _ in range(halvings):
            middle = (low + high) / 2
            for move in (2**middle, -(2**middle)):
                if not abs(self(free + move * unit)[0] - level) < change:
                    high, found = middle, move
                    break
            else:
                low = middle
        return found

    def steps(self, free: np.ndarray) -> np.ndarray:
        """About one standard error in each coordinate, with the others held; 1 if it is idle."""
        steps = np.abs([self.reach(free, i, thresholds.STEP_CHANGE) for i in range(len(free))])
        return np.minimum(np.where(np.isfinite(steps), steps, 1.0), self._longest_steps)

    def inside(self, free: np.ndarray) -> np.ndarray:
        """Bring coordinates that have run off to a boundary back to where they matter."""
        level, moved = self(free)[0], free.copy()
        for index in np.flatnonzero(abs(free) > thresholds.RUN_OFF).tolist():
            move = self.reach(free, index, thresholds.STEP_CHANGE, thresholds.FINE_HALVINGS)
            if np.isfinite(move) and move * free[index] < 0:
                outward = free - move * (np.arange(len(free)) == index)
                if not abs(self(outward)[0] - level) > thresholds.FLAT_CHANGE:
                    moved[index] += move
        return moved if np.isfinite(self(moved)[0]) else free

    def slope(self, free: np.ndarray, steps: np.ndarray) -> float:
        return float(abs(self(free)[1] * steps).max())

    def climb(self, start: np.ndarray, steps: np.ndarray) -> Peak:
        """L-BFGS from `start`, in units of `steps`."""
        from scipy.optimize import minimize

        best = Peak(-np.inf, start)

        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            value, gradient = self(free := start + steps * x)
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                # A finite wall makes the line search back off; an infinite one ends it.
                return (1 + abs(best.value) - best.value if best.value > -np.inf else 0.0), 0 * x
            if value > best.value:
                best = Peak(value, free)
            return -value, -gradient * steps

        minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=thresholds.LBFGS)
        return best

    def settle(self, peak: Peak) -> Peak | None:
        """Finish a climb in the units of where it ended. None if there is no maximum there.

        A component that collapses onto a few points raises the objective without end.
        """
        for _ in range(thresholds.SETTLING_ROUNDS):
            steps = self.steps(peak.free)
            if self.slope(peak.free, steps) < thresholds.SETTLED_SLOPE:
                return peak
            peak = self.climb(peak.free, steps)
        return None

    def marginal_errors(self, free: np.ndarray, steps: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Standard errors of the coordinates `among` when all of them vary, flat lines aside."""
        moves, width = thresholds.DIFFERENCE * np.diag(steps)[among], 2 * thresholds.DIFFERENCE
        rows = [(self(free - move)[1] - self(free + move)[1]) * steps / width for move in moves]
        information = np.nan_to_num(np.reshape(rows, (-1, len(free)))[:, among])
        values, vectors = np.linalg.eigh((information + information.T) / 2)
        curved = values > thresholds.MIN_CURVATURE
        return np.sqrt((vectors[:, curved] ** 2 / values[curved]).sum(1)) * steps[among]
