"""The public entry point: a model and its options."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.fit import Fit
from jaxem.passes.batches import Arguments, Batches
from jaxem.passes.call import Call
from jaxem.passes.cluster import Cluster, checksum
from jaxem.passes.problem import Problem
from jaxem.program.read import Model
from jaxem.reporting import diagnosis
from jaxem.reporting.explain import Explanation, explain
from jaxem.reporting.impossible import require_possible
from jaxem.reporting.progress import progress
from jaxem.solve.climb import Watch
from jaxem.solve.counting import count_parameters
from jaxem.solve.solution import (
    Options,
    Solution,
    Start,
    ended_on_saddle,
    single_step,
    solve,
    solve_batches,
    unwatched,
)
from jaxem.solve.starts import as_declared, given_values, interior
from jaxem.solve.status import Status
from jaxem.solve.stopping import Settings
from jaxem.solve.support import require_enough_rows
from jaxem.support.arrays import clean, is_array, is_key, precision, result, under_transform
from jaxem.support.errors import ConvergenceWarning, DataError


class EMState(NamedTuple):
    params: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EM:
    """The EM algorithm of a NumPyro program with finite discrete latents.

    Args:
        model: the program. Its `param` sites, and continuous `sample` sites, are fitted.
        num_starts: how many starts to race; by default 4 to 64. 1 runs the first, with no repairs.
        init_params: constrained values for the first start, in place of the declared ones.
        accelerate: with False, each step is one textbook EM step.
        max_steps: by default 2,000, or 10,000 without acceleration.
        tol: stop when the objective is estimated to be this close to its optimum. With 0, run
            exactly `max_steps` steps.
        dtype: float64 or float32. Under a caller's transformation, precision is the caller's.
        progress_bar: by default it appears once a run has lasted a few seconds.
        mesh: devices that share the rows. In a cluster, each process may pass only its own.
        jacobian: take the mode of each `sample` site in its unconstrained space, where a sparse
            Dirichlet or Beta prior has one too.
        latents: with `()`, a continuous `sample` that would be refused as a latent is a parameter.
    """

    model: Callable[..., Any]
    _: KW_ONLY
    num_starts: int | None = None
    init_params: Mapping[str, Any] | None = None
    accelerate: bool = True
    max_steps: int | None = None
    tol: float = 1e-9
    dtype: Any = np.float64
    progress_bar: bool | None = None
    mesh: jax.sharding.Mesh | None = None
    jacobian: bool = False
    latents: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError("`model` must be a function; its data goes to `run`.")
        for name, least in (("num_starts", 1), ("max_steps", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= least):
                raise ValueError(
                    f"`{name}` must be a whole number, at least {least}; got {value!r}."
                )
        if not self.tol >= 0:
            raise ValueError(f"`tol` must be 0 or more; got {self.tol!r}.")
        if np.dtype(self.dtype) not in (np.float32, np.float64):
            raise ValueError(f"`dtype` must be float64 or float32; got {self.dtype!r}.")

    @property
    def _model(self) -> Model:
        names = [self.latents] if isinstance(self.latents, str) else self.latents
        return Model(self.model, bool(self.jacobian), None if names is None else tuple(names))

    @property
    def options(self) -> Options:
        default = 2_000 if self.accelerate else 10_000
        steps = default if self.max_steps is None else int(self.max_steps)
        settings = Settings(bool(self.accelerate), steps, float(self.tol))
        is_free = not (self.num_starts or self.init_params)
        return Options(self.num_starts, settings, self.mesh, is_free)

    def run(self, key: jax.Array, /, *args: Any, **kwargs: Any) -> Fit:
        """Fit the model to these arguments. The same key gives the same fit."""
        with self._progress() as watch:
            fit = self._run(key, args, kwargs, watch)
        return self._warned(fit)

    def _has_own_rows(self, args: Any, kwargs: Any) -> bool:
        """Whether the processes of the mesh were given different data."""
        if (cluster := Cluster(self.mesh)).size == 1 or under_transform():
            return False

        def marks() -> list[Any]:
            leaves = jax.tree.leaves(clean((args, kwargs)))
            return [checksum(leaf) for leaf in leaves if is_array(leaf) and not is_key(leaf)]

        first, *others = cluster.of_each(marks)
        return any(each != first for each in others)

    def _require_shared(self, closed_over: list[Any]) -> None:
        """Processes with the same arguments split one data set, so they must all have it."""
        if (cluster := Cluster(self.mesh)).size > 1 and not under_transform():
            first, *others = cluster.gathered([checksum(a) for a in closed_over if not is_key(a)])
            if any(each != first for each in others):
                raise DataError(
                    "The model closes over arrays that differ between processes. Pass each "
                    "process's own rows as arguments."
                )

    def _run(self, key: jax.Array, args: Any, kwargs: Any, watch: Watch) -> Fit:
        with precision(self.dtype):
            is_split = self._has_own_rows(args, kwargs)
        if is_split:
            return self._run_batches(key, [Arguments(args, kwargs)], watch)
        with precision(self.dtype):
            call = Call.of(self._model, args, kwargs)
            problem, declared, _ = call.bound()
            require_enough_rows(problem.plan)
            self._require_shared(call.closed_over)
            solution = solve(
                problem, _checked(key), self._start(problem, declared), self.options, watch
            )
            solution, message = self._verdict(problem, solution, key)
        return Fit.of(self, call, problem, solution, message)

    def run_batches(self, key: jax.Array, batches: Iterable[tuple[Any, ...]]) -> Fit:
        """Fit data that does not fit in memory. Each batch is the arguments of one model call."""
        if under_transform():
            raise DataError(
                "`run_batches` reads from the host, so it cannot be transformed. Use `run`."
            )
        with self._progress() as watch:
            fit = self._run_batches(key, batches, watch)
        return self._warned(fit)

    def _run_batches(self, key: jax.Array, batches: Iterable[tuple[Any, ...]], watch: Watch) -> Fit:
        with precision(self.dtype):
            source = Batches(self._model, batches, Cluster(self.mesh))
            problem, declared, _ = source.bound
            start = self._start(problem, declared)
            solution = solve_batches(source, _checked(key), start, self.options, watch)
            count = count_parameters(replace(problem, batches=source), solution.params, declared)
            solution, message = self._verdict(problem, solution, key)
            status, message, count = source.cluster.agreed((solution.status, message, count))
            call = Call.standing_for(source, int(count))
        return Fit.of(self, call, problem, solution._replace(status=status), message)

    def at(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Fit:
        """A fit at these parameters, without iterating."""
        return Fit.at(self, params, args, kwargs)

    def init(self, key: jax.Array, /, *args: Any, **kwargs: Any) -> EMState:
        """The state at the first start, for `update`."""
        with precision(self.dtype):
            problem, declared, _ = Call.of(self._model, args, kwargs).bound()
            start = interior(problem, self._start(problem, declared).given)
        return EMState(as_declared(problem, result(start)))

    def update(self, state: EMState, /, *args: Any, **kwargs: Any) -> tuple[EMState, Any]:
        """One plain EM step. As in `SVI`, also the loss: minus the objective before the step."""
        with precision(self.dtype):
            problem, declared, _ = Call.of(self._model, args, kwargs).bound()
            params, loss = single_step(problem, given_values(problem, declared, state.params))
        return EMState(as_declared(problem, result(params))), result(loss)

    def get_params(self, state: EMState) -> dict[str, Any]:
        """Constrained values by site name."""
        return dict(state.params)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The E-step, the statistics and each parameter's update, for these arguments."""
        with precision(self.dtype):
            return explain(Call.of(self._model, args, kwargs).bound().problem.plan)

    def _start(self, problem: Problem, declared: dict[str, Any]) -> Start:
        return Start(given_values(problem, declared, self.init_params or {}), declared)

    @contextmanager
    def _progress(self) -> Iterator[Watch]:
        with progress(self.progress_bar, desc="EM", unit=" passes") as update:

            def watch(objective: Any, passes: Any) -> None:
                update(passes, lambda: f"objective {np.fmax.reduce(objective, None):.4f}")

            yield unwatched if under_transform() else watch

    def _verdict(
        self, problem: Problem, solution: Solution, key: jax.Array
    ) -> tuple[Solution, str | None]:
        """The message; and the status too, if no second start confirms that this is no saddle."""
        if under_transform():
            return solution, None
        status = Status(int(solution.status))
        if status == Status.NOT_FINITE and solution.num_steps == 0:
            require_possible(problem, solution.params, "at the starting values")
        if status == Status.OUT_OF_STEPS and not self.tol:
            return solution, "Took exactly `max_steps` steps, as `tol=0` asks."
        is_alone = status == Status.CONVERGED and solution.starts.num_agreeing <= 1
        if is_alone and ended_on_saddle(problem, solution.params, key):
            return solution._replace(status=np.int32(Status.STALLED)), diagnosis.SADDLE
        return solution, diagnosis.reason(problem, solution, self.options.settings)

    def _warned(self, fit: Fit) -> Fit:
        if not under_transform() and fit._outcome != Status.CONVERGED:
            warnings.warn(fit.message, ConvergenceWarning, stacklevel=3)
        return fit


def _checked(key: Any) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (
        jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32
    ):
        raise TypeError("The first argument must be a random key, such as `jax.random.key(0)`.")
    return key
