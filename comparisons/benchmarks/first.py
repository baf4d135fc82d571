"""First calls, each in a fresh process: a small fit, a sweep of models, and nearby sizes."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

import jaxem
from benchmarks import peers
from benchmarks.rows import Cases, Row
from benchmarks.timing import fresh, once
from benchmarks.workloads import KEY, gaussian_mixture
from cases import CASES

STARTS = 32
"""For the peers. jaxem's default search makes at least as many runs, of starts and moves."""
"""What jaxem uses by default on these data, and so what the peers are given."""
COVARIANCES = {"full": "full", "tied": "tied", "diagonal": "diag", "spherical": "spherical"}
SWEEP = list(product(range(1, 10), COVARIANCES))
IRIS, EARTHQUAKES = CASES["iris_k3"].args[0], CASES["earthquakes_k3"].args[0]


def _sklearn(components: int, covariance: str = "full"):
    from sklearn.mixture import GaussianMixture

    kind = COVARIANCES[covariance]
    return GaussianMixture(components, covariance_type=kind, n_init=STARTS, random_state=0)


def _mixture(is_ours: bool) -> Callable:
    if is_ours:
        return lambda: jaxem.EM(jaxem.models.gaussian_mixture).run(KEY, IRIS, 3)
    return partial(_sklearn(3).fit, IRIS)


def _chain(is_ours: bool) -> Callable:
    if is_ours:
        return lambda: jaxem.EM(jaxem.models.poisson_hmm).run(KEY, EARTHQUAKES, 3)
    from hmmlearn.hmm import PoissonHMM

    counts = np.asarray(EARTHQUAKES, int)[:, None]
    return lambda: [PoissonHMM(3, random_state=seed).fit(counts) for seed in range(STARTS)]


def _sweep(is_ours: bool) -> Callable:
    if is_ours:
        model = jaxem.models.gaussian_mixture
        models = {(k, c): partial(model, num_components=k, covariance=c) for k, c in SWEEP}
        return lambda: jaxem.select(models, KEY, IRIS).best
    models = [_sklearn(*candidate) for candidate in SWEEP]
    return lambda: [model.fit(IRIS).bic(IRIS) for model in models]


def _nearby(is_ours: bool) -> Callable:
    x, em = gaussian_mixture(600, 2, 3).args[0], jaxem.EM(jaxem.models.gaussian_mixture)

    def fit(rows: int):
        if is_ours:
            return em.run(KEY, x[:rows], 3).posterior("component")
        return _sklearn(3).fit(x[:rows]).predict_proba(x[:rows])

    fit(500)
    return lambda: [fit(rows) for rows in range(505, 545, 5)]


def _seconds(prepare: Callable[[bool], Callable], is_ours: bool) -> float:
    warnings.simplefilter("ignore")
    return once(prepare(is_ours)).figure


def _measure(prepare: Callable[[bool], Callable], peer: str) -> Iterator[Row]:
    ours = fresh(_seconds, prepare, True)
    beside = (peer, fresh(_seconds, prepare, False)) if peers.installed(peer) else ()
    yield Row(f"{STARTS} starts", ours, *beside)


def cases(scale: float) -> Cases:
    return {
        "a Gaussian mixture on iris": partial(_measure, _mixture, "scikit-learn"),
        "a Poisson HMM on the earthquakes": partial(_measure, _chain, "hmmlearn"),
        f"select among {len(SWEEP)} mixtures on iris": partial(_measure, _sweep, "scikit-learn"),
        "eight more fits of nearby sizes": partial(_measure, _nearby, "scikit-learn"),
    }
