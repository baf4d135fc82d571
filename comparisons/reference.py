"""Fit every reference case with default settings, beside its published or R value.

python comparisons/reference.py                 one fit of each case
python comparisons/reference.py --keys 20       also how often defaults reach the optimum
python comparisons/reference.py --only iris     the cases whose names hold "iris"

The other libraries come with the `peers` extra. One that is not installed is left out.
"""

import argparse
import logging
import warnings

import jax
import numpy as np

import jaxem
from cases import CASES, Case
from jaxem import models
from output import heading, panels, print_table, save

# Other libraries stop early by default, so they are also judged on being near the optimum.
REACHED, NEAR = 0.01, 0.5


def run(case: Case, seed: int) -> jaxem.Fit:
    em = jaxem.EM(case.model, progress_bar=False)
    return em.run(jax.random.key(seed), *case.args, **case.kwargs)


def error_of_errors(case: Case) -> str:
    """The largest relative difference in standard errors, at the reference's own optimum."""
    if "se_observed_information" not in case.reference:
        return ""
    own = jaxem.EM(case.model).at(case.params, *case.args, **case.kwargs).standard_errors()
    pairs = [(np.ravel(own[name]), x.ravel()) for name, x in case.standard_errors.items()]
    ours, theirs = map(np.concatenate, zip(*pairs, strict=True))
    return f"{abs(ours / theirs - 1)[~np.isnan(theirs)].max():.3%}"


def against_references(cases: list[Case]) -> None:
    heading("Log-likelihood with default settings")
    rows, gaps = [], []
    for case in cases:
        fit, right = run(case, 0), case.reference
        gaps.append(float(fit.log_likelihood) - right["loglik"])
        numbers = f"{fit.log_likelihood:.6f}", f"{right['loglik']:.6f}", f"{gaps[-1]:+.1e}"
        published, tool = right.get("published", {}).get("loglik", ""), right["tool"].split(", ")
        rows.append([case.name, *numbers, published, error_of_errors(case), fit.status, tool[-1]])
    header = ["case", "jaxem", "reference", "difference", "published", "std. errors differ by"]
    print_table([*header, "status", "reference from"], rows)

    figure, ax = panels(1, 7.0, 1.2 + 0.22 * len(cases))
    ax.axvline(0, color="0.7", linewidth=1)
    ax.plot(gaps, [case.name for case in cases], "o")
    ax.set_xscale("symlog", linthresh=1e-6)
    ax.set(xlim=(-30, 30), xticks=[-1, -1e-3, 0, 1e-3, 1], xlabel="log-likelihood above reference")
    ax.invert_yaxis()
    save(figure, "reference")


def scikit_learn(case: Case, seed: int) -> float:
    from sklearn.mixture import GaussianMixture

    x, size, covariance = (*case.args, "full")[:3]
    x, covariance = x.reshape(len(x), -1), covariance.replace("diagonal", "diag")
    fitted = GaussianMixture(size, covariance_type=covariance, random_state=seed).fit(x)
    return fitted.score(x) * len(x)


def stepmix(case: Case, seed: int) -> float:
    from stepmix import StepMix

    answers, size = case.args[:2]
    design = case.kwargs.get("design")
    options = {"measurement": "categorical_nan" if np.isnan(answers).any() else "categorical"}
    data = [answers]
    if design is not None:
        options, data = options | {"structural": "covariate"}, [answers, design[:, 1:]]
    fitted = StepMix(size, **options, random_state=seed, verbose=0, progress_bar=0).fit(*data)
    return fitted.score(*data) * len(answers)


def hmmlearn(case: Case, seed: int) -> float:
    from hmmlearn.hmm import PoissonHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    counts, size = case.args
    return PoissonHMM(size, random_state=seed).fit(counts[:, None]).score(counts[:, None])


PEERS = {
    models.gaussian_mixture: ("scikit-learn", scikit_learn),
    models.latent_class: ("StepMix", stepmix),
    models.poisson_hmm: ("hmmlearn", hmmlearn),
}


def successes(case: Case, values: list[float]) -> list[str]:
    """How many values reach the optimum, and how many come near it."""
    found, best = np.array(values), case.reference["loglik"]
    # The higher optimum of iris has a component of six rows, and is no success.
    sound = found < best + REACHED if case.name == "iris_k3" else True
    return [f"{(sound & (found > best - gap)).sum()}/{len(found)}" for gap in (REACHED, NEAR)]


def success_rates(cases: list[Case], num_keys: int) -> None:
    heading(f"Default settings over {num_keys} keys: fits that come within a gap of the optimum")
    rows = []
    for case in cases:
        fits = (run(case, seed) for seed in range(num_keys))
        ours = [float(fit.log_likelihood) if fit.converged else np.nan for fit in fits]
        others = ["", "", ""]
        if case.model in PEERS:
            name, peer = PEERS[case.model]
            try:
                with warnings.catch_warnings(action="ignore"):
                    values = [peer(case, seed) for seed in range(num_keys)]
                others = [name, *successes(case, values)]
            except ImportError:
                others[0] = f"({name} is not installed)"
        rows.append([case.name, *successes(case, ours), *others])
    gaps = [f"within {gap}" for gap in (REACHED, NEAR)]
    print_table(["case", f"jaxem: {gaps[0]}", gaps[1], "peer", *gaps], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--keys", type=int, default=0, help="how many keys to try")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT")
    options = parser.parse_args()
    cases = [case for name, case in CASES.items() if any(text in name for text in options.only)]
    if not cases:
        parser.error(f"no such case; there are {', '.join(CASES)}")
    against_references(cases)
    if options.keys:
        success_rates(cases, options.keys)


if __name__ == "__main__":
    main()
