"""A seeded simulation: do 95% intervals cover the truth, and does the test hold its level?

python comparisons/calibration.py
python comparisons/calibration.py --intervals 5000 --tests 1000
"""

import argparse
import warnings

import jax
import numpy as np
from scipy import stats

import jaxem
from jaxem import models
from output import heading, panels, print_table, save

TRUTH = {"weights": np.array([0.4, 0.6]), "mean": np.array([0.0, 4.0]), "sd": np.array([1.0, 0.8])}
ROWS, TEST_ROWS = 500, 100


def from_one_start(model, **start):
    start = {name: np.array(value) for name, value in start.items()}
    return jaxem.EM(model, init_params=start, num_starts=1, progress_bar=False)


def margin(rate, count):
    """Two standard errors of a rate that is seen in so many trials."""
    return 2 * np.sqrt(rate * (1 - rate) / count)


def coverage(count, ax):
    heading(f"Coverage of 95% intervals: {count} samples of {ROWS} rows from two normals")
    rng, em = np.random.default_rng(0), from_one_start(models.gaussian_mixture, mean=[1.0, 3.0])
    covered, failed = [], 0
    for seed in range(count):
        z = rng.choice(2, ROWS, p=TRUTH["weights"])
        key = jax.random.key(seed)
        fit = em.run(key, rng.normal(TRUTH["mean"][z], TRUTH["sd"][z]), 2)
        errors, resampled = fit.standard_errors(), jaxem.bootstrap(fit, key)
        intervals, failed = resampled.intervals(), failed + resampled.num_failed
        wald = [
            abs(fit.params[n] - x) <= stats.norm.ppf(0.975) * errors[n] for n, x in TRUTH.items()
        ]
        percentile = [(intervals[n][0] <= x) & (x <= intervals[n][1]) for n, x in TRUTH.items()]
        covered.append([np.concatenate(wald), np.concatenate(percentile)])
    # The first weight says the same as the second.
    names = [f"{name}[{k}]" for name in TRUTH for k in range(2)][1:]
    rates, methods = np.mean(covered, axis=0)[:, 1:], ["standard errors", "bootstrap"]
    rows = [[name, *(f"{x:.1%}" for x in pair)] for name, pair in zip(names, rates.T, strict=True)]
    print_table(["parameter", *methods], [*rows, ["all", *(f"{x:.1%}" for x in rates.mean(1))]])
    print(
        f"Chance alone moves each by up to {margin(0.95, count):.1%}. Failed replicates: {failed}."
    )

    ax.axhspan(93, 97, color="0.92")
    for method, marker, values in zip(methods, "os", rates, strict=True):
        ax.plot(names, 100 * values, marker, label=method)
    ax.set(ylim=(88, 100), ylabel="coverage of 95% intervals (%)")
    ax.legend(frameon=False, loc="lower right")


def level(count, ax):
    heading(f"Level of the test of two normals against one: {count} samples of {TEST_ROWS} rows")
    rng, tests = np.random.default_rng(1), []
    one = from_one_start(models.gaussian_mixture)
    two = from_one_start(models.gaussian_mixture, mean=[-1.0, 1.0])
    for seed in range(count):
        key, x = jax.random.key(seed), rng.normal(size=TEST_ROWS)
        fits = one.run(key, x, 1, "tied"), two.run(key, x, 2, "tied")
        # With 19 replicates, 5% and 10% are levels that the test can have exactly.
        tests.append(jaxem.likelihood_ratio_test(*fits, key, num_replicates=19))
    p_values = np.array([test.p_value for test in tests])
    rows = [
        [f"{rate:.0%}", f"{np.mean(p_values <= rate):.1%}", f"{margin(rate, count):.1%}"]
        for rate in (0.05, 0.1, 0.25, 0.5)
    ]
    print_table(["level", "true nulls rejected", "margin of chance"], rows)
    print(f"Failed replicates: {sum(test.num_failed for test in tests)}.")

    levels = np.arange(1, 21) / 20
    ax.plot([0, 1], [0, 1], color="0.7")
    ax.plot(levels, np.mean(p_values[:, None] <= levels, axis=0), "o")
    ax.set(xlabel="level", ylabel="share of true nulls rejected")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--intervals", type=int, default=600, help="samples for the coverage")
    parser.add_argument("--tests", type=int, default=200, help="samples for the level")
    options = parser.parse_args()
    figure, (left, right) = panels(2)
    # Failed replicates are counted in the tables instead.
    with warnings.catch_warnings(action="ignore", category=jaxem.ConvergenceWarning):
        coverage(options.intervals, left)
        level(options.tests, right)
    save(figure, "calibration")


if __name__ == "__main__":
    main()
