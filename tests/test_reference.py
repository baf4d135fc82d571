"""Classic data sets against the answers of other software."""

from functools import cache

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxem
from cases import CASES, to_params
from datasets import reference
from support import KEY, assert_never_falls, assert_params, plain_em, run


def having(field):
    return [name for name, case in CASES.items() if field in case.reference]


@cache
def default_fit(name):
    case = CASES[name]
    return run(case.model, *case.args, **case.kwargs)


@cache
def at_optimum(name):
    case = CASES[name]
    return jaxem.EM(case.model).at(case.params, *case.args, **case.kwargs)


@pytest.mark.parametrize("name", [name for name in CASES if name != "anaesthesia"])
def test_defaults_reach_the_optimum(name):
    fit, right = default_fit(name), reference(name)
    optima = [right["loglik"]]
    if name == "tonedata_k2":
        # This higher optimum is sound. That of iris_k3 is spurious, and must lose.
        optima += [optimum["loglik"] for optimum in right["higher_optima"]]
    assert float(fit.log_likelihood) in [pytest.approx(value, abs=1e-4) for value in optima]
    assert fit.converged
    assert_never_falls(fit)


def test_defaults_beat_the_vote_start_among_many_local_optima():
    poorer = reference("anaesthesia")["vote_start"]["loglik"]
    assert default_fit("anaesthesia").log_likelihood >= poorer - 1e-4


@pytest.mark.parametrize("name", CASES)
def test_parameter_count(name):
    assert default_fit(name).num_params == reference(name)["n_free_params"]


@pytest.mark.parametrize("name", CASES)
def test_log_likelihood_at_the_optimum(name):
    expected = reference(name)["loglik"]
    assert float(at_optimum(name).log_likelihood) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("name", having("se_observed_information"))
def test_standard_errors(name):
    assert_params(at_optimum(name).standard_errors(), CASES[name].standard_errors, rtol=0.01)


@pytest.mark.parametrize("name", having("viterbi"))
def test_viterbi_path(name):
    path = at_optimum(name).decode()["state"]
    np.testing.assert_array_equal(path, reference(name)["viterbi"]["path"])


@pytest.mark.parametrize(("covariance", "size"), [("full", 2), ("tied", 2), ("tied", 3)])
def test_information_criteria(covariance, size):
    table = reference("faithful_bic")["table"]
    (row,) = (row for row in table if (row["covariance"], row["K"]) == (covariance, size))
    fit = default_fit(f"faithful_k{size}_{covariance}")
    assert float(fit.bic) == pytest.approx(row["bic"], abs=1e-3)
    assert float(fit.aic) == pytest.approx(2 * (row["n_free_params"] - row["loglik"]), abs=1e-3)


@pytest.mark.parametrize("name", having("em_iterates"))
def test_plain_steps_are_the_textbook_iterates(name):
    case = CASES[name]
    iterates = {int(step): iterate for step, iterate in case.reference["em_iterates"].items()}
    last = max(iterates)
    em = plain_em(case.model, last, to_params(iterates[0]["params"]))
    fit = em.run(KEY, *case.args, **case.kwargs)

    assert len(fit.history) == last + 1
    for step, iterate in iterates.items():
        assert float(fit.history[step]) == pytest.approx(iterate["loglik"], abs=1e-8), step
    assert_params(fit.params, to_params(iterates[last]["params"]), rtol=0, atol=1e-8)


def test_update_takes_one_textbook_step():
    case = CASES["two_coins"]
    iterates = case.reference["em_iterates"]
    em = plain_em(case.model, 10, to_params(iterates["0"]["params"]))
    state = em.init(KEY, *case.args)
    for step in ("1", "2"):
        state, _ = em.update(state, *case.args)
        assert_params(em.get_params(state), to_params(iterates[step]["params"]), rtol=0, atol=1e-8)


def test_plain_steps_stay_on_a_saddle():
    case = CASES["three_coins"]
    saddle = case.reference["saddle"]
    fit = plain_em(case.model, 4, to_params(saddle["start"])).run(KEY, *case.args)
    assert float(fit.log_likelihood) == pytest.approx(saddle["loglik"], abs=1e-8)


def test_acceleration_on_the_death_notices():
    case = CASES["death_notices_k2"]
    start = to_params(case.reference["starts"][0]["params"])
    fit = jaxem.EM(case.model, init_params=start, num_starts=1).run(KEY, *case.args, **case.kwargs)
    assert fit.converged
    assert fit.num_passes <= 40
    assert_params(fit.params, case.params, atol=1e-3)


def shuffled_ratings():
    """The anaesthesia table as (item, rater, rating), one entry per rating."""
    ratings, rater = CASES["anaesthesia"].args
    order = np.random.default_rng(0).permutation(ratings.size)
    item, column = np.unravel_index(order, ratings.shape)
    return item, rater[column], ratings[item, column]


def anaesthesia_start():
    return {name: 0.98 * value + 0.02 / 4 for name, value in CASES["anaesthesia"].params.items()}


def dawid_skene_step(params, item, rater, rating):
    """The log-likelihood and posterior at `params`, and the next parameters."""
    log_joint = np.tile(np.log(params["weights"]), (45, 1))
    with np.errstate(divide="ignore"):
        np.add.at(log_joint, item, np.log(params["confusion"][rater, :, rating]))
    posterior = softmax(log_joint, axis=1)
    counts = np.einsum("nr,nk,nc->rkc", np.eye(5)[rater], posterior[item], np.eye(4)[rating])
    updated = {"weights": posterior.mean(0), "confusion": counts / counts.sum(-1, keepdims=True)}
    return logsumexp(log_joint, axis=1).sum(), posterior, updated


def test_long_format_reaches_the_optimum_of_the_wide_table():
    em = jaxem.EM(jaxem.models.dawid_skene, init_params=anaesthesia_start(), num_starts=1)
    fit = em.run(KEY, *shuffled_ratings(), 45, 5, 4)
    assert float(fit.log_likelihood) == pytest.approx(reference("anaesthesia")["loglik"], abs=1e-4)
    assert fit.num_params == reference("anaesthesia")["n_free_params"]


def test_long_format_with_ratings_removed():
    item, rater, rating = (column[:250] for column in shuffled_ratings())
    # Patient 7 is left with no rating at all.
    data = item[item != 7], rater[item != 7], rating[item != 7]
    params = anaesthesia_start()
    fit = plain_em(jaxem.models.dawid_skene, 3, params).run(KEY, *data, 45, 5, 4)

    for _ in range(3):
        *_, params = dawid_skene_step(params, *data)
    log_likelihood, posterior, _ = dawid_skene_step(params, *data)
    assert_params(fit.params, params, atol=1e-8)
    assert float(fit.log_likelihood) == pytest.approx(log_likelihood, abs=1e-8)
    np.testing.assert_allclose(fit.posterior("truth"), posterior, atol=1e-8)
