"""Data and assertions that several test files share."""

import contextlib
import re

import jax
import numpy as np
import pytest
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


def score(model, *args):
    """The log-likelihood at the first start."""
    em = jaxem.EM(model)
    return em.at(em.init(KEY, *args).params, *args).log_likelihood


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


def forward_backward(log_initial, log_transition, log_emission):
    forward, backward = np.zeros((2, *log_emission.shape))
    forward[0] = log_initial + log_emission[0]
    for t in range(1, len(forward)):
        forward[t] = np.logaddexp.reduce(forward[t - 1][:, None] + log_transition) + log_emission[t]
        ahead = log_emission[-t] + backward[-t]
        backward[-t - 1] = np.logaddexp.reduce(log_transition + ahead, 1)
    total = np.logaddexp.reduce(forward[-1])
    pairs = forward[:-1, :, None] + log_transition + (log_emission + backward)[1:, None]
    return total, np.exp(forward + backward - total), np.exp(pairs - total).sum(0)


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


def _assert_rising(objectives):
    objectives = np.asarray(objectives)
    assert np.isfinite(objectives).all()
    assert (np.diff(objectives) >= -1e-10 * (1 + np.abs(objectives[1:]))).all()


def assert_never_falls(fit):
    """The history holds each objective as computed, so a step that lost would show."""
    _assert_rising(fit.history)
    assert fit.history[-1] == fit.objective


def assert_updates_never_fall(em, objective, *args, **kwargs):
    """Along plain EM steps, by an `objective` of the parameters that is computed elsewhere."""
    state, objectives = em.init(KEY, *args, **kwargs), []
    for _ in range(8):
        objectives.append(objective({name: np.asarray(x) for name, x in state.params.items()}))
        state, _ = em.update(state, *args, **kwargs)
    _assert_rising(objectives)
    assert objectives[-1] > objectives[0]


def assert_names(error, *words):
    """Each word, a regular expression, stands in the message on its own."""
    for word in words:
        assert re.search(rf"(?<!\w)(?:{word})(?!\w)", str(error)), f"{word!r} is not in: {error}"


def assert_right(model, params, *args):
    brute.assert_matches(jaxem.EM(model).at(params, *args), brute.tabulate(model, params, *args))


def assert_refused(site, model, params, *args):
    with pytest.raises(jaxem.ModelError) as refusal:
        jaxem.EM(model).at(params, *args)
    assert_names(refusal.value, site)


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
