"""What the figures draw, against SciPy and the reference values."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpyro.contrib.control_flow import scan
from scipy import stats

import jaxem
from cases import CASES
from jaxem import plot
from jaxem.compare.report import Row
from jaxem.plot.components import Components
from support import KEY, q

# Not valid mathtext, so drawing fails if a name is ever parsed.
NAME = r"$\nonsense$"


def drawn(function, *args, **kwargs):
    ax = Figure().subplots()
    assert function(*args, ax=ax, **kwargs) is ax
    FigureCanvasAgg(ax.figure).draw()
    return ax


def line(ax, label):
    (found,) = (each for each in ax.lines if each.get_label().startswith(label))
    return found.get_xydata().T


@cache
def at_optimum(name):
    case = CASES[name]
    return jaxem.EM(case.model).at(case.params, *case.args, **case.kwargs)


def mixture(x):
    mean = numpyro.param("mean", jnp.array([-1.0, 1.0]))
    shares = dist.Categorical(jnp.array([0.25, 0.75]))
    with numpyro.plate("rows", len(x)):
        numpyro.sample(NAME, dist.MixtureSameFamily(shares, dist.Normal(mean, 1.0)), obs=x)


@cache
def mixture_fit():
    x = np.concatenate([q(25), 4 + q(75), [np.nan]])
    return jaxem.EM(mixture, num_starts=3, progress_bar=False).run(KEY, x)


def test_importing_jaxem_leaves_matplotlib_alone():
    code = "import sys, jaxem; assert 'matplotlib' not in sys.modules; jaxem.plot.density"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_history_shows_every_start():
    fit = mixture_fit()
    ax = drawn(plot.history, fit)
    assert len(ax.lines) == 3 + 1
    np.testing.assert_array_equal(line(ax, "winning")[1], fit.history)


def test_density_of_a_mixture_distribution():
    fit = mixture_fit()
    ax = drawn(plot.density, fit)
    x, total = line(ax, "fit")
    parts = [0.25, 0.75] * stats.norm.pdf(x[:, None], fit.params["mean"])
    np.testing.assert_allclose(total, parts.sum(1), rtol=1e-6)
    np.testing.assert_allclose(line(ax, f"{NAME} 1")[1], parts[:, 1], rtol=1e-6)
    with pytest.raises(jaxem.ModelError, match="density"):
        plot.ellipses(fit)


def test_density_of_counted_rows():
    case = CASES["death_notices_k2"]
    ax, days = drawn(plot.density, at_optimum(case.name)), case.kwargs["row_weights"]
    expected = (
        stats.poisson.pmf(np.arange(10)[:, None], case.params["rate"]) @ case.params["weights"]
    )
    np.testing.assert_allclose(line(ax, "fit"), [np.arange(10), expected], rtol=1e-9)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], days / days.sum())


def test_ellipses_lie_at_one_and_two_deviations():
    params = CASES["faithful_k2_full"].params
    ax = drawn(plot.ellipses, at_optimum("faithful_k2_full"), columns=(1, 0))
    for patch, (k, radius) in zip(ax.patches, [(0, 1), (0, 2), (1, 1), (1, 2)], strict=True):
        rim = patch.get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]])
        offsets = rim[:, ::-1] - params["mean"][k]
        squares = (offsets @ np.linalg.inv(params["cov"][k]) * offsets).sum(1)
        np.testing.assert_allclose(squares, radius**2)


def test_profiles_are_the_item_probabilities():
    fit, probs = at_optimum("carcinoma_k2"), CASES["carcinoma_k2"].params["item_probs"]
    ax = drawn(plot.profiles, fit, items=[NAME] * 7)
    np.testing.assert_allclose(line(ax, "class 1")[1], probs[:, 1, 1], atol=1e-12)
    ax = drawn(plot.profiles, fit, "answers", level=0)
    np.testing.assert_allclose(line(ax, "class 0")[1], probs[:, 0, 0], atol=1e-12)
    with pytest.raises(jaxem.ModelError, match="answers"):
        plot.profiles(fit, "other")


def test_states_are_stacked_over_time():
    fit, years = at_optimum("earthquakes_k2"), 1900 + np.arange(107)
    lowest = drawn(plot.states, fit, times=years).collections[0].get_paths()[0]
    halfway = np.column_stack([years, np.full(107, 0.5)])[1:-1]
    likely = np.asarray(fit.posterior("state"))[1:-1, 0] > 0.5
    np.testing.assert_array_equal(lowest.contains_points(halfway), likely)


def test_each_bound_touches_the_log_likelihood_and_peaks_at_the_next_step():
    ax = drawn(plot.bound, at_optimum("linkage"), num_steps=2)
    steps = [x["params"]["theta"] for x in CASES["linkage"].reference["em_iterates"].values()]
    theta, curve = line(ax, "log-likelihood")
    cells = np.array([2 + theta, 1 - theta, 1 - theta, theta]) / 4
    np.testing.assert_allclose(curve, CASES["linkage"].args[1] @ np.log(cells))
    for t in range(2):
        below = line(ax, f"bound {t + 1}")[1]
        assert (curve - below).min() == pytest.approx(0, abs=1e-9)
        assert theta[(curve - below).argmin()] == pytest.approx(steps[t])
        assert theta[below.argmax()] == pytest.approx(steps[t + 1])


def test_criteria_name_every_candidate():
    fits = dict.fromkeys([NAME, 2, "broken"])
    ax = drawn(plot.criteria, jaxem.Selection("bic", fits, {2: 10.0, NAME: 12.0}, {"broken": ""}))
    assert [label.get_text() for label in ax.get_yticklabels()] == [NAME, "2", "broken"]
    assert [each.get_xydata().tolist() for each in ax.lines] == [[[12, 0]], [[10, 1]]]


def test_marginals_mark_the_estimate():
    rows = [Row(f"{NAME}[{k}]", em, em, 3.0, 2.0, 1.0, 500) for k, em in enumerate([4.0, 1.0])]
    samples = {NAME: 3 + 2 * np.column_stack([q(500), q(500)])}
    comparison = jaxem.Comparison("agrees", "", 0.0, samples=samples, rows=rows)
    for site, marks in ((NAME, [4, 1]), (None, [0.5, -1])):
        ax = drawn(plot.marginals, comparison, site)
        assert [each.get_xdata()[0] for each in ax.lines] == marks
    with pytest.raises(ValueError, match="no NUTS draws"):
        plot.marginals(replace(comparison, samples={}))


def test_density_of_a_subclass_is_its_own_and_zero_outside_a_wrapped_support():
    class Halved(dist.MixtureSameFamily):
        def log_prob(self, value):
            return super().log_prob(value) - np.log(2)

    def model(x):
        parts = dist.Exponential(numpyro.param("rate", jnp.ones(2)))
        parts = dist.TransformedDistribution(parts, dist.transforms.AffineTransform(1.0, 1.0))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", Halved(dist.Categorical(jnp.ones(2) / 2), parts), obs=x)

    fit = jaxem.EM(model).at({"rate": np.ones(2)}, np.array([1.01, 2.0, 5.0]))
    x, curve = line(drawn(plot.density, fit), "fit")
    np.testing.assert_allclose(curve, stats.expon.pdf(x, 1) / 2, rtol=1e-6)


def test_the_steps_past_a_short_series_are_not_drawn_as_data():
    def model(y):
        mean = numpyro.param("mean", 0.0)

        def step(carry, _):
            numpyro.sample("y", dist.Normal(mean))
            return carry, None

        with numpyro.handlers.condition(data={"y": y}):
            scan(step, 0, None, length=5)

    data = Components(jaxem.EM(model).at({"mean": 0.0}, q(3)), None).data
    np.testing.assert_allclose(data, [*q(3), np.nan, np.nan], atol=1e-6)


def test_density_of_padded_chains_weighs_the_states_by_their_posterior():
    counts, lengths = np.array([[0, 1, 7, 9], [8, 2, -1, -1]]), np.array([4, 2])
    rate = np.array([1.0, 8.0])
    params = {"initial": np.ones(2) / 2, "transition": np.ones((2, 2)) / 2, "rate": rate}
    fit = jaxem.EM(jaxem.models.poisson_hmm).at(params, counts, 2, lengths=lengths)
    x, curve = line(drawn(plot.density, fit), "fit")
    shares = np.asarray(fit.posterior("state"))[counts.T >= 0].mean(0)
    np.testing.assert_array_equal(x, np.arange(10))
    np.testing.assert_allclose(curve, stats.poisson.pmf(x[:, None], rate) @ shares)


def test_density_with_a_latent_that_counts_from_one():
    def model(x):
        spacing = numpyro.param("spacing", 1.0)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.DiscreteUniform(1, 2))
            numpyro.sample("x", dist.StudentT(4, spacing * z + jnp.mean(x)), obs=x)

    x, curve = line(drawn(plot.density, jaxem.EM(model).at({"spacing": 2.0}, q(9))), "z 1")
    np.testing.assert_allclose(curve, stats.t.pdf(x, 4, 4) / 2, rtol=1e-6)


def test_a_mixture_distribution_in_a_scan_over_vectors():
    means = np.array([[0.0, 1.0, 2.0], [5.0, 4.0, 3.0]])

    def model(x):
        parts = dist.Normal(numpyro.param("means", jnp.zeros((2, 3)))).to_event(1)

        def step(carry, x):
            shares = dist.Categorical(jnp.array([0.25, 0.75]))
            numpyro.sample("x", dist.MixtureSameFamily(shares, parts), obs=x)
            return carry, None

        scan(step, 0, x)

    ax = drawn(plot.profiles, jaxem.EM(model).at({"means": means}, q(12).reshape(4, 3)))
    np.testing.assert_allclose(line(ax, "x 1 (75%)")[1], means[1])
