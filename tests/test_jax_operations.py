"""JAX's operations mean in a fit what they mean outside it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import brute
import jaxem
from support import KEY, REFUSALS, assert_names, q, score

X = 2 + q(40)


def once(model, *args):
    return jaxem.EM(model, num_starts=1).run(KEY, *args)


def located(function, start=1.0):
    def model(x):
        a = param("a", start)
        with plate("rows", len(x)):
            sample("x", dist.Normal(function(a), 1.0), obs=x)

    return model


def by_bisection(a):
    """The root of r ** 3 + r = a. It has no slope of its own."""

    def halve(_, ends):
        middle = sum(ends) / 2
        is_low = middle**3 + middle < a
        return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

    return lax.fori_loop(0, 60, halve, (0 * a - 10, 0 * a + 10))[0]


def root_with_rule(kind):
    if kind == "custom_root":
        return lambda a: lax.custom_root(
            lambda r: r**3 + r - a, 0 * a, lambda *_: by_bisection(a), lambda g, y: y / g(1.0)
        )
    root = getattr(jax, kind)(by_bisection)
    if kind == "custom_vjp":
        root.defvjp(lambda a: (root(a), root(a)), lambda r, g: (g / (3 * r * r + 1),))
    else:
        root.defjvp(lambda a, da: (root(*a), da[0] / (3 * root(*a) ** 2 + 1)))
    return root


@pytest.mark.parametrize("kind", ["custom_vjp", "custom_jvp", "custom_root"])
def test_a_derivative_rule_gives_the_slope_and_the_curvature(kind):
    fit = once(located(root_with_rule(kind)), X)
    assert fit.params["a"] == pytest.approx(10, abs=1e-3)
    assert fit.standard_errors()["a"] == pytest.approx(13 / np.sqrt(len(X)), rel=1e-3)


def test_a_derivative_rule_on_rows_under_a_latent():
    root = root_with_rule("custom_vjp")

    def model(u, x):
        a = param("a", 1.0)
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(0.5))
            sample("x", dist.Normal(root(a * u) + 20 * z, 0.1), obs=x)

    r = np.linspace(1, 2, 10)
    assert once(model, (r**3 + r) / 3, r + 20 * (np.arange(10) % 2)).params["a"] == pytest.approx(3)


def test_functions_that_differ_only_in_their_rule_do_not_share_code():
    def with_slope(slope):
        same = jax.custom_jvp(lambda a: a + 0)
        same.defjvp(lambda a, da: (same(*a), slope * da[0]))
        return jaxem.EM(located(same)).at({"a": 2.0}, X).standard_errors()["a"]

    errors = [with_slope(1.0), with_slope(2.0)]
    np.testing.assert_allclose(errors, np.array([1, 0.5]) / np.sqrt(len(X)))


def test_a_rule_that_closes_over_a_parameter_is_refused():
    def model(x):
        a = param("a", 1.0)
        scaled = jax.custom_jvp(lambda b: a * b)
        scaled.defjvp(lambda b, db: (b[0], db[0]))
        sample("x", dist.Normal(scaled(param("b", 1.0)), 1.0), obs=x)

    with pytest.raises(jaxem.ModelError, match="closes over"):
        once(model, X)


@pytest.mark.parametrize("branching", ["on a parameter", "by row", "on a latent"])
def test_an_untaken_branch_may_be_nan(branching):
    def signed_root(a, u):
        return lax.cond(a > 0, lambda: jnp.sqrt(a) * u, lambda: -jnp.sqrt(-a) * u)

    def model(u, x):
        a = param("a", 1.0)
        with plate("rows", len(x)):
            if branching == "on a parameter":
                mean = signed_root(a, u)
            elif branching == "by row":
                mean = jax.vmap(signed_root, (0, None))(a * u * abs(u), 1.0)
            else:
                z = sample("z", dist.Bernoulli(1.0))
                mean = jax.vmap(signed_root)(a * (2 * z - 1), u)
            sample("x", dist.Normal(mean, 1.0), obs=x)

    fit = once(model, q(10), 2 * q(10))
    assert fit.converged
    assert fit.params["a"] == pytest.approx(4, abs=1e-4)


@pytest.mark.parametrize("choose", [jnp.where, "cond"])
def test_an_untaken_branch_may_make_nan_of_the_data(choose):
    def model(u, x):
        a = param("a", 1.0)
        by_cond = jax.vmap(lambda u: lax.cond(u > 0, lambda: a * jnp.sqrt(u), lambda: a))
        mean = by_cond(u) if choose == "cond" else choose(u > 0, a * jnp.sqrt(u), a)
        with plate("rows", len(x)):
            sample("x", dist.Normal(mean), obs=x)

    assert once(model, np.array([-1.0, 4, 9]), np.array([2.0, 4, 6])).params["a"] == pytest.approx(
        2
    )


MATRIX = np.array([[2.0, 5.0], [1.0, 3.0]])
FACTORISATIONS = {
    "lower": lambda m: jax.scipy.linalg.cholesky(m, lower=True),
    "upper": lambda m: jax.scipy.linalg.cholesky(m.T),
    "symmetrised": lambda m: jnp.linalg.cholesky(m + 2 * jnp.eye(2)),
    **{
        f"solve {lower} {left} {flip} {unit}": lambda m, o=(left, lower, flip, False, unit): (
            lax.linalg.triangular_solve(
                m,
                m + 1,
                left_side=o[0],
                lower=o[1],
                transpose_a=o[2],
                conjugate_a=o[3],
                unit_diagonal=o[4],
            )
        )
        for lower, left, flip, unit in np.array(list(np.ndindex(2, 2, 2, 2)), bool).tolist()
    },
}


def test_stand_ins_do_what_their_primitives_do():
    def every(a):
        return jnp.concatenate([f(a * MATRIX).ravel() for f in FACTORISATIONS.values()])

    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(every)(1.0))
    fit = jaxem.EM(located(every)).at({"a": 1.0}, expected)
    np.testing.assert_allclose(fit.pointwise_log_likelihood(), stats.norm.logpdf(0), rtol=1e-12)


def matrices(m):
    return jnp.eye(2) * (2 + m[:, None, None] ** 2) + 0.5


def double_until_large(m):
    return lax.while_loop(lambda v: v < 5, lambda v: 2 * v, 1 + m * m)


ROW_WISE = {
    "interp": lambda m: jnp.interp(m, jnp.array([-2.0, 0.1, 3.0]), jnp.array([1.0, 0.0, 5.0])),
    "solve": lambda m: jnp.linalg.solve(matrices(m), jnp.ones((len(m), 2, 1)))[:, 0, 0],
    "inverse": lambda m: jnp.linalg.inv(matrices(m))[:, 0, 1],
    "expm": lambda m: jax.scipy.linalg.expm(matrices(m) / 4)[:, 0, 1],
    "fori_loop": lambda m: lax.fori_loop(0, 3, lambda i, v: jnp.sin(v) + i * m, m),
    "while_loop": jax.vmap(double_until_large),
    "scan": lambda m: lax.scan(lambda v, t: (v * m + t,) * 2, m, jnp.arange(3.0))[1].sum(0),
    "map": lambda m: lax.map(jnp.tanh, m),
    "flattened": lambda m: jnp.sin(jnp.outer(m, jnp.arange(3.0)).ravel()).reshape(-1, 3).sum(1),
    "flattened last": lambda m: jnp.sin(jnp.stack([m, 2 * m]).ravel()).reshape(2, -1).sum(0),
    "fft": lambda m: jnp.fft.rfft(jnp.stack([m, m * m, 1 + m], -1))[:, 1].real,
    "top_k": lambda m: lax.top_k(jnp.stack([m, m * m], -1), 1)[0][:, 0],
}


def mixture_through(function):
    def model(u, x):
        mean = param("mean", jnp.array([-0.7, 1.1]))
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(0.4))
            sample("x", dist.Normal(function(mean[z] + u), 1.0), obs=x)

    return model


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_operations(name):
    model, u, x = mixture_through(ROW_WISE[name]), q(6) / 3, q(6)[::-1]

    def total(mean):
        logs = [dist.Normal(ROW_WISE[name](m + u)).log_prob(x) for m in mean]
        return jnp.logaddexp(np.log(0.6) + logs[0], np.log(0.4) + logs[1]).sum()

    def ours(mean):
        return jaxem.EM(model).at({"mean": mean}, u, x).log_likelihood

    with jax.enable_x64(True):
        mean = np.array([-0.7, 1.1])
        value, slope = jax.jit(jax.value_and_grad(ours))(mean)
        expected = jax.jit(lambda mean: (total(mean), jax.jacfwd(total)(mean)))(mean)
        np.testing.assert_allclose(value, expected[0], rtol=1e-10)
        np.testing.assert_allclose(slope, expected[1], rtol=1e-8, atol=1e-12)


def test_a_while_loop_on_a_parameter_is_fitted():
    fit = once(located(lambda a: double_until_large(a) - 3.5, 0.5), X)
    assert fit.params["a"] == pytest.approx(np.sqrt(5.5 / 4 - 1), abs=1e-5)


ACROSS_ROWS = {
    "a loop that rolls": lambda m: lax.fori_loop(0, 2, lambda _, v: jnp.roll(v, 1), m),
    "a loop that swaps in": lambda m: lax.fori_loop(0, 2, lambda _, v: (v[1], m[::-1]), (m, m))[0],
    "a scan over rows": lambda m: lax.scan(lambda c, v: (c + v, c), 0.0, m)[1],
    "a shared condition": lambda m: lax.while_loop(lambda v: v.max() < 9, lambda v: v + 1, m),
    "one system": lambda m: jnp.linalg.solve(jnp.eye(len(m)) + 1, m),
    "a reshape that mixes": lambda m: jnp.stack([m, m]).reshape(-1, 2).sum(1),
    "interp along rows": lambda m: jnp.interp(jnp.arange(6.0) / 2, jnp.arange(6.0), m),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_operations_across_rows_are_refused(name):
    with pytest.raises(jaxem.ModelError, match="rows interact"):
        jaxem.EM(mixture_through(ACROSS_ROWS[name])).explain(q(6), q(6))


def indexed(look_up, latent=None):
    def model(group, x):
        mean = param("mean", jnp.array([0.0, 4.0, 9.0]))
        with plate("rows", len(x)):
            z = sample("z", latent or dist.Bernoulli(0.5))
            sample("x", dist.Normal(look_up(mean, z, group), 1.0), obs=x)

    return model


GROUP = np.array([0, 2, 3, 1])
OUT_OF_RANGE = {
    "a shifted latent": (lambda mean, z, g: mean[z + 2], "'z'"),
    "take": (lambda mean, z, g: jnp.take(mean, 3 * z), "'z'"),
    "a table of indices": (lambda mean, z, g: mean[jnp.array([0, 3])[z]], "'z'"),
    "a latent plus data": (lambda mean, z, g: mean[z + g % 3], "'z'"),
    "a latent under vmap": (lambda mean, z, g: jax.vmap(lambda i: mean[i])(z + 2), "'z'"),
    "a scatter": (lambda m, z, g: jax.vmap(lambda i: m.at[i].set(1).sum())(3 * z), "'z'"),
    "data": (lambda mean, z, g: mean[g], "index 2"),
    "data below the start": (lambda mean, z, g: mean[-2 - g % 3], "index 1"),
    "data in a fixed table": (lambda mean, z, g: mean[z] * jnp.arange(3.0)[g], "index 2"),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_refused(name):
    look_up, named = OUT_OF_RANGE[name]
    with pytest.raises(REFUSALS, match="out of range") as refusal:
        jaxem.EM(indexed(look_up)).explain(GROUP, q(4))
    assert_names(refusal.value, named)


ON_PURPOSE = {
    "clipped": lambda mean, z, g: jnp.take(mean, g, mode="clip") + z,
    "clipped twice": lambda m, z, g: sum(jnp.take(t, g, mode="clip") for t in (m, m[:2])) + z,
    "clipped and added": lambda mean, z, g: jnp.take(mean, g, mode="clip") + (z + g),
    "filled": lambda mean, z, g: jnp.take(mean, g, mode="fill", fill_value=-1.0) + z,
    "guarded by data": lambda mean, z, g: jnp.where(g < 3, mean[g], z),
    "guarded by the latent": lambda mean, z, g: jnp.where(z == 0, mean[3 * z], -1),
    "from the end": lambda mean, z, g: mean[z - 1],
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_an_index_that_is_clipped_filled_or_unused(name):
    model, params = indexed(ON_PURPOSE[name]), {"mean": np.array([0.0, 4.0, 9.0])}
    expected = brute.tabulate(model, params, GROUP, q(4)).log_likelihood
    assert score(model, GROUP, q(4)) == pytest.approx(expected)


def test_a_state_that_indexes_past_the_end_is_refused_with_its_step():
    def model(x):
        mean = param("mean", jnp.zeros(2))

        def step(previous, x):
            state = sample("state", dist.Categorical(jnp.ones((2, 3))[previous] / 3))
            sample("x", dist.Normal(mean[state % 2]), obs=x)
            return state, None

        scan(step, 0, x)

    with pytest.raises(jaxem.ModelError, match=r"index 1.*'state' can be 2"):
        score(model, q(5))


def test_a_gap_with_a_bad_index_is_fitted_but_not_imputed():
    fit = once(indexed(lambda mean, z, g: mean[g] + z), GROUP, np.array([1, 2, np.nan, 3]))
    with pytest.raises(jaxem.DataError, match=r"index 2.*out of range"):
        fit.impute("x")


def test_keys():
    def model(x, key):
        a, b = (param(name, lambda key: jax.random.normal(key)) for name in "ab")
        with plate("rows", len(x)):
            sample("x", dist.Normal(a + b * jax.random.uniform(key, dtype=np.float32)), obs=x)

    start = jaxem.EM(model).init(KEY, X, KEY).params
    assert start["a"] != start["b"]
    fit = jaxem.EM(model).at({"a": 0.0, "b": 1.0}, X, KEY)
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(X, jax.random.uniform(KEY)).sum())


def test_a_draw_with_no_seed_is_refused_and_one_with_a_seed_is_a_constant():
    noisy = located(lambda a: a + jax.random.randint(numpyro.prng_key(), (), 1, 2))
    with pytest.raises(jaxem.ModelError, match=r"'x'.*seed"):
        score(noisy, X)
    assert score(handlers.seed(noisy, 0), X) == pytest.approx(stats.norm.logpdf(X, 2).sum())


def test_fits_in_threads_are_right_and_leave_numpyro_as_it_was():
    def model(x):
        mean = param("mean", jnp.zeros(2))
        with plate("rows", len(x)):
            z = sample("z", dist.Bernoulli(0.5))
            for j in range(4):
                sample(f"x{j}", dist.Normal(mean[z]), obs=x[:, j])

    tables = [i + q(4 * (3 + i % 2)).reshape(-1, 4) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        fits = pool.map(lambda x: jaxem.EM(model).at({"mean": np.arange(2.0)}, x), tables)
    for fit, x in zip(fits, tables, strict=True):
        logs = [stats.norm.logpdf(x, mean).sum(1) for mean in (0, 1)]
        assert fit.log_likelihood == pytest.approx(special.logsumexp(logs, 0, 0.5).sum())
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0)
    with numpyro.validation_enabled(False):
        score(model, tables[0])
        assert dist.Normal(0.0, -1.0).scale == -1
