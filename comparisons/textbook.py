"""Four textbook fits, each printed beside MAP and NUTS on the same program, with figures.

python comparisons/textbook.py
"""

import jax
import numpy as np
from scipy.stats import gaussian_kde

import jaxem
from cases import CASES
from jaxem import models, plot
from output import heading, panels, save

KEY = jax.random.key(0)


def plain_em(model, start, num_steps):
    """Exactly this many textbook steps from one start."""
    return jaxem.EM(
        model, init_params=start, num_starts=1, accelerate=False, tol=0, max_steps=num_steps
    )


def check(fit):
    comparison = jaxem.compare(fit, KEY)
    print(f"\n{comparison}\n")
    return comparison


def two_coins():
    heading("Two coins: 5, 9, 8, 4 and 7 heads in ten tosses")
    case, start = CASES["two_coins"], {"prob": np.array([0.6, 0.5])}
    first = jaxem.EM(case.model).at(start, *case.args).posterior("component")[0, 0]
    print(f"From (0.6, 0.5), the first round is coin A's with probability {first:.3f}.")
    for num_steps in (1, 10):
        fit = plain_em(case.model, start, num_steps).run(KEY, *case.args)
        print(f"Step {num_steps} gives {fit.params['prob'].round(3)}.")
    comparison = check(fit)

    figure, (left, middle, right) = panels(3)
    plot.history(fit, ax=left)
    plot.bound(fit, num_steps=2, ax=middle)
    plot.marginals(comparison, "prob", ax=right)
    save(figure, "two_coins")
    return comparison


def three_coins():
    heading("Three coins: HHH, TTT, HHH, TTT, HHH")
    case = CASES["three_coins"]
    start = {"weights": np.array([0.3, 0.7]), "prob": np.array([0.3, 0.6])}
    fit = plain_em(case.model, start, 6).run(KEY, *case.args)
    print(
        f"The first coin picks the other two with chances {fit.params['weights'].round(3)}, and "
        f"theirs of heads are {fit.params['prob'].round(3)}: an optimum on the boundary."
    )
    comparison = check(fit)

    figure, (left, right) = panels(2)
    plot.history(fit, ax=left)
    plot.marginals(comparison, "prob", ax=right)
    save(figure, "three_coins")
    return comparison


def two_gaussians():
    heading("Two Gaussians: 200 draws of mean 2, sd 1 and 600 of mean -1, sd 0.8")
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(2, 1, 200), rng.normal(-1, 0.8, 600)])
    start = {"weights": np.array([0.3, 0.7]), "mean": np.array([3.0, -2.0]), "sd": np.ones(2)}
    fit = plain_em(models.gaussian_mixture, start, 20).run(KEY, x, 2)
    print(f"20 plain steps raise the log-likelihood from {fit.history[0]:.3f}", end=" ")
    print(f"to {fit.log_likelihood:.3f}.")
    comparison = check(fit)

    figure, (left, middle, right) = panels(3)
    grid = np.linspace(x.min() - 0.7, x.max() + 0.7, 300)
    for ax in (left, right):
        ax.plot(grid, gaussian_kde(x)(grid), "--", color="C3", label="kernel density")
    left.plot(x, np.zeros_like(x), "|", color="0.3", alpha=0.3)
    left.set(xlabel="x", ylabel="kernel density")
    left.spines[["top", "right"]].set_visible(False)
    plot.history(fit, ax=middle)
    plot.density(fit, ax=right)
    save(figure, "two_gaussians")
    return comparison


def old_faithful():
    heading("Old Faithful: two components with full covariances")
    case = CASES["faithful_k2_full"]
    fit = jaxem.EM(case.model, progress_bar=False).run(KEY, *case.args)
    print(f"Log-likelihood {fit.log_likelihood:.6f}; mclust has {case.reference['loglik']:.6f}.")
    comparison = check(fit)

    figure, (left, right) = panels(2, height=4.0)
    plot.ellipses(fit, ax=left).set(xlabel="eruption (minutes)", ylabel="wait (minutes)")
    plot.marginals(comparison, ax=right)
    save(figure, "faithful")
    return comparison


def main():
    examples = two_coins, three_coins, two_gaussians, old_faithful
    verdicts = {example.__name__: example().verdict for example in examples}
    heading("Verdicts")
    for name, verdict in verdicts.items():
        print(f"{name.replace('_', ' '):<15}{verdict}")
    raise SystemExit("disagrees" in verdicts.values())


if __name__ == "__main__":
    main()
