"""Whole fits: to the optimum, by default, in a fresh process, and many at once."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

import jax
import numpy as np

import jaxem
from benchmarks import peers, programs, svi, workloads
from benchmarks.rows import JAXEM, Cases, Result, Row, against_peers
from benchmarks.timing import best, fresh, once, warm
from benchmarks.workloads import KEY, Workload, scaled

NEAR = 1e-3
SKLEARN = "scikit-learn"


def _sklearn_default(work: Workload):
    from sklearn.mixture import GaussianMixture

    return GaussianMixture(work.args[1], random_state=0)


def _beside_sklearn(what: str, ours: Result, model, data_sets, converged: bool) -> Row:
    """Each library stops by its own rule, so jaxem's log-likelihoods must be at least as high."""
    if not peers.installed(SKLEARN):
        return Row(what, ours.figure)
    data_sets = [peers.columns(x) for x in data_sets]
    theirs = best(lambda: [model().fit(x) for x in data_sets])
    scores = [fit.score(x) * len(x) for fit, x in zip(theirs.answer, data_sets, strict=True)]
    lead = np.asarray(ours.answer) - scores
    if not converged:
        answers = "DIFFER: jaxem did not converge"
    elif behind := np.count_nonzero(~(lead > -NEAR)):
        answers = f"DIFFER: jaxem is lower on {behind} of {len(lead)}"
    else:
        answers = "agree" if lead.max() < 2 * NEAR else f"jaxem higher by {lead.mean():.2g}"
    return Row(what, ours.figure, SKLEARN, theirs.figure, answers)


def _one_fit(what: str, run, model, work: Workload) -> Row:
    seconds, fit = warm(run)
    ours = Result(seconds, fit.log_likelihood)
    return _beside_sklearn(what, ours, model, [work.args[0]], fit.converged)


def _to_optimum(rows: int, dims: int, components: int, gap: float) -> Iterator[Row]:
    work = workloads.gaussian_mixture(rows, dims, components, gap=gap)
    # scikit-learn is stopped at the very step at which plain EM gets there. jaxem stops itself.
    plain = np.asarray(work.fit(accelerate=False, tol=NEAR / 100).history)
    steps = np.searchsorted(plain, work.fit().log_likelihood - NEAR)
    model = partial(peers.sklearn_mixture, work, tol=0, max_iter=int(steps))
    yield _one_fit(f"to within {NEAR:g}", work.fit, model, work)


def _defaults(rows: int) -> Iterator[Row]:
    work = workloads.gaussian_mixture(rows, 2, 5, gap=6.0)
    run = partial(jaxem.EM(work.model, progress_bar=False).run, KEY, *work.args)
    yield _one_fit("default fit", run, partial(_sklearn_default, work), work)


def _first_em(rows: int) -> Result:
    work = programs.two_gaussians(rows)
    return once(lambda: jaxem.EM(work.model).run(KEY, *work.args).objective)


def _first_svi(rows: int) -> Result:
    work = programs.two_gaussians(rows)
    # Imports are off the clock on both sides.
    import_module("numpyro.contrib.funsor")
    run = svi.for_program(work.model).run
    return once(lambda: -np.asarray(run(KEY, 2_000, *work.args, progress_bar=False).losses)[-1])


def _first_fit(rows: int) -> Iterator[Row]:
    results = {JAXEM: fresh(_first_em, rows), "SVI": fresh(_first_svi, rows)}
    yield against_peers("beside 2,000 steps", results)


def _mapped(count: int, rows: int, by_default: bool) -> Iterator[Row]:
    work = workloads.gaussian_mixture(count * rows, 1, 2, gap=4.0)
    data_sets = work.args[0].reshape(count, rows)
    if by_default:
        em, model = jaxem.EM(work.model), partial(_sklearn_default, work)
    else:
        # scikit-learn's tolerance is per row.
        em = work.em(tol=NEAR / 100)
        model = partial(peers.sklearn_mixture, work, tol=NEAR / 100 / rows, max_iter=10_000)

    @jax.jit
    @jax.vmap
    def fit_all(x):
        fit = em.run(KEY, x, *work.args[1:])
        return fit.log_likelihood, fit.converged

    # Under a transformation, precision is the caller's.
    with jax.enable_x64(True):
        compiled = fit_all.lower(data_sets).compile()
        seconds, (values, converged) = best(partial(compiled, data_sets))
    yield _beside_sklearn("vmap", Result(seconds, values), model, data_sets, np.all(converged))


def _stepmix_bootstrap(work: Workload, replicates: int) -> Result:
    from stepmix import StepMix

    answers, classes, _ = work.args
    model = StepMix(classes, measurement="binary", progress_bar=0, random_state=0).fit(answers)
    seconds, (draws, _) = once(
        lambda: model.bootstrap(answers, n_repetitions=replicates, progress_bar=False)
    )
    weights = draws.loc["measurement", "class_weights"].groupby("class_no")["value"]
    return Result(seconds, np.sort(weights.std()))


def _bootstrap(rows: int, replicates: int) -> Iterator[Row]:
    work = workloads.latent_class(rows, 8, 3)
    fit = work.fit()
    ours = warm(lambda: jaxem.bootstrap(fit, KEY, num_replicates=replicates).standard_errors())
    results = peers.available({"StepMix": _stepmix_bootstrap}, work, replicates)
    results[JAXEM] = ours._replace(answer=np.sort(ours.answer["weights"]))
    # The resamples differ, so the errors of the class weights agree only to Monte Carlo error.
    yield against_peers(f"{replicates} replicates", results, rtol=3 / np.sqrt(replicates))


def cases(scale: float) -> Cases:
    some, many = scaled(20_000, scale, least=2_000), scaled(1_000_000, scale)
    count, replicates = max(int(1_000 * scale), 10), max(int(200 * scale), 20)
    return {
        f"overlapping N={some:,} D=1 K=3": partial(_to_optimum, some, 1, 3, 2.5),
        f"overlapping N={some:,} D=2 K=4": partial(_to_optimum, some, 2, 4, 1.8),
        f"distinct clusters N={many:,} D=2 K=5": partial(_defaults, many),
        "first fit in a fresh process N=800": partial(_first_fit, 800),
        f"{count:,} data sets N=201, one start": partial(_mapped, count, 201, False),
        f"{count:,} data sets N=201, defaults": partial(_mapped, count, 201, True),
        "bootstrap of latent classes N=1,001": partial(_bootstrap, 1_001, replicates),
    }
