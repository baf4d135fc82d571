"""Generated programs against their own likelihoods, written in SciPy."""

from functools import cache

import numpy as np
import pytest

import jaxem
from random_programs import generate
from support import KEY, assert_never_falls, assert_updates_never_fall

pytestmark = pytest.mark.parametrize("program", generate(24, seed=0), ids=str)


@cache
def fitted(program):
    em = jaxem.EM(program.model, init_params=program.truth, num_starts=1)
    fit = em.run(KEY, **program.data)
    return fit, {name: np.asarray(value) for name, value in fit.params.items()}


def largest_gain(program, params, step=1e-4):
    """The most that a Newton step along any one coordinate would add to the objective."""
    centre, gains = program.objective(params), []
    for name, kind in program.kinds.items():
        value = params[name]
        for direction in np.eye(value.size).reshape(-1, *value.shape):
            up, down = (
                program.objective({**params, name: kind.move(value, size * direction)})
                for size in (step, -step)
            )
            slope, curvature = (up - down) / (2 * step), (2 * centre - up - down) / step**2
            # The floor keeps rounding noise along a flat direction from counting as a gain.
            gains.append(slope**2 / (2 * max(curvature, 1e-2)))
    return max(gains)


def test_the_likelihood_and_the_objective(program):
    fit, params = fitted(program)
    # NumPyro's negative binomial uses JAX's betaln, which is off by up to 6e-7 for each row.
    rel = 1e-7 if program.family == "NegativeBinomial" else 1e-8
    assert float(fit.log_likelihood) == pytest.approx(program.log_likelihood(params), rel=rel)
    assert float(fit.objective) == pytest.approx(program.objective(params), rel=rel)
    assert float(fit.history[0]) == pytest.approx(program.objective(program.truth), rel=rel)


def test_the_objective_never_falls(program):
    assert_never_falls(fitted(program)[0])
    em = jaxem.EM(program.model, init_params=program.truth)
    assert_updates_never_fall(em, program.objective, **program.data)


def test_the_gradient_vanishes_at_the_fit(program):
    fit, params = fitted(program)
    assert fit.converged
    assert largest_gain(program, params) < 1e-5


def test_the_posterior_and_the_parameter_count(program):
    fit, params = fitted(program)
    assert fit.num_params == sum(kind.count(params[name]) for name, kind in program.kinds.items())
    if program.structure != "none":
        posterior = np.asarray(fit.posterior("y" if program.structure == "unnamed" else "z"))
        expected = program.posterior(params)
        if (program.structure, program.missing) == ("unnamed", "mask"):
            expected[np.isnan(program.data["y"].reshape(len(expected), -1)).all(1)] = (
                1 / 2
            )  # the latent is absent with its site
        np.testing.assert_allclose(posterior, expected, atol=1e-8)
