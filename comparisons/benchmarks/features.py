"""Each feature of a plate model, on few rows and on many."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from benchmarks import passes, peers, programs, svi
from benchmarks.rows import JAXEM, Cases, Result, Row, against_peers
from benchmarks.timing import per_pass, warm
from benchmarks.workloads import Workload, scaled

Maker = Callable[[int], Workload]

FEW = 1_001
SLACK = 1e-5
"""How far below jaxem's objective, per row, SVI may stop: about what float32 resolves."""

# StepMix takes the same steps, so these are timed per pass.
IN_STEPMIX = {
    "diagonal covariance": programs.diagonal,
    "shared covariance": programs.shared_covariance,
    "categorical items": programs.categorical_items,
    "mixed types: spherical, binary": programs.mixed_types,
    "row weights": programs.row_weights,
    "missing scalars": programs.missing_scalars,
    "covariates of the class": programs.class_covariates,
}
ONLY_IN_SVI = {
    "five closed-form families": programs.closed_forms,
    "Gamma, Beta, Dirichlet, VonMises": programs.numerical_on_statistics,
    "StudentT, NegativeBinomial, own, factor": programs.numerical_on_rows,
    "linear regressions": programs.regressions,
    "zero-inflated GLM": programs.zero_inflation,
    "priors": programs.priors,
    "gaps in a normal row, no latent": programs.missing_in_a_row,
    "partial labels": programs.partial_labels,
    "two latents, fixed and tied": programs.two_latents,
    "latent per group, mask": programs.groups,
    "raters in long format": programs.long_format,
    "MixtureSameFamily": programs.mixture_same_family,
}
EXTRAS = {
    "row weights": programs.row_weights,
    "priors": programs.priors,
    "missing scalars": programs.missing_scalars,
}


def _under_jit(work: Workload, **options: float) -> Result:
    arrays = {i: a for i, a in enumerate(work.args) if isinstance(a, np.ndarray)}

    @jax.jit
    def fit(arrays):
        args = tuple(arrays.get(i, value) for i, value in enumerate(work.args))
        return replace(work, args=args).fit(**options)

    with jax.enable_x64(True):
        timed = warm(partial(fit, jax.device_put(arrays)))
        return timed._replace(answer=jax.device_get(timed.answer))


def _beside_svi(make: Maker, rows: int) -> Iterator[Row]:
    work = make(rows)
    # On few rows an eager call is mostly tracing, which the jitted peer is spared. `calls` has it.
    timed = (
        _under_jit if rows == FEW else lambda work, **options: warm(partial(work.fit, **options))
    )
    ours = timed(work, tol=SLACK * rows / 10)
    fit = ours.answer
    # A cap above jaxem's time still tells which is faster.
    theirs, capped = svi.climb(
        work, make(FEW), fit.params, float(fit.objective) - SLACK * rows, max(1, 1.5 * ours.figure)
    )
    results = {JAXEM: ours._replace(answer=fit.objective), "jitted SVI": theirs}
    verdict = {} if fit.converged else {"answers": "DIFFER: jaxem did not converge"}
    yield against_peers("fit", results, capped=capped, **verdict)


def _costs(rows: int) -> Iterator[Row]:
    def seconds(make: Maker) -> float:
        return per_pass({JAXEM: make(rows).steps})[JAXEM].figure

    plain = seconds(programs.diagonal)
    for name, make in EXTRAS.items():
        yield Row(f"pass with {name}", seconds(make), "plain pass", plain, baseline=True)


def cases(scale: float) -> Cases:
    found = {}
    many = scaled(1_000_000, scale, least=FEW)
    for rows in (FEW, many):
        for name, make in IN_STEPMIX.items():
            found[f"{name} N={rows:,}"] = partial(
                passes.measure, partial(make, rows), peers.CLASSES
            )
        for name, make in ONLY_IN_SVI.items():
            found[f"{name} N={rows:,}"] = partial(_beside_svi, make, rows)
    found[f"cost of extras N={many:,}"] = partial(_costs, many)
    return found
