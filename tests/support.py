"""Data and assertions that several test files share."""

import contextlib
import re

import jax
import numpy as np
from scipy import optimize, special, stats

import brute
import jaxem

KEY = jax.random.key(0)
REFUSALS = (jaxem.ModelError, jaxem.DataError)


def q(n):
    """A standard normal sample with no noise in it: n evenly spaced quantiles."""
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


# Two clusters so far apart that the fit is each one's own mean and sd.
Y = np.concatenate([q(200), 8 + q(200)])
Y_LABELS = np.repeat([0, 1], 200)
Y_SD = q(200).std()


def run(model, *args, **kwargs):
    """A fit with default settings."""
    return jaxem.EM(model).run(KEY, *args, **kwargs)


def plain_em(model, num_steps, start=None):
    """Exactly this many textbook steps from one start."""
    return jaxem.EM(
        model, init_params=start, num_starts=1, accelerate=False, tol=0, max_steps=num_steps
    )


def arrays(**params):
    return {name: np.array(value, dtype=float) for name, value in params.items()}


def mixture_log_likelihood(weights, log_densities):
    """`log_densities` has a row per observation and a column per component."""
    return special.logsumexp(log_densities, b=weights, axis=1).sum()


def two_normals(x, logit, means, sds=1.0):
    """The log-likelihood of two normals, the second with log odds `logit`."""
    weights = special.expit([-logit, logit])
    return mixture_log_likelihood(weights, stats.norm.logpdf(x[:, None], means, sds))


def maximum(function, start):
    """The largest value near `start`, found by SciPy without derivatives."""
    options = {"xatol": 1e-7, "fatol": 1e-9, "maxfev": 10_000}
    result = optimize.minimize(lambda v: -function(v), start, method="Nelder-Mead", options=options)
    assert result.success
    return -result.fun


def assert_params(params, expected, **tolerance):
    assert params.keys() == expected.keys()
    for name, value in expected.items():
        assert np.shape(params[name]) == np.shape(value), name
        np.testing.assert_allclose(params[name], value, err_msg=name, **tolerance)


def assert_never_falls(fit):
    history = np.asarray(fit.history)
    assert np.isfinite(history).all()
    assert (np.diff(history) >= -1e-10 * (1 + np.abs(history[1:]))).all()


def assert_names(error, *words):
    """Each word, a regular expression, stands in the message on its own."""
    for word in words:
        assert re.search(rf"(?<!\w)(?:{word})(?!\w)", str(error)), f"{word!r} is not in: {error}"


def assert_right_or_refused(site, model, params, *args):
    """For programs that jaxem need not support, but may not get wrong."""
    table = brute.tabulate(model, params, *args)
    try:
        fit = jaxem.EM(model).at(params, *args)
    except jaxem.ModelError as error:
        assert_names(error, site)
    else:
        brute.assert_matches(fit, table)


@contextlib.contextmanager
def compilations():
    """Collects the name of each function that JAX compiles."""
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
