"""Finding true relabellings of an objective, and undoing them in draws."""

import numpy as np
import pytest
from scipy import stats

from jaxem.checking.relabel import Move, align, find_symmetries

Y = np.array([0.3, -1.2, 2.5, 0.9, 4.0])


def hmm(params):
    alpha = params["initial"]
    for y in Y:
        alpha = (alpha * np.exp(-((y - params["mean"]) ** 2) / 2)) @ params["transition"]
    return np.log(alpha.sum())


def hmm_point(size, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "initial": rng.dirichlet(np.ones(size)),
        "transition": rng.dirichlet(np.ones(size), size),
        "mean": rng.normal(size=size),
    }


def axes(symmetry):
    return {name: move.axes for name, move in symmetry.moves.items()}


@pytest.mark.parametrize("size", [2, 3, 10])
def test_switched_labels_are_restored_in_every_site_and_both_axes_of_a_transition(size):
    rng = np.random.default_rng(1)
    reference = hmm_point(size)
    draws = {k: v + 0.01 * rng.normal(size=(40, *v.shape)) for k, v in reference.items()}
    switched = {name: value.copy() for name, value in draws.items()}
    for i in range(0, 40, 2):
        order = np.roll(np.arange(size), 1) if i % 4 else rng.permutation(size)
        switched["initial"][i] = draws["initial"][i, order]
        switched["mean"][i] = draws["mean"][i, order]
        switched["transition"][i] = draws["transition"][i][np.ix_(order, order)]

    (symmetry,) = find_symmetries(hmm, hmm_point(size, seed=2))
    assert symmetry.labels == tuple(range(size))
    assert axes(symmetry) == {"initial": (-1,), "transition": (-2, -1), "mean": (-1,)}
    np.testing.assert_equal(align(switched, reference, [symmetry]), draws)


def test_a_prior_or_a_constraint_that_tells_labels_apart_limits_the_symmetry():
    def with_prior(params):
        return hmm(params) - params["mean"][1] ** 2

    def ordered(params):
        return hmm(params) if (np.diff(params["mean"]) > 0).all() else np.nan

    point = hmm_point(3) | {"mean": np.array([-1.0, 0.4, 2.0])}
    assert [symmetry.labels for symmetry in find_symmetries(with_prior, point)] == [(0, 2)]
    assert find_symmetries(ordered, point) == []


def test_axes_that_only_share_the_latents_size_stay():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 2))

    def mixture(params):
        cov = params["cov"]
        if not np.allclose(cov, cov.mT) or np.linalg.eigvalsh(cov).min() <= 0:
            return np.nan
        each = [stats.multivariate_normal.pdf(x, params["mean"][k], cov[k]) for k in range(2)]
        return np.log(params["weights"] @ each).sum()

    point = {
        "weights": np.array([0.3, 0.7]),
        "mean": rng.normal(size=(2, 2)),
        "cov": stats.wishart.rvs(4, np.eye(2), 2, random_state=rng),
    }
    (symmetry,) = find_symmetries(mixture, point)
    assert axes(symmetry) == {"weights": (-1,), "mean": (-2,), "cov": (-3,)}


def test_many_parameters_take_few_evaluations():
    rng = np.random.default_rng(0)
    answers = rng.integers(2, size=(30, 9))
    point = {f"item{j}": rng.dirichlet([3, 3], 2) for j in range(30)} | {"share": 0.3}
    calls = []

    def classes(params):
        calls.append(None)
        if not all(((value > 0) & (value < 1)).all() for value in params.values()):
            return np.nan
        each = np.prod([params[f"item{j}"][:, answers[j]] for j in range(30)], axis=0)
        return np.log(np.array([1 - params["share"], params["share"]]) @ each).sum()

    (symmetry,) = find_symmetries(classes, point)
    assert symmetry.moves == {f"item{j}": Move((-2,)) for j in range(30)} | {"share": Move((), 1)}
    assert len(calls) < 1000


def test_two_latents_of_one_size_are_relabelled_separately():
    def factorial(params):
        each = np.exp(-((Y[:, None, None] - params["mean"]) ** 2) / 2)
        return np.log(params["a"] @ each @ params["b"]).sum()

    rng = np.random.default_rng(0)
    a, b = rng.dirichlet(np.ones(3), 2)
    point = {"a": a, "b": b, "mean": rng.normal(size=(3, 3))}
    symmetries = find_symmetries(factorial, point)
    assert len(symmetries) == 2
    i, j = [1, 2, 0], [1, 0, 2]
    draws = {"a": a[None, i], "b": b[None, j], "mean": point["mean"][np.ix_(i, j)][None]}
    np.testing.assert_equal(align(draws, point, symmetries), {k: v[None] for k, v in point.items()})


def test_a_logit_changes_sign_units_do_not_matter_and_failed_draws_stay():
    def mixture(params):
        share = 1 / (1 + np.exp(-params["logit"]))
        each = stats.norm.pdf(Y[:, None], params["mean"] * 1e8, params["sd"] / 1e8)
        return np.log(each @ [1 - share, share]).sum()

    reference = {"logit": 0.4, "mean": np.array([-1e-8, 2e-8]), "sd": np.array([1e8, 1.01e8])}
    draws = {
        "logit": np.array([0.3, -0.5, np.nan]),
        "mean": np.array([[-1.1, 2.1], [1.9, -0.9], [2, -1]]) * 1e-8,
        "sd": np.array([[1.2, 0.9], [0.8, 1.1], [1, 1]]) * 1e8,
    }
    aligned = align(draws, reference, find_symmetries(mixture, reference))
    np.testing.assert_equal(aligned["logit"], [0.3, 0.5, np.nan])
    np.testing.assert_equal(aligned["mean"], np.array([[-1.1, 2.1], [-0.9, 1.9], [2, -1]]) * 1e-8)
