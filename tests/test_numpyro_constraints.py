"""A parameter reaches its optimum within any of NumPyro's constraints, or is refused by name."""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from numpyro.distributions import constraints

import jaxem
from numpyro_cases import bundles, check_together
from support import KEY


class Case(NamedTuple):
    """The start and the target are inside the constraint, and `outside` is plainly not."""

    constraint: constraints.Constraint
    start: object
    target: object
    outside: object


EYE = np.eye(2)
ROOT = np.array([[2.0, 0.0], [-0.5, 0.5]])
SPREAD = ROOT @ ROOT.T
INDEFINITE = [[1.0, 2.0], [2.0, 1.0]]
UNIT_ROOT = np.array([[1.0, 0.0, 0.0], [0.6, 0.8, 0.0], [-0.48, 0.6, 0.64]])

CASES = {
    "cat": Case(
        constraints.cat([constraints.nonnegative, constraints.interval(-1.0, 1.0)], -1, [2, 1]),
        [1.0, 1.0, 0.0],
        [3.0, 0.2, -0.5],
        [1.0, 1.0, 2.0],
    ),
    # The last two targets are across the seam from their starts.
    "circular": Case(constraints.circular, [0.5, 3.0, -3.0], [-1.0, -2.9, 2.9], [0.0, 0.0, 7.0]),
    "corr_cholesky": Case(constraints.corr_cholesky, np.eye(3), UNIT_ROOT, 2 * np.eye(3)),
    "corr_matrix": Case(constraints.corr_matrix, np.eye(3), UNIT_ROOT @ UNIT_ROOT.T, 2 * np.eye(3)),
    "greater_than": Case(constraints.greater_than(100.0), 101.0, 103.5, 99.0),
    "greater_than_eq": Case(constraints.greater_than_eq(-1.0), 0.0, 2.5, -2.0),
    "independent": Case(
        constraints.independent(constraints.nonnegative, 1), [1.0, 1.0], [0.2, 3.0], [1.0, -1.0]
    ),
    "interval": Case(
        constraints.interval(np.array([-1.0, 2.0]), 5.0), [3.0, 3.0], [-0.5, 4.5], [0.0, 0.0]
    ),
    "l1_ball": Case(
        constraints.l1_ball, np.zeros((2, 2)), [[-0.3, 0.4], [0.1, -0.7]], np.full((2, 2), 0.8)
    ),
    "less_than": Case(constraints.less_than(2.0), 1.0, -1.5, 3.0),
    "less_than_eq": Case(constraints.less_than_eq(2.0), 1.0, -1.5, 3.0),
    "lower_cholesky": Case(constraints.lower_cholesky, EYE, ROOT, ROOT.T),
    "nonnegative": Case(constraints.nonnegative, 1.0, 2.5, -1.0),
    "open_interval": Case(constraints.open_interval(1.0, 5.0), [3.0, 3.0], [1.5, 4.5], [3.0, 6.0]),
    "ordered_vector": Case(constraints.ordered_vector, [0, 1, 2], [-3, 0.5, 0.7], [0, 2, 1]),
    "positive": Case(constraints.positive, 1.0, 2.5, -1.0),
    "positive_definite": Case(constraints.positive_definite, EYE, SPREAD, INDEFINITE),
    "positive_ordered_vector": Case(
        constraints.positive_ordered_vector, [1, 2, 3], [0.2, 4, 4.5], [-1, 2, 3]
    ),
    "positive_semidefinite": Case(
        constraints.positive_semidefinite, [EYE] * 2, [SPREAD] * 2, [EYE, INDEFINITE]
    ),
    "real": Case(constraints.real, 0.0, -2.5, np.inf),
    "real_matrix": Case(constraints.real_matrix, EYE, -ROOT, [[0, 0], [0, np.inf]]),
    "real_vector": Case(constraints.real_vector, [0, 0], [-2.5, 1], [0, np.nan]),
    "scaled_unit_lower_cholesky": Case(constraints.scaled_unit_lower_cholesky, EYE, ROOT, -EYE),
    "simplex": Case(constraints.simplex, [0.25, 0.25, 0.5], [0.7, 0.2, 0.1], [0.5, 0.5, 0.5]),
    "softplus_lower_cholesky": Case(constraints.softplus_lower_cholesky, EYE, ROOT, SPREAD),
    "softplus_positive": Case(constraints.softplus_positive, 1.0, 2.5, -1.0),
    "sphere": Case(constraints.sphere, [1, 0, 0], [-0.48, 0.6, 0.64], [1, 1, 1]),
    "unit_interval": Case(constraints.unit_interval, [0.5, 0.5], [0.8, 0.1], [0.5, 1.5]),
    "zero_sum": Case(constraints.zero_sum(1), [0, 0, 0], [2, -0.5, -1.5], [1, 1, 1]),
}

# A zero in a declared simplex is not here, since it stays at zero on purpose.
STARTS_ON_THE_EDGE = {
    "cat": [0.0, 1.0, 1.0],
    "circular": [np.pi, np.pi, -np.pi],
    "greater_than_eq": -1.0,
    "independent": [0.0, 0.0],
    "interval": [5.0, 2.0],
    "l1_ball": [[0.5, -0.5], [1.0, 0.0]],
    "less_than_eq": 2.0,
    "nonnegative": 0.0,
    "ordered_vector": [0.0, 0.0, 0.0],
    "positive_ordered_vector": [1.0, 1.0, 2.0],
    "positive_semidefinite": [np.diag([1.0, 0.0]), np.ones((2, 2))],
    "unit_interval": [0.0, 1.0],
}

