"""The result of a fit, and what can be asked of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxem.passes import queries
from jaxem.passes.call import Call
from jaxem.passes.impute import impute, missing_counts, require_indices_in_range
from jaxem.passes.problem import Problem
from jaxem.reporting import diagnosis
from jaxem.reporting.impossible import require_possible
from jaxem.reporting.infinite import infinite_estimates
from jaxem.reporting.summary import summary
from jaxem.solve import information
from jaxem.solve.counting import count_parameters, require_known
from jaxem.solve.findings import Starts
from jaxem.solve.solution import Solution, solve_reweighted, standing
from jaxem.solve.starts import as_declared, given_values
from jaxem.solve.status import Status
from jaxem.support.arrays import (
    float_type,
    is_traced,
    precision,
    read_only,
    result,
    under_transform,
)
from jaxem.support.errors import DataError, ModelError
from jaxem.support.frames import Columns
from jaxem.support.steering import xp
from jaxem.support.thresholds import MOST_SUMMARISED


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Parameters together with a model and its data. It is a pytree.

    Attributes:
        params: constrained values by site name.
        log_likelihood: log p(data | params), with all constants and no prior.
        objective: the log-likelihood plus the log prior.
        history: the objective at the start and after each step. Under a transformation it has
            `max_steps + 1` entries, the last value repeated.
        num_steps: the steps taken from the winning start.
        num_passes: the E-steps spent on the winning start, rejected ones included.
        starts: each start's first objectives, its final one, and whether it was sound; and how
            many agree with the fit.
        em: the `EM` that made it.
    """

    params: dict[str, Any]
    log_likelihood: Any
    objective: Any
    history: Any
    num_steps: Any
    num_passes: Any
    starts: Starts
    _code: Any
    _call: Call
    em: Any
    _message: str | None = None

    @staticmethod
    def of(em: Any, call: Call, problem: Problem, solution: Solution, message: str | None) -> "Fit":
        if not under_transform():
            solution = solution._replace(history=solution.history[: int(solution.num_steps) + 1])
        params, *rest = result(solution[:-1])
        return Fit(as_declared(problem, params), *rest, call, em, message)  # type: ignore[call-arg]

    @staticmethod
    def at(
        em: Any, params: Mapping[str, Any], args: Any, kwargs: Any, columns: Columns = ()
    ) -> "Fit":
        with precision(em.dtype):
            call = Call.of(em._model, args, kwargs, columns)
            problem, declared, _ = call.bound()
            absent = [
                n
                for n, u in problem.plan.updates.items()
                if n not in params and u.method != "unused"
            ]
            if absent:
                raise ModelError(f"No value was given for {', '.join(map(repr, absent))}.")
            solution = standing(problem, given_values(problem, declared, params))
        return Fit.of(
            em, call, problem, solution, "Evaluated at the given parameters, with no steps."
        )

    @property
    def model(self) -> Callable[..., Any]:
        return self._call.model.function

    @property
    def args(self) -> tuple[Any, ...]:
        """The model's positional arguments, as clean arrays."""
        return self._call.arguments[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call.arguments[1]

    @property
    def status(self) -> Any:
        """A `Status`; for a traced or batched fit, an integer array of its values."""
        return (
            self._code if is_traced(self._code) or np.ndim(self._code) else Status(int(self._code))
        )

    @property
    def converged(self) -> Any:
        return self.status == Status.CONVERGED

    @property
    def message(self) -> str:
        """Why it stopped, in words, and which estimates are at infinity."""
        return (self._message or diagnosis.REASONS[self.status]) + self._on_infinity

    @cached_property
    def _on_infinity(self) -> str:
        """Worked out on request, since it needs code that a fit does not compile."""
        if under_transform() or not (self.converged and self.num_steps and self._call.skeleton):
            return ""
        with precision(self.em.dtype):
            sentence = infinite_estimates(*self._point(needs_rows=False))
        if sentence and not self._call.has_rows:
            sentence += " This is judged on the largest batch."
        return sentence and f" {sentence}"

    @property
    def _outcome(self) -> Any:
        """The status, except that exactly `max_steps` steps are no failure."""
        is_excused = (self.em.tol == 0) & (self.status == Status.OUT_OF_STEPS)
        return self.status * (1 - is_excused)

    def _point(self, needs_rows: bool = True) -> tuple[Problem, Any]:
        """The problem and the parameters as the engine holds them, in the precision in force."""
        problem, declared, _ = self._call.bound(needs_rows)
        return problem, given_values(problem, declared, self.params, check=False)

    def _ask(self, question: Callable[..., Any], *more: Any, needs_rows: bool = True) -> Any:
        if np.ndim(self._code):
            raise ValueError(
                "This is a batch of fits. Use `jax.vmap`, or index it with `jax.tree.map`."
            )
        with precision(self.em.dtype):
            answer = question(*self._point(needs_rows), *more)
        return result(answer)

    def _ask_of_latents(self, question: Callable[..., Any], *more: Any) -> Any:
        def ask(problem: Problem, params: Any) -> Any:
            if not under_transform() and not self.log_likelihood > -np.inf:
                require_possible(problem, params, "under these parameters")
            return question(problem, params, *more)

        return self._ask(ask)

    def _plan(self) -> Any:
        with precision(self.em.dtype):
            return self._call.bound(needs_rows=False).problem.plan

    @property
    def latent_sites(self) -> list[str]:
        """The names that `posterior` takes."""
        return list(queries.latent_sites(self._plan()))

    def posterior(self, site: str, *, filtered: bool = False) -> Any:
        """Marginal probabilities, of shape `(*site's shape, K)`; in a `scan`, time comes first.

        With `filtered`, each step uses only the data up to that step.
        """
        if site not in self.latent_sites:
            raise ModelError(
                f"{site!r} is not a discrete latent. The model has {self.latent_sites}."
            )
        return self._ask_of_latents(queries.posterior, site, filtered)

    def decode(self) -> dict[str, Any]:
        """The jointly most probable value of every latent: on a chain, the Viterbi path."""
        return self._ask_of_latents(queries.assignment, None)

    def sample_latents(self, key: jax.Array) -> dict[str, Any]:
        """One joint draw of every latent from its posterior."""
        return self._ask_of_latents(queries.assignment, key)

    def impute(self, site: str) -> Any:
        """The site's data with each gap filled: by its posterior mean, or most probable level."""

        def fill(problem: Problem, params: Any) -> Any:
            constants = self._call.bound().constants
            require_indices_in_range(problem.plan, site, constants)
            filled, finite = impute(
                problem, params, site, tuple(constants), list(constants.values())
            )
            if not is_traced(finite) and not finite:
                raise DataError(
                    f"Site {site!r} has a gap with no finite posterior mean: its distribution has "
                    "no mean, or a covariate of that row is missing or makes an argument invalid."
                )
            return filled

        return self._ask_of_latents(fill)

    def pointwise_log_likelihood(self) -> Any:
        """One value for each independent unit, before its weight."""
        return self._ask(queries.pointwise)

    def unit_weights(self) -> Any:
        """The frequency weight of each independent unit."""
        return self._ask(lambda problem, _: queries.unit_weights(problem))

    def _resampled_units(self) -> np.ndarray:
        """Which units the bootstrap draws. A term outside the units' plate is held fixed."""
        with precision(self.em.dtype):
            return queries.resampled_units(self._call.bound().problem)

    def _require_unchanged(self) -> None:
        self._call.require_unchanged()

    def with_data(self, /, *args: Any, **kwargs: Any) -> "Fit":
        """The same parameters on other data. A frame's columns are matched by name."""
        moved = Fit.at(self.em, self.params, args, kwargs, self._call.columns)
        return replace(moved, _code=self._code)

    def refit(self, weights: Any) -> "Fit":
        """Fit again from these parameters, with new `unit_weights`. It keeps no data or history."""
        with precision(self.em.dtype):
            problem, start = self._point()
            solution = solve_reweighted(
                problem, start, xp.asarray(weights, float_type()), self.em.options.settings
            )
        call = Call(self._call.model, [], [], None, self._call.columns)
        return Fit.of(self.em, call, problem, solution, None)

    def lower_bound(self, params: Mapping[str, Any]) -> Any:
        """The function that the next M-step maximises, at `params` (some or all of them).

        It is Q plus the posterior's entropy: never above the objective, and equal to it here.
        """
        return self._ask(
            lambda problem, own: queries.lower_bound(
                problem.padded, own, given_values(problem, own, params)
            )
        )

    def standard_errors(self) -> dict[str, Any]:
        """From observed information.

        NaN away from a maximum, on a boundary, at infinity, or where a value is not identified.
        """

        batches = self._call.batches

        def errors(problem: Problem, params: Any) -> Any:
            found = information.assess(
                replace(problem, batches=batches), params, self.em.tol
            ).errors
            has_collapsed = self._code == Status.COLLAPSED
            return as_declared(
                problem, {name: xp.where(has_collapsed, np.nan, e) for name, e in found.items()}
            )

        return self._ask(errors, needs_rows=batches is None)

    @property
    def num_params(self) -> Any:
        """The number of free values, less what is fixed, tied or redundant."""
        count = self._count
        if is_traced(count):
            return count
        return require_known(int(count), self._plan().groups.numerical)

    @property
    def _count(self) -> Any:
        """Negative if it cannot be known."""
        if self._call.num_params is not None:
            return self._call.num_params
        return self._ask(
            lambda problem, own: count_parameters(problem, own, self._call.bound().declared)
        )

    def _criterion(self, penalty: Any) -> Any:
        count = self.num_params
        if is_traced(count):
            count = xp.where(count < 0, np.nan, count)
        return penalty * count - 2 * self.log_likelihood

    @property
    def sample_size(self) -> Any:
        """BIC's n: the summed weight of the observed units; for chains, of the observed steps."""
        return self._ask(lambda problem, _: problem.sample_size, needs_rows=False)

    @property
    def aic(self) -> Any:
        return self._criterion(2)

    @property
    def bic(self) -> Any:
        size = self.sample_size
        module = size.__array_namespace__()
        return self._criterion(module.log(module.where(size > 0, size, np.nan)))

    @property
    def icl(self) -> Any:
        """BIC plus twice the entropy of the latents' posterior."""
        return self.bic + 2 * self._ask(lambda problem, own: queries.entropy(problem.padded, own))

    def print_summary(self) -> None:
        """Print the estimates, their errors, and how the fit went."""
        call, missing, is_large, is_dear = self._call, None, False, False
        if call.skeleton:
            with precision(self.em.dtype):
                problem, _, constants = call.bound(needs_rows=False)
                missing = missing_counts(problem.plan, constants) if call.has_rows else None
            is_large = problem.coordinates.size > MOST_SUMMARISED
            is_dear = problem.coordinates.only(problem.plan.groups.numerical).size > MOST_SUMMARISED
        # The errors of a cluster's fit need every process, and often only one prints.
        has_data = call.has_rows or (call.batches and call.batches.cluster.size == 1)
        errors = self.standard_errors() if has_data and not is_large else None
        print(summary(self, errors, missing, is_large, is_dear))

    def __getstate__(self) -> dict[str, Any]:
        """A mesh names the devices of one process, so a pickle leaves it out."""
        return vars(self) | {"em": replace(self.em, mesh=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        jax.tree.map(read_only, self)

    def __copy__(self, _: Any = None) -> "Fit":
        return self  # it is immutable

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return (
            f"Fit(status={self.status}, log_likelihood={self.log_likelihood}, params={self.params})"
        )


jax.tree_util.register_dataclass(
    Fit,
    [
        "params",
        "log_likelihood",
        "objective",
        "history",
        "num_steps",
        "num_passes",
        "starts",
        "_code",
        "_call",
    ],
    ["em"],
    ["_message"],
)
