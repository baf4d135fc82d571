"""Long format and ragged sequences give the same answers however they are cut."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import special, stats

import jaxem
from jaxem import models
from jaxem.passes import cores, partition
from support import KEY, assert_params, forward_backward, plain_em, run


def stacks(fit):
    with jax.enable_x64(True):
        return fit._call.bound().problem.padded.stacks[0]


def subjects(owner, counts, weights):
    share = numpyro.param("share", jnp.ones(3) / 3, constraint=constraints.simplex)
    rate = numpyro.param("rate", jnp.ones(3), constraint=constraints.positive)
    with numpyro.plate("subjects", len(weights)), numpyro.handlers.scale(scale=weights):
        z = numpyro.sample("z", dist.Categorical(share))
    with numpyro.plate("visits", len(counts)), numpyro.handlers.scale(scale=weights[owner]):
        numpyro.sample("counts", dist.Poisson(rate[z[owner]]), obs=counts)


def visits(count, shares, rates):
    """In no order. Some subjects have no visit, and some have thousands."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 2, count)
    owner = rng.choice(count, 10 * count, p=sizes / sizes.sum())
    return owner, rng.poisson(rng.choice(rates, count, p=shares)[owner]).astype(float)


@pytest.mark.parametrize("work_per_core", [10**9, 10**4], ids=["one core", "all cores"])
def test_long_format_in_blocks_takes_the_textbook_step(work_per_core, monkeypatch):
    monkeypatch.setattr(cores, "WORK_PER_CORE", work_per_core)
    start = {"share": np.array([0.5, 0.3, 0.2]), "rate": np.array([1.0, 2, 6])}
    owner, counts = visits(3001, *start.values())
    counts[::11], weights = np.nan, np.arange(3001) % 3 * 1.0
    seen = ~np.isnan(counts)
    densities = stats.poisson.logpmf(counts[seen], start["rate"][:, None])
    joint = np.log(start["share"]) + np.transpose(
        [np.bincount(owner[seen], d, 3001) for d in densities]
    )
    shares = special.softmax(joint, 1)
    by_visit = (shares * weights[:, None])[owner[seen]]

    em = plain_em(subjects, 1, start)
    expected = {
        "share": weights @ shares / weights.sum(),
        "rate": counts[seen] @ by_visit / by_visit.sum(0),
    }
    assert_params(em.run(KEY, owner, counts, weights).params, expected, rtol=1e-10)
    fit = em.at(start, owner, counts, weights)
    assert stacks(fit)[0].blocks > 2
    np.testing.assert_allclose(fit.posterior("z"), shares, atol=1e-10)
    np.testing.assert_array_equal(fit.decode()["z"], joint.argmax(1))
    np.testing.assert_allclose(
        fit.pointwise_log_likelihood(), special.logsumexp(joint, 1), atol=1e-9
    )
    np.testing.assert_allclose(fit.impute("counts")[~seen], (shares @ start["rate"])[owner[~seen]])
    ones = em.at(start, owner, counts, np.ones(3001))
    assert_params(ones.refit(weights).params, ones.refit(2 * weights).params, rtol=1e-9)
    np.testing.assert_allclose(ones.refit(weights).params["rate"], expected["rate"], rtol=1e-3)


def test_the_search_finds_a_rare_class_in_long_format():
    truth = {"share": np.array([0.6, 0.398, 0.002]), "rate": np.array([1.0, 4, 0.1])}
    args = *visits(20_000, *truth.values()), np.ones(20_000)
    best = jaxem.EM(subjects, init_params=truth, num_starts=1).run(KEY, *args)
    assert run(subjects, *args).log_likelihood > best.log_likelihood - 1e-3


LENGTHS = np.random.default_rng(0).permutation(np.r_[np.arange(60) % 9, 40, 55, 61, 1500])
CHAIN = {
    "initial": np.array([0.3, 0.7]),
    "transition": np.array([[0.9, 0.1], [0.2, 0.8]]),
    "rate": np.array([2.0, 6]),
}


def padded(series, lengths):
    table = np.full((len(lengths), lengths.max()), -7.0)
    table[np.arange(lengths.max()) < lengths[:, None]] = series
    return table


