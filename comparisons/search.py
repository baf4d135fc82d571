"""How often default settings find the best known optimum of generated problems.

python comparisons/search.py                      seeds 5000 to 5095
python comparisons/search.py --seeds 0 12         from one seed up to another

The best known optimum is the one that EM reaches from the parameters that made the data. The other
libraries come with the `peers` extra, and run with their own defaults.
"""

import argparse
import logging
import time
import warnings
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

import jaxem
from generated import Generated, generate, mixtures_in_states
from jaxem import models
from output import heading, print_table

REACHED = 0.01


class Outcome(NamedTuple):
    log_likelihood: float
    is_degenerate: bool = False


def _is_degenerate(rows: np.ndarray, variances: np.ndarray, needed: float) -> bool:
    """Too few rows, or a variance that only the peer's own floor holds open."""
    return bool(rows.min() < needed or variances.min() < 1e-5)


def scikit_learn(problem: Generated, seed: int) -> Outcome:
    from sklearn.mixture import GaussianMixture

    x, count, covariance = problem.args
    x = np.repeat(x, problem.kwargs.get("row_weights", np.ones(len(x))).astype(int), 0)
    kind = covariance.replace("diagonal", "diag")
    fitted = GaussianMixture(count, covariance_type=kind, random_state=seed).fit(x)
    spread = fitted.covariances_
    variances = np.linalg.eigvalsh(spread) if kind in ("full", "tied") else spread
    needed = {"full": x.shape[1] + 2.5, "tied": 0}.get(kind, 2.5)
    return Outcome(
        fitted.score(x) * len(x), _is_degenerate(fitted.weights_ * len(x), variances, needed)
    )


def stepmix(problem: Generated, seed: int) -> Outcome:
    from stepmix import StepMix

    (answers, count), design = problem.args[:2], problem.kwargs.get("design")
    data = [answers] if design is None else [answers, design[:, 1:]]
    options = {} if design is None else {"structural": "covariate"}
    peer = StepMix(count, measurement="categorical", **options, random_state=seed, progress_bar=0)
    return Outcome(peer.fit(*data).score(*data) * len(answers))


def hmmlearn(problem: Generated, seed: int) -> Outcome:
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    x, count, parts = problem.args
    if problem.model is mixtures_in_states:
        peer = hmm.GMMHMM(count, parts, random_state=seed)
    else:
        peer = hmm.GaussianHMM(count, random_state=seed)
    return Outcome(peer.fit(x).score(x))


PEERS = {
    models.gaussian_mixture: scikit_learn,
    models.latent_class: stepmix,
    models.gaussian_hmm: hmmlearn,
    mixtures_in_states: hmmlearn,
}


def trial(seed: int) -> tuple[str, list[bool | None]]:
    """The kind, and whether: jaxem reached the optimum; the peer did; jaxem is below the peer."""
    kind, problem = generate(seed)

    def fit(**options) -> jaxem.Fit:
        em = jaxem.EM(problem.model, progress_bar=False, **options)
        return em.run(jax.random.key(seed), *problem.args, **problem.kwargs)

    known, began = fit(num_starts=1, init_params=problem.truth), time.perf_counter()
    ours, seconds = fit(), time.perf_counter() - began
    best, value = float(known.log_likelihood), float(ours.log_likelihood)
    line = f"{seed} {kind}, {problem.name}: {value - best:+.2f}, {ours.status}, {seconds:.0f} s"
    if not known.converged:  # then any sound optimum will do
        best, line = -np.inf, f"{line}; the known start ended {known.status}"
    marks = [ours.converged and value > best - REACHED, None, None]
    if problem.model in PEERS:
        theirs = PEERS[problem.model](problem, seed)
        is_sound = not theirs.is_degenerate
        marks[1] = is_sound and theirs.log_likelihood > best - REACHED
        marks[2] = is_sound and value < theirs.log_likelihood - REACHED
        line += f"; peer {theirs.log_likelihood - known.log_likelihood:+.2f}" + ", degenerate" * (
            not is_sound
        )
    print(line + "  MISSED" * (not marks[0]) + "  BELOW THE PEER" * bool(marks[2]), flush=True)
    return kind, marks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs=2, default=(5000, 5096), metavar="SEED")
    heading("Log-likelihood above that of the best known start")
    by_kind = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for kind, marks in map(trial, range(*parser.parse_args().seeds)):
            by_kind[kind].append(marks)
    by_kind["all"] = [marks for trials in by_kind.values() for marks in trials]

    def share(marks: tuple[bool | None, ...]) -> str:
        known = [mark for mark in marks if mark is not None]
        return f"{sum(known)}/{len(known)}" if known else ""

    heading("Default settings")
    rows = [[kind, *map(share, zip(*trials, strict=True))] for kind, trials in by_kind.items()]
    print_table(["kind", "jaxem reaches it", "the peer does", "jaxem is below the peer"], rows)


if __name__ == "__main__":
    main()
