"""Each call that a user makes, cold and warm, with every library in a process of its own.

A library is a generator of named calls; what it does between two of them is off the clock. Those
that a peer has too are made at the shared start, so that the answers can be compared. A cold call
is the first of its kind, and may reuse what the calls before it compiled.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers, workloads
from benchmarks.rows import JAXEM, Cases, Result, Row, against_peers
from benchmarks.timing import Stepper, best, fresh, once, peak_megabytes, warm
from benchmarks.workloads import KEY, Workload, scaled

Calls = Iterator[tuple[str, Callable[[], Any]]]

STEPS = 5
RUN = f"run of {STEPS} steps"
MEMORY = "peak memory added by these calls"


def _jaxem(work: Workload) -> Calls:
    yield RUN, partial(work.steps, STEPS)
    em = work.em()
    state = em.init(KEY, *work.args)
    yield "update", lambda: -em.update(state, *work.args)[1]
    # `em.at` would compile what `with_data` runs.
    fit = work.fit(accelerate=False, tol=0, max_steps=0)
    (site,) = fit.latent_sites
    yield "with_data", lambda: fit.with_data(*work.args).log_likelihood
    yield "posterior", lambda: fit.posterior(site)
    yield "decode", lambda: fit.decode()[site]
    # Information is singular or indefinite away from an optimum.
    fitted = work.fit(accelerate=False, tol=1e-3)
    yield "standard_errors", lambda: fitted.standard_errors()["mean"]


def _fitting(steps: Stepper) -> Calls:
    yield RUN, partial(steps, STEPS)
    yield "update", partial(steps, 1)


def _sklearn_at_start(work: Workload) -> Any:
    model = peers.sklearn_mixture(work, max_iter=0)
    # With no steps, nothing else sets this.
    model.covariances_ = work.start["cov"]
    return model.fit(work.args[0][:100])


def _sklearn(work: Workload) -> Calls:
    x, model = work.args[0], _sklearn_at_start(work)
    yield from _fitting(peers.sklearn_steps(work))
    yield "with_data", lambda: model.score(x) * len(x)
    yield "posterior", partial(model.predict_proba, x)
    yield "decode", partial(model.predict, x)


def _gmmx(work: Workload) -> Calls:
    x, model = jnp.asarray(work.args[0]), peers.gmmx_mixture(work)
    yield from _fitting(peers.gmmx_steps(work))
    yield "with_data", lambda: np.asarray(model.score(x)) * len(x)
    yield "posterior", partial(model.predict_proba, x)
    yield "decode", partial(model.predict, x)


def _hmmlearn(work: Workload) -> Calls:
    x, model = peers.columns(work.args[0]), peers.hmmlearn_chain(work)
    yield from _fitting(peers.hmmlearn_steps(work))
    yield "with_data", partial(model.score, x)
    yield "posterior", partial(model.predict_proba, x)
    yield "decode", partial(model.predict, x)


def _dynamax(work: Workload) -> Calls:
    x, (model, params, _) = jnp.asarray(peers.columns(work.args[0])), peers.dynamax_chain(work)
    yield from _fitting(peers.dynamax_steps(work))
    yield "with_data", partial(jax.jit(model.marginal_log_prob), params, x)
    yield "posterior", partial(jax.jit(lambda *a: model.smoother(*a).smoothed_probs), params, x)
    yield "decode", partial(jax.jit(model.most_likely_states), params, x)


def _thinned(result: Result) -> Result:
    """Keep a little of the answer, so that holding it adds nothing to the peak."""
    values = np.ravel(result.answer)
    return result._replace(answer=values[:: 1 + values.size // 101].copy())


def _session(library: Callable[[Workload], Calls], make: Callable[[], Workload]) -> dict:
    work = make()
    results, before = {}, None
    for name, call in library(work):
        # By the first call, the library has been imported.
        before = before or peak_megabytes()
        results[f"{name}, cold"] = _thinned(once(call))
        results[f"{name}, warm"] = _thinned(best(call, budget=0.1))
        if name == "decode":
            results[MEMORY] = Result(max(peak_megabytes() - before, 1))
    return results


def _measure(libraries: dict, make: Callable[[], Workload]) -> Iterator[Row]:
    sessions = {
        name: fresh(_session, library, make)
        for name, library in libraries.items()
        if peers.installed(name)
    }
    for what in sessions[JAXEM]:
        results = {name: session[what] for name, session in sessions.items() if what in session}
        yield against_peers(what, results, unit="MB" if what == MEMORY else "s")


def _one_row() -> Iterator[Row]:
    work = workloads.gaussian_mixture(1_001, 2, 4)
    fit, row = work.em().at(work.start, *work.args), work.args[0][:1]

    def score(row):
        return fit.with_data(row, *work.args[1:]).posterior("component")

    def predict_proba():
        return warm(partial(_sklearn_at_start(work).predict_proba, row))

    theirs = peers.available({"scikit-learn": predict_proba})
    for what, call in (("posterior, warm", score), ("posterior, under jit", jax.jit(score))):
        yield against_peers(what, {JAXEM: warm(partial(call, row)), **theirs})


def cases(scale: float) -> Cases:
    found = {}
    for rows in (1_001, scaled(500_000, scale, least=1_001)):
        libraries = {JAXEM: _jaxem, "scikit-learn": _sklearn, "gmmx": _gmmx}
        make = partial(workloads.gaussian_mixture, rows, 2, 4)
        found[f"mixture N={rows:,} D=2 K=4"] = partial(_measure, libraries, make)
    for length in (1_001, scaled(100_000, scale, least=1_001)):
        libraries = {JAXEM: _jaxem, "hmmlearn": _hmmlearn, "dynamax": _dynamax}
        make = partial(workloads.gaussian_hmm, 1, length, 4)
        found[f"one chain T={length:,} K=4"] = partial(_measure, libraries, make)
    found["one new row"] = _one_row
    return found
