"""NumPyro's idioms for chains, masks and priors, against sums over every path."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from scipy import special, stats

import jaxem
from jaxem.models.parts import positive
from support import KEY, q, score

COUNTS = np.array([1, 0, 7, 9, 2])
MOVES, RATE = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([1.0, 8.0])
GAPS = np.full(2, np.nan)


def paths(length):
    return np.array(list(itertools.product((0, 1), repeat=length)))


def chain(counts, labels=None, length=None, start=0):
    rate = param("rate", jnp.array(RATE), constraint=constraints.positive)

    def step(previous, row):
        probs = jnp.array(MOVES)[0 if previous is None else previous]
        state = sample("state", dist.Categorical(probs), obs=row[1])
        sample("count", dist.Poisson(rate[state]), obs=row[0])
        return state, None

    scan(step, start, (counts, labels), length=length)


def chain_by_hand(counts, labels=np.nan):
    path = paths(len(counts))
    logs = np.log(MOVES[np.pad(path, ((0, 0), (1, 0)))[:, :-1], path])
    logs += np.nan_to_num(stats.poisson.logpmf(counts, RATE[path]))
    return special.logsumexp(logs.sum(1)[~(abs(path - labels) > 0).any(1)])


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute])
def test_a_series_shorter_than_its_scan_ends_in_gaps(handler):
    model = handler(chain, {"count": COUNTS, "state": np.array([0, 1])})
    fit = jaxem.EM(model).at({"rate": RATE}, None, None, 7)
    labels = np.r_[0, 1, np.full(5, np.nan)]
    assert fit.log_likelihood == pytest.approx(chain_by_hand(np.r_[COUNTS, GAPS], labels))
    assert fit.sample_size == len(COUNTS)
    np.testing.assert_allclose(fit.impute("count")[-2:], fit.posterior("state")[-2:] @ RATE, 1e-6)
    with pytest.raises(jaxem.DataError, match="'count' is given 5 steps"):
        score(model, None, None, 4)


@pytest.mark.parametrize("divider", ["/", ".", "_", ""])
def test_partial_labels_in_scopes(divider):
    def model(first, second):
        handlers.scope(chain, "a", divider)(COUNTS, first)
        handlers.scope(chain, "b", divider)(COUNTS, second)

    first, second = np.array([0, np.nan, np.nan, 1, np.nan]), np.array([1.0, 0, 1, 1, 0])
    expected = chain_by_hand(COUNTS, first) + chain_by_hand(COUNTS, second)
    assert score(model, first, second) == pytest.approx(expected)


def test_partial_labels_where_the_model_uses_numpy_on_its_data():
    labels = np.array([0, np.nan, np.nan, 1, np.nan])

    def model(counts, labels):
        with plate("rows", len(counts)):
            z = sample("z", dist.Bernoulli(0.5), obs=labels)
            sample("count", dist.Poisson(positive("rate") + 7 * z), obs=np.abs(counts))

    logs = stats.poisson.logpmf(COUNTS[:, None], RATE) + np.log(0.5)
    logs[abs(labels[:, None] - [0, 1]) > 0] = -np.inf
    assert score(model, COUNTS, labels) == pytest.approx(special.logsumexp(logs, 1).sum())


def test_each_observed_value_keeps_its_dtype_unless_it_is_an_index():
    def model(group, treated, x):
        with plate("rows", len(x)):
            group = sample("group", dist.Bernoulli(0.5), obs=group)
            treated = sample("treated", dist.Bernoulli(0.5), obs=treated)
            mean = param("mean", jnp.array([0.0, 1.0]))[group] + jnp.full_like(treated, 0.5)
            sample("x", dist.Normal(mean), obs=x)

    found = score(model, np.array([0.0, 1.0]), np.ones(2), np.array([0.5, 1.5]))
    assert found == pytest.approx(4 * np.log(0.5) + 2 * stats.norm.logpdf(0))


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_first_carry_of_none(length):
    counts = COUNTS[:length]
    assert score(chain, counts, None, None, None) == pytest.approx(chain_by_hand(counts))
    assert jaxem.EM(chain).explain(counts, start=None).updates["rate"].closed_form


def test_a_first_step_that_carries_something_else():
    def model(counts):
        def step(carry, count):
            state = sample("state", dist.Bernoulli(0.2 if carry is None else carry))
            sample("count", dist.Poisson(positive("rate") + 7 * state), obs=count)
            return jnp.where(state, 0.5, 0.1) if carry is None else jnp.array(MOVES)[state, 1], None

        scan(handlers.substitute(step, {"rate": 1.0}), None, counts)

    path = paths(4)
    probs = np.column_stack([0.2 + 0 * path[:, 0], 0.1 + 0.4 * path[:, 0], MOVES[path[:, 1:3], 1]])
    logs = stats.bernoulli.logpmf(path, probs) + stats.poisson.logpmf(COUNTS[:4], RATE[path])
    assert score(model, COUNTS[:4]) == pytest.approx(special.logsumexp(logs.sum(1)))


def test_sites_that_differ_between_steps_are_refused_by_name():
    def model(x):
        def step(previous, x):
            if previous is not None:
                sample("x", dist.Normal(previous), obs=x)
            return x, None

        scan(step, None, x)

    with pytest.raises(jaxem.ModelError, match="'x' is not the same in the first step"):
        score(model, q(4))


@pytest.mark.parametrize(("order", "lengths"), [(2, [5, 3, 1]), (3, [5, 2, 4]), (2, [2, 2, 1])])
def test_ragged_chains_of_higher_order(order, lengths):
    table = np.random.default_rng(0).uniform(0.1, 0.9, (2,) * order)
    start, counts = (1, 0, 1)[:order], np.column_stack([COUNTS, COUNTS[::-1], COUNTS])

    def model(counts, lengths):
        ones = param("ones", jnp.array(table), constraint=constraints.unit_interval)

        def step(past, inputs):
            with plate("sequences", 3), handlers.mask(mask=inputs[0] < lengths):
                state = sample("state", dist.Bernoulli(ones[past]))
                sample("count", dist.Poisson(jnp.array(RATE)[state]), obs=inputs[1])
            return (*past[1:], state), None

        first = tuple(jnp.full(3, each, np.int32) for each in start) if order == 2 else start
        scan(step, first, (jnp.arange(len(counts)), counts), history=order)

    args = counts[: max(lengths)], np.array(lengths)
    fit, seen = jaxem.EM(model).at({"ones": table}, *args), np.zeros((*table.shape, 2))
    assert fit.latent_sites == list(fit.decode()) == ["state"]
    for i, length in enumerate(lengths):
        path = paths(length)
        whole = np.column_stack([np.tile(start, (len(path), 1)), path])
        past = tuple(whole[:, lag : lag + length] for lag in range(order))
        logs = stats.bernoulli.logpmf(path, table[past])
        logs = (logs + stats.poisson.logpmf(counts[:length, i], RATE[path])).sum(1)
        assert fit.pointwise_log_likelihood()[i] == pytest.approx(special.logsumexp(logs))
        weights = special.softmax(logs)
        np.testing.assert_allclose(fit.posterior("state")[:length, i, 1], weights @ path)
        np.testing.assert_array_equal(fit.decode()["state"][:length, i], path[logs.argmax()])
        np.add.at(seen, (*past, path), weights[:, None])
    em = jaxem.EM(model)
    moved = em.update(em.init(KEY, *args), *args)[0].params["ones"]
    visited = seen.sum(-1) > 0
    np.testing.assert_allclose(moved[visited], seen[visited, 1] / seen[visited].sum(-1))


def late_entry(counts, present, after=lambda state, *_: state):
    rate = param("rate", jnp.array(RATE), constraint=constraints.positive)

    def step(previous, inputs):
        with plate("sequences", counts.shape[1]), handlers.mask(mask=inputs[1]):
            state = sample("state", dist.Categorical(jnp.array(MOVES)[previous]))
            sample("count", dist.Poisson(rate[state]), obs=inputs[0])
        return after(state, previous, inputs[1]), None

    scan(step, jnp.zeros(counts.shape[1], int), (counts, present))


PRESENT = np.array([[0, 0, 1, 1, 1], [1, 0, 0, 1, 0], [1, 1, 0, 0, 0], [0, 1, 1, 1, 1]], bool)


@pytest.mark.parametrize("copies", [1, 2000], ids=["few", "enough for the fast kernel"])
def test_a_masked_state_that_the_next_step_reads_has_weight_one(copies):
    expected, path = [], paths(5)
    for present in PRESENT:
        logs = np.log(MOVES[np.pad(path, ((0, 0), (1, 0)))[:, :-1], path])
        logs += stats.poisson.logpmf(COUNTS, RATE[path])
        unread = ~present & ~np.r_[present[1:], False]
        expected.append(special.logsumexp(logs @ present) - unread.sum() * np.log(2))
    present = np.tile(PRESENT.T, copies)
    fit = jaxem.EM(late_entry).at({"rate": RATE}, COUNTS[:, None] * present, present)
    np.testing.assert_allclose(fit.pointwise_log_likelihood()[:4], expected)
    assert fit.log_likelihood == pytest.approx(copies * sum(expected))


def test_a_masked_state_that_the_carry_replaces_is_not_read():
    present = PRESENT[[0, 2, 3]].T
    args = COUNTS[:, None] * present, present
    expected = sum(chain_by_hand(COUNTS[each]) for each in present.T)
    found = score(late_entry, *args, lambda state, _, there: jnp.where(there, state, 0))
    assert found == pytest.approx(expected)
    with pytest.raises(jaxem.ModelError, match=r"'state'.*holds"):
        score(late_entry, *args, lambda state, previous, there: jnp.where(there, state, previous))


def test_a_masked_latent_in_long_format_counts_only_where_it_is_read():
    def model(owner, x):
        with plate("owners", 3), handlers.mask(mask=jnp.array([True, False, False])):
            z = sample("z", dist.Bernoulli(0.3))
        with plate("rows", len(x)):
            sample("x", dist.Normal(param("gap", 2.0) * z[owner]), obs=x)

    density = stats.norm.pdf(np.array([[0.5], [1.5]]), [0, 2])
    expected = np.log(density[0] @ [0.7, 0.3]) + np.log(density[1].sum())
    assert score(model, np.array([0, 1, 2]), np.r_[0.5, 1.5, np.nan]) == pytest.approx(expected)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_latent_that_another_masks_may_be_read_only_under_that_mask(is_inside):
    def model(x):
        with plate("rows", len(x)):
            a = sample("a", dist.Bernoulli(0.5))
            b = sample("b", dist.Bernoulli(0.3).mask(a == 1))
            sample("x", dist.Normal(param("gap", 2.0) * b).mask(a >= is_inside), obs=x)

    if is_inside:
        expected = np.log(0.5 + 0.5 * stats.norm.pdf(q(3)[:, None], [0, 2]) @ [0.7, 0.3]).sum()
        assert score(model, q(3)) == pytest.approx(expected)
    else:
        with pytest.raises(jaxem.ModelError, match=r"'b'.*another latent masks it"):
            score(model, q(3))


def test_a_sparse_prior_has_a_closed_form_mode_with_the_jacobian():
    def model(level, count):
        probs, rate = (
            sample("probs", dist.Dirichlet(jnp.full(3, 0.1))),
            sample("rate", dist.Gamma(0.5)),
        )
        with plate("rows", len(level)):
            sample("level", dist.Categorical(probs), obs=level)
            sample("count", dist.Poisson(rate), obs=count)

    em, data = jaxem.EM(model, jacobian=True), (np.array([0, 0, 1]), np.zeros(3, int))
    fit = em.run(KEY, *data)
    assert all(update.closed_form for update in em.explain(*data).updates.values())
    probs, rate = np.array([2.1, 1.1, 0.1]) / 3.3, 0.5 / 4
    np.testing.assert_allclose(fit.params["probs"], probs)
    assert fit.params["rate"] == pytest.approx(rate)
    prior = stats.dirichlet.logpdf(probs, [0.1] * 3) + stats.gamma.logpdf(rate, 0.5)
    jacobian = np.log(probs).sum() + np.log(rate)
    assert fit.objective - fit.log_likelihood == pytest.approx(prior + jacobian)
    assert jaxem.compare(fit, KEY, num_starts=1, num_samples=0).agrees


@pytest.mark.parametrize("spelling", ["site", "factor"])
def test_a_shifted_density_is_zero_below_its_shift(spelling):
    def model(x):
        rate = positive("rate")
        with plate("rows", len(x)):
            shift = AffineTransform(5.0 * sample("z", dist.Bernoulli(0.5)), 1)
            if spelling == "site":
                sample("x", dist.TransformedDistribution(dist.Gamma(2.0, rate), shift), obs=x)
            else:
                factor("x", dist.Exponential(rate).log_prob(shift.inv(x)))

    fit = jaxem.EM(model, num_starts=1).run(KEY, np.array([0.1, 0.3, 5.1, 5.3]))
    assert fit.params["rate"] == pytest.approx(10 if spelling == "site" else 5, rel=1e-5)


def test_a_fit_does_not_leave_the_range_of_an_argument():
    def model(x):
        gate = param("gate", 0.3)
        with plate("rows", len(x)):
            sample("x", dist.ZeroInflatedPoisson(gate, 1.0), obs=x)

    assert np.isnan(jaxem.EM(model).at({"gate": -0.1}, COUNTS).log_likelihood)
    with pytest.warns(jaxem.ConvergenceWarning):
        assert jaxem.EM(model, num_starts=1).run(KEY, COUNTS).params["gate"] >= 0


def test_an_upper_factor_is_no_lower_one():
    def model(x):
        cov = param("cov", jnp.eye(2) + 1, constraint=constraints.positive_definite)
        with plate("rows", len(x)):
            sample("x", dist.MultivariateNormal(scale_tril=jax.scipy.linalg.cholesky(cov)), obs=x)

    assert np.isnan(score(model, q(6).reshape(3, 2)))


@pytest.mark.parametrize("open_end", [np.inf, np.nan, "unmarked"])
def test_intervals_with_an_open_end(open_end):
    def model(ends, left, right):
        normal = dist.Normal(param("mean", 0.0), positive("sd"))
        with plate("rows", len(ends)):
            sample("x", dist.IntervalCensoredDistribution(normal, left, right), obs=ends)

    far = np.inf if open_end == "unmarked" else open_end
    ends = np.repeat([[-far, 0], [0, 1], [1, far]], [2, 5, 3], 0)
    marks = ~np.isfinite(ends.T) & (open_end != "unmarked")
    fit = jaxem.EM(model, num_starts=1).run(KEY, ends, *marks)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(np.log([0.2, 0.5, 0.3]) @ [2, 5, 3])


def test_a_subclass_has_its_own_density_and_not_its_parents_mean():
    class Shifted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    def model(x):
        with plate("rows", len(x)):
            sample("x", Shifted(param("mean", 0.0)), obs=x)

    fit = jaxem.EM(model, num_starts=1).run(KEY, np.array([1.0, 3.0, np.nan]))
    assert fit.params["mean"] == pytest.approx(1)
    with pytest.raises(jaxem.ModelError, match="no mean"):
        fit.impute("x")


def test_an_ordinal_gap_is_filled_with_its_most_probable_level():
    def model(u, y):
        with plate("rows", len(y)):
            sample("y", dist.OrderedLogistic(param("slope", 1.0) * u, jnp.array([-2, 2.0])), obs=y)

    fit = jaxem.EM(model).at({"slope": 1.0}, np.array([-5.0, 0, 5, 5]), [None, None, None, 0])
    np.testing.assert_array_equal(fit.impute("y"), [0, 1, 2, 0])


@pytest.mark.parametrize("constraint", [constraints.positive, constraints.greater_than(0.5)])
def test_a_start_very_near_an_edge_moves(constraint):
    def model(u, x):
        slope = param("slope", constraint.lower_bound + 1e-13, constraint=constraint)
        with plate("rows", len(x)):
            sample("x", dist.Logistic(slope * u), obs=x)

    fit = jaxem.EM(model, num_starts=1).run(KEY, q(9), 2 * q(9))
    assert fit.params["slope"] == pytest.approx(2, abs=1e-4)