@pytest.mark.parametrize("form", ["padded", "end to end"])
@pytest.mark.parametrize("copies", [1, 4], ids=["small", "large"])
def test_ragged_sequences_take_the_textbook_step(form, copies, monkeypatch):
    monkeypatch.setattr(partition, "LEAST_SAVING", 1000)
    lengths = np.tile(LENGTHS, copies)
    series = np.random.default_rng(1).poisson(np.resize(np.repeat([2, 6], 13), lengths.sum()))
    logs = np.log(CHAIN["initial"]), np.log(CHAIN["transition"])
    pieces = (each for each in np.split(series, lengths.cumsum()) if len(each))
    found = (
        forward_backward(*logs, stats.poisson.logpmf(x[:, None], CHAIN["rate"])) for x in pieces
    )
    totals, states, moves = zip(*found, strict=True)
    expected = {
        "initial": np.mean([each[0] for each in states], 0),
        "transition": sum(moves) / sum(moves).sum(1, keepdims=True),
        "rate": series @ np.concatenate(states) / np.concatenate(states).sum(0),
    }
    data = padded(series, lengths) if form == "padded" else series
    em = plain_em(models.poisson_hmm, 1, CHAIN)
    fit = em.at(CHAIN, data, 2, lengths=lengths)
    posterior = fit.posterior("state")
    if form == "padded":
        assert len(stacks(fit)) > 1
        posterior = posterior.swapaxes(0, 1)[np.arange(lengths.max()) < lengths[:, None]]
    else:
        assert_params(em.run(KEY, data, 2, lengths=lengths).params, expected, rtol=1e-9)
    np.testing.assert_allclose(posterior, np.concatenate(states), atol=1e-9)
    assert fit.log_likelihood == pytest.approx(sum(totals), rel=1e-12)
    stepped = em.run(KEY, data, 2, lengths=lengths).params
    np.testing.assert_allclose(stepped["transition"], expected["transition"], rtol=1e-9)
    np.testing.assert_allclose(stepped["rate"], expected["rate"], rtol=1e-9)


def test_sequences_end_to_end_answer_every_query_as_padded_ones_do():
    lengths = np.array([7, 1, 12, 0, 5])
    series = np.random.default_rng(2).poisson(4, lengths.sum())
    em, present = jaxem.EM(models.poisson_hmm), np.arange(12) < lengths[:, None]
    joined, apart = (em.at(CHAIN, x, 2, lengths=lengths) for x in (series, padded(series, lengths)))
    np.testing.assert_array_equal(joined.decode()["state"], apart.decode()["state"].T[present])
    filtered = [fit.posterior("state", filtered=True) for fit in (joined, apart)]
    np.testing.assert_allclose(filtered[0], filtered[1].swapaxes(0, 1)[present], atol=1e-12)
    assert joined.icl == pytest.approx(apart.icl)
    with pytest.raises(ValueError, match="add up to the 24 steps"):
        em.run(KEY, series[1:], 2, lengths=lengths)


def test_the_search_on_very_ragged_sequences_finds_the_optimum():
    rng = np.random.default_rng(3)
    lengths = np.r_[rng.integers(5, 30, 600), 3000]
    series = rng.poisson(np.resize(np.repeat([2, 6], 11), lengths.sum()))
    args = padded(series, lengths), 2
    best = jaxem.EM(models.poisson_hmm, init_params=CHAIN, num_starts=1).run(
        KEY, *args, lengths=lengths
    )
    for data in args[0], series:
        fit = run(models.poisson_hmm, data, 2, lengths=lengths)
        assert fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-5)


def test_an_input_picks_each_steps_transition_matrix():
    def model(inputs, y):
        moves = numpyro.param("moves", jnp.ones((3, 2, 2)) / 2, constraint=constraints.simplex)

        def step(previous, row):
            state = numpyro.sample("state", dist.Categorical(moves[row[0], previous]))
            numpyro.sample("y", dist.Normal(2.0 * state), obs=row[1])
            return state, None

        scan(step, 0, (inputs, y))

    rng = np.random.default_rng(4)
    moves, inputs, y = (
        rng.dirichlet([3, 3], (3, 2)),
        rng.integers(3, size=4000),
        rng.normal(1, 1.5, 4000),
    )

    def log_likelihood(logs):
        def step(forward, row):
            return jax.nn.logsumexp(forward[:, None] + logs[row[0]], 0) + row[1], None

        emitted = stats.norm.logpdf(y[:, None], [0, 2])
        return jax.nn.logsumexp(jax.lax.scan(step, jnp.array([0, -1e9]), (inputs, emitted))[0])

    with jax.enable_x64(True):
        total, counts = jax.device_get(jax.value_and_grad(log_likelihood)(np.log(moves)))
    fit = plain_em(model, 1, {"moves": moves}).run(KEY, inputs, y)
    assert fit.history[0] == pytest.approx(total, rel=1e-12)
    np.testing.assert_allclose(
        fit.params["moves"], counts / counts.sum(-1, keepdims=True), rtol=1e-8
    )