# A target outside, and the nearest point of the constraint's closure.
OPTIMA_ON_THE_EDGE = {
    "cat": ([-1.0, 2.0, 3.0], [0.0, 2.0, 1.0]),
    "greater_than": (97.0, 100.0),
    "greater_than_eq": (-3.0, -1.0),
    "independent": ([-1.0, 2.0], [0.0, 2.0]),
    "interval": ([7.0, 0.0], [5.0, 2.0]),
    "less_than": (4.0, 2.0),
    "less_than_eq": (4.0, 2.0),
    "nonnegative": (-2.0, 0.0),
    "open_interval": ([-1.0, 7.0], [1.0, 5.0]),
    "ordered_vector": ([2.0, 0.0, 3.0], [1.0, 1.0, 3.0]),
    "positive": (-2.0, 0.0),
    "positive_ordered_vector": ([-1.0, 3.0, 2.0], [0.0, 2.5, 2.5]),
    "softplus_positive": (-2.0, 0.0),
    "sphere": ([0.0, 3.0, -4.0], [0.0, 0.6, -0.8]),
    "unit_interval": ([2.0, -1.0], [1.0, 0.0]),
}

# Each with a value that satisfies it.
REFUSED = {
    "boolean": (constraints.boolean, 1.0),
    "complex": (constraints.complex, 1.0 + 1.0j),
    "dependent": (constraints.dependent, 1.0),
    "integer_greater_than": (constraints.integer_greater_than(1), 2.0),
    "integer_interval": (constraints.integer_interval(0, 3), 2.0),
    "multinomial": (constraints.multinomial(3), [1.0, 2.0]),
    "nonnegative_integer": (constraints.nonnegative_integer, 2.0),
    "positive_definite_circulant_vector": (
        constraints.positive_definite_circulant_vector,
        [2.0, 0.5, 0.5],
    ),
    "positive_integer": (constraints.positive_integer, 2.0),
}

EXCUSED = {
    "Constraint": "an abstract base",
    "ParameterFreeConstraint": "an abstract base",
    "dependent_property": "a decorator for a distribution's support",
}


def test_every_constraint_has_a_case():
    def is_constraint(member):
        kind = member if inspect.isclass(member) else type(member)
        return issubclass(kind, constraints.Constraint)

    members = inspect.getmembers(constraints, is_constraint)
    names = {name for name, _ in members if not name.startswith("_")}
    assert names == CASES.keys() | REFUSED.keys() | EXCUSED.keys()


def seen(name, value, xp):
    """What is compared with the target: the entries, or for an angle its point on the circle."""
    value = xp.ravel(xp.asarray(value, float))
    return xp.concatenate([xp.cos(value), xp.sin(value)]) if name == "circular" else value


def least_squares(starts, targets):
    """A fit of each parameter to two rows, whose mean is its target."""

    def model(*tables):
        for (name, start), rows in zip(starts.items(), tables, strict=True):
            value = param(name, np.array(start, float), constraint=CASES[name].constraint)
            with plate(f"rows of {name}", len(rows)):
                sample(f"x of {name}", dist.Normal(seen(name, value, jnp)).to_event(1), obs=rows)

    tables = [seen(name, targets[name], np) + np.array([[-0.5], [0.5]]) for name in starts]
    return jaxem.EM(model, num_starts=1).run(KEY, *tables)


def satisfies(name, value):
    with jax.enable_x64(True):
        return np.all(CASES[name].constraint(np.array(value, float)))


def assert_reach(names, starts, targets, optima):
    def check(names):
        fit = least_squares({name: starts[name] for name in names}, targets)
        assert fit.converged, fit.message
        for name in names:
            value = np.asarray(fit.params[name])
            assert value.shape == np.shape(optima[name])
            np.testing.assert_allclose(value, optima[name], atol=1e-3)
            assert satisfies(name, value), f"{value} is outside the constraint"

    check_together(check, names)


STARTS = {name: case.start for name, case in CASES.items()}
TARGETS = {name: case.target for name, case in CASES.items()}


@pytest.mark.parametrize("names", bundles(CASES, 15))
def test_from_the_interior(names):
    assert all(satisfies(name, STARTS[name]) and satisfies(name, TARGETS[name]) for name in names)
    assert_reach(names, STARTS, TARGETS, TARGETS)


def test_from_the_edge():
    assert_reach(list(STARTS_ON_THE_EDGE), STARTS_ON_THE_EDGE, TARGETS, TARGETS)


def test_to_the_edge():
    targets, optima = ({k: pair[i] for k, pair in OPTIMA_ON_THE_EDGE.items()} for i in (0, 1))
    assert not any(satisfies(name, target) for name, target in targets.items())
    assert_reach(list(targets), STARTS, targets, optima)


def assert_refused(constraint, start):
    def model(x):
        value = param("offender", np.array(start) * 1.0, constraint=constraint)
        with plate("rows", len(x)):
            sample("x", dist.Normal(jnp.real(value).sum()), obs=x)

    with pytest.raises(jaxem.ModelError, match="'offender'"):
        jaxem.EM(model, num_starts=1).run(KEY, np.array([0.5, 1.5]))


@pytest.mark.parametrize("name", REFUSED)
def test_constraint_with_no_smooth_coordinates_is_refused(name):
    assert_refused(*REFUSED[name])


def test_an_angle_past_the_seam_is_the_same_angle():
    assert_reach(["circular"], {"circular": CASES["circular"].outside}, TARGETS, TARGETS)


@pytest.mark.parametrize("name", [name for name in CASES if name != "circular"])
def test_declared_value_outside_is_refused(name):
    assert not satisfies(name, CASES[name].outside)
    assert_refused(CASES[name].constraint, CASES[name].outside)
