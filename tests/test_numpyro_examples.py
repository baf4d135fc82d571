"""Programs in the manner of NumPyro's examples are fitted to a mode of a brute-force objective."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.util import clamp_probs
from numpyro.ops.indexing import Vindex
from scipy import special, stats

import jaxem
from support import KEY


class Prior(NamedTuple):
    """`move(value, step)` stays in the support. The other two give a sum over the entries."""

    log_density: Callable
    move: Callable
    log_jacobian: Callable = lambda value: 0.0


def dirichlet(concentration):
    def log_density(value):
        alpha = np.broadcast_to(concentration, value.shape)
        constant = special.gammaln(alpha.sum(-1)).sum() - special.gammaln(alpha).sum()
        return special.xlogy(alpha - 1, value).sum() + constant

    def move(value, step):
        return value * np.exp(step) / (value * np.exp(step)).sum(-1, keepdims=True)

    return Prior(log_density, move, lambda value: np.log(value).sum())


def beta(a, b):
    return Prior(
        lambda value: stats.beta.logpdf(value, a, b).sum(),
        lambda value, step: special.expit(special.logit(value) + step),
        lambda value: np.log(value * (1 - value)).sum(),
    )


def on_the_line(frozen):
    return Prior(lambda value: frozen.logpdf(value).sum(), np.add)


def masked(prior):
    return prior._replace(log_density=lambda value: 0.0)


def assert_fits(model, args, start, log_likelihood, priors, **options):
    """The fit converges, reports the brute-force values, and is a stationary point of them."""

    def objective(params):
        total = log_likelihood(**params)
        for name, prior in priors.items():
            total += prior.log_density(params[name])
            total += prior.log_jacobian(params[name]) if options.get("jacobian") else 0.0
        return total

    start = {name: np.array(value) for name, value in start.items()}
    fit = jaxem.EM(model, init_params=start, num_starts=1, **options).run(KEY, *args)
    assert fit.converged, fit.message
    params = {name: np.array(value) for name, value in fit.params.items()}
    assert params.keys() == priors.keys()
    np.testing.assert_allclose(fit.log_likelihood, log_likelihood(**params), rtol=1e-9)
    np.testing.assert_allclose(fit.objective, objective(params), rtol=1e-9)
    assert fit.objective > objective(params | start)

    for name, value in params.items():
        for step in 1e-5 * np.eye(value.size).reshape(-1, *value.shape):
            up, down = (params | {name: priors[name].move(value, s)} for s in (step, -step))
            assert abs(objective(up) - objective(down)) / 2e-5 < 2e-3, name
    return params


def bernoulli(value, chance):
    return np.where(value, chance, 1 - chance)


def paths(num_states, length):
    return np.array(list(np.ndindex(*[num_states] * length)))


# Annotation: three graders sort apples, and the first sees each apple twice

GRADER = np.array([0, 0, 1, 2])


def apple_grades():
    rng = np.random.default_rng(0)
    quality = rng.integers(3, size=(40, 1))
    guesses = rng.random((40, 4)) < np.array([0.2, 0.3, 0.5])[GRADER]
    return np.where(guesses, rng.integers(3, size=(40, 4)), quality)


def test_graders_who_confuse_grades():
    def model(grader, grades):
        num_graders, num_grades = int(np.max(grader)) + 1, int(np.max(grades)) + 1
        harvest = sample("harvest", dist.Dirichlet(jnp.ones(num_grades)))
        with plate("graders", num_graders, dim=-2), plate("qualities", num_grades):
            confusion = sample("confusion", dist.Dirichlet(jnp.full(num_grades, 1.5)))
        with plate("apples", len(grades), dim=-2):
            quality = sample("quality", dist.Categorical(harvest), infer={"enumerate": "parallel"})
            with plate("looks", len(grader)):
                sample("grade", dist.Categorical(Vindex(confusion)[grader, quality, :]), obs=grades)

    def log_likelihood(harvest, confusion):
        joint = [harvest[k] * confusion[GRADER, k, grades].prod(1) for k in range(3)]
        return np.log(sum(joint)).sum()

    grades = apple_grades()
    start = {"confusion": [0.2 + 0.4 * np.eye(3)] * 3}
    priors = {"harvest": dirichlet(1.0), "confusion": dirichlet(1.5)}
    assert_fits(model, (GRADER, grades), start, log_likelihood, priors)


def test_graders_who_sometimes_guess():
    def model(grader, grades):
        num_graders, num_grades = int(np.max(grader)) + 1, int(np.max(grades)) + 1
        with plate("graders", num_graders):
            care = sample("care", dist.Beta(0.5, 0.5))
            habit = sample("habit", dist.Dirichlet(jnp.full(num_grades, 4)))
        with plate("apples", len(grades), dim=-2):
            quality = sample("quality", dist.DiscreteUniform(0, num_grades - 1))
            with plate("looks", len(grader)):
                guessed = sample("guessed", dist.Bernoulli(1 - care[grader]))
                exact = jax.nn.one_hot(quality, num_grades)
                chances = jnp.where(guessed[..., None] == 1, habit[grader], exact)
                sample("grade", dist.Categorical(chances), obs=grades)

    def log_likelihood(care, habit):
        total = 0.0
        for quality in range(3):
            for guessed in paths(2, 4):
                said = np.where(guessed, habit[GRADER, grades], grades == quality)
                total += (bernoulli(guessed, 1 - care[GRADER]) * said).prod(1) / 3
        return np.log(total).sum()

    grades = apple_grades()
    priors = {"care": beta(0.5, 0.5), "habit": dirichlet(4.0)}
    assert_fits(model, (GRADER, grades), {"care": [0.6] * 3}, log_likelihood, priors, jacobian=True)


# Chains: which of three appliances each home uses in each hour, for as long as it was metered

STICKY = 0.25 + 0.5 * np.eye(2)
TWO_MODES = np.array([[0.3] * 3, [0.7] * 3])


def meter_readings(num_homes, num_hours):
    """Shaped (homes, hours, appliances), with ones for padding, and each home's length."""
    rng = np.random.default_rng(1)
    awake = np.cumsum(rng.random((num_homes, num_hours)) < 0.35, axis=1) % 2
    used = rng.random((num_homes, num_hours, 3)) < np.array([0.15, 0.8])[awake, None]
    lengths = rng.integers(2, num_hours + 1, size=num_homes)
    return np.where(np.arange(num_hours)[:, None] < lengths[:, None, None], used, 1), lengths


def over_paths(used, lengths, num_states, chances):
    """The log-likelihood, home by home and path by path.

    `chances(now, before, earlier, last_used)` gives those of each move and of each appliance. The
    states are shaped (paths, hours); they and `last_used` are 0 before the first hour.
    """
    total = 0.0
    for home, length in zip(used, lengths, strict=True):
        path = np.pad(paths(num_states, length), ((0, 0), (2, 0)))
        last_used = np.pad(home, ((1, 0), (0, 0)))[:length]
        move, use = chances(path[:, 2:], path[:, 1:-1], path[:, :-2], last_used)
        total += np.log((move.prod(1) * bernoulli(home[:length], use).prod((1, 2))).sum())
    return total


def homes(lengths):
    return plate("homes", len(lengths), dim=-2)


def metered(hour, lengths):
    return handlers.mask(mask=(hour < lengths)[:, None])


def asleep(lengths):
    return jnp.zeros((len(lengths), 1), int)


def test_ragged_sequences_with_sparse_priors():
    def model(used, lengths):
        moves = sample("moves", dist.Dirichlet(STICKY).to_event(1))
        use = sample("use", dist.Beta(0.25, 0.75).expand([2, 3]).to_event(2))

        def step(carry, now_used):
            before, hour = carry
            with homes(lengths), metered(hour, lengths):
                mode = sample("mode", dist.Categorical(moves[before]))
                with plate("appliances", 3, dim=-1):
                    sample("used", dist.Bernoulli(use[mode.squeeze(-1)]), obs=now_used)
            return (mode, hour + 1), None

        scan(step, (asleep(lengths), 0), jnp.swapaxes(used, 0, 1))

    def log_likelihood(moves, use):
        return over_paths(*data, 2, lambda now, before, *_: (moves[before, now], use[now]))

    data = meter_readings(12, 6)
    priors = {"moves": dirichlet(STICKY), "use": beta(0.25, 0.75)}
    assert_fits(model, data, {"use": TWO_MODES}, log_likelihood, priors, jacobian=True)


def test_emissions_that_read_the_last_observation():
    def model(used, lengths):
        moves = sample("moves", dist.Dirichlet(STICKY).to_event(1))
        use = sample("use", dist.Beta(0.25, 0.75).expand([2, 2, 3]).to_event(3))

        def step(carry, now_used):
            before, last_used, hour = carry
            with homes(lengths), metered(hour, lengths):
                mode = sample("mode", dist.Categorical(moves[before]))
                with plate("appliances", 3, dim=-1) as appliance:
                    chance = use[mode, last_used, appliance]
                    last_used = sample("used", dist.Bernoulli(chance), obs=now_used)
            return (mode, last_used, hour + 1), None

        nothing = jnp.zeros((len(lengths), 3), int)
        scan(step, (asleep(lengths), nothing, 0), jnp.swapaxes(used, 0, 1))

    def log_likelihood(moves, use):
        def chances(now, before, _, last_used):
            return moves[before, now], use[now[..., None], last_used, np.arange(3)]

        return over_paths(*data, 2, chances)

    data = meter_readings(12, 6)
    start = {"use": np.stack([TWO_MODES] * 2, axis=1)}
    priors = {"moves": dirichlet(STICKY), "use": beta(0.25, 0.75)}
    assert_fits(model, data, start, log_likelihood, priors, jacobian=True)


def test_two_chains_behind_one_emission():
    def model(used, lengths):
        parent_moves = sample("parent_moves", dist.Dirichlet(1 + STICKY).to_event(1))
        child_moves = sample("child_moves", dist.Dirichlet(1 + STICKY).to_event(1))
        use = sample("use", dist.Beta(1.5, 1.5).expand([2, 2, 3]).to_event(3))

        def step(carry, now_used):
            parent, child, hour = carry
            with homes(lengths), metered(hour, lengths):
                parent = sample("parent", dist.Categorical(parent_moves[parent]))
                child = sample("child", dist.Categorical(child_moves[child]))
                with plate("appliances", 3, dim=-1) as appliance:
                    sample("used", dist.Bernoulli(use[parent, child, appliance]), obs=now_used)
            return (parent, child, hour + 1), None

        scan(step, (asleep(lengths), asleep(lengths), 0), jnp.swapaxes(used, 0, 1))

    def log_likelihood(parent_moves, child_moves, use):
        def chances(now, before, *_):
            return np.kron(parent_moves, child_moves)[before, now], use.reshape(4, 3)[now]

        return over_paths(*data, 4, chances)

    data = meter_readings(12, 4)
    start = {"use": np.linspace(0.1, 0.9, 12).reshape(2, 2, 3)}
    moves = dirichlet(1 + STICKY)
    priors = {"parent_moves": moves, "child_moves": moves, "use": beta(1.5, 1.5)}
    assert_fits(model, data, start, log_likelihood, priors)


def test_second_order_chain_with_masked_priors():
    def model(used, lengths):
        with handlers.mask(mask=False):
            moves = sample("moves", dist.Dirichlet(STICKY).expand([2, 2]).to_event(2))
            use = sample("use", dist.Beta(0.25, 0.75).expand([2, 3]).to_event(2))

        def step(carry, now_used):
            earlier, before, hour = carry
            with homes(lengths), metered(hour, lengths):
                mode = sample("mode", dist.Categorical(Vindex(moves)[earlier, before]))
                with plate("appliances", 3, dim=-1):
                    sample("used", dist.Bernoulli(use[mode.squeeze(-1)]), obs=now_used)
            return (before, mode, hour + 1), None

        scan(step, (asleep(lengths), asleep(lengths), 0), jnp.swapaxes(used, 0, 1), history=2)

    def log_likelihood(moves, use):
        def chances(now, before, earlier, _):
            return moves[earlier, before, now], use[now]

        return over_paths(*data, 2, chances)

    data = meter_readings(30, 6)
    start = {"moves": [STICKY] * 2, "use": TWO_MODES}
    priors = {"moves": masked(dirichlet(STICKY)), "use": masked(beta(0.25, 0.75))}
    assert_fits(model, data, start, log_likelihood, priors)


# Capture and recapture: newts in two ponds, each followed from the spring when it was first netted


def test_animals_that_enter_late():
    def model(netted, pond):
        shaded = sample("shaded", dist.Uniform(0.0, 1.0))
        sunny = sample("sunny", dist.Uniform(0.0, 1.0))
        catch = sample("catch", dist.Uniform(0.0, 1.0))
        survival = pond * sunny + (1 - pond) * shaded

        def spring(carry, now_netted):
            tagged, alive = carry
            with plate("newts", len(pond)), handlers.mask(mask=tagged):
                chance = tagged * survival * alive + (1 - tagged)
                alive = sample("alive", dist.Bernoulli(clamp_probs(chance)))
                sample("netted", dist.Bernoulli(clamp_probs(catch * alive)), obs=now_netted)
            return (tagged | now_netted.astype(bool), alive), None

        scan(spring, (netted[:, 0].astype(bool), jnp.ones(len(pond), int)), netted[:, 1:].T)

    def log_likelihood(shaded, sunny, catch):
        """The state in the spring of entry is masked, so each of its values has weight 1.

        It is 1 for certain in the first spring, and nothing reads it in the last.
        """
        total = 0.0
        for record, survival in zip(netted, np.where(pond, sunny, shaded), strict=True):
            entry = record.argmax()
            if record.any() and entry < len(record) - 1:
                alive = paths(2, len(record) - entry)
                alive = alive[alive[:, 0] == 1] if entry == 0 else alive
                lives = bernoulli(alive[:, 1:], survival * alive[:, :-1])
                seen = bernoulli(record[entry + 1 :], catch * alive[:, 1:])
                total += np.log((lives * seen).prod(1).sum())
        return total

    rng = np.random.default_rng(2)
    pond, age = np.arange(40) % 2, np.arange(5) - rng.integers(5, size=(40, 1))
    lives_to = rng.geometric(np.where(pond, 0.4, 0.55))[:, None]
    netted = ((age == 0) | ((age > 0) & (age < lives_to) & (rng.random((40, 5)) < 0.7))).astype(int)
    netted[-1] = 0
    assert set(netted.argmax(1)) == set(range(5))
    priors = dict.fromkeys(["shaded", "sunny", "catch"], beta(1.0, 1.0))
    params = assert_fits(model, (netted, pond), {"catch": 0.5}, log_likelihood, priors)
    assert all(0.05 < value < 0.98 for value in params.values())


# Imputation: whether a field was irrigated is -1 where nobody wrote it down


def test_covariate_summed_out_by_a_factor():
    def model(record, slope, crop):
        base, tilt, gain = (sample(name, dist.Normal(0, 2)) for name in ("base", "tilt", "gain"))
        noise = sample("noise", dist.HalfCauchy(1.0))
        with plate("habits", 2):
            recall = sample("recall", dist.Beta(2, 2))
        with plate("fields", len(crop)):
            belief = dist.Bernoulli(logits=base + tilt * slope)
            irrigated = sample("irrigated", belief.mask(False))
            contradicts = (record >= 0) & (record != irrigated)
            factor("record", jnp.where(contradicts, -jnp.inf, belief.log_prob(irrigated)))
            sample("written", dist.Bernoulli(recall[irrigated]), obs=record >= 0)
            sample("crop", dist.Normal(gain * irrigated, noise), obs=crop)

    def log_likelihood(base, tilt, gain, noise, recall):
        total = 0.0
        for irrigated in (0, 1):
            belief = bernoulli(irrigated, special.expit(base + tilt * slope))
            written = np.where(record < 0, 1, record == irrigated)
            written = written * bernoulli(record >= 0, recall[irrigated])
            total += belief * written * stats.norm.pdf(crop, gain * irrigated, noise)
        return np.log(total).sum()

    rng = np.random.default_rng(3)
    slope = rng.normal(size=40)
    truth = (rng.random(40) < special.expit(slope)).astype(int)
    record, crop = np.where(rng.random(40) < 0.5 + 0.3 * truth, truth, -1), rng.normal(2.0 * truth)
    priors = dict.fromkeys(["base", "tilt", "gain"], on_the_line(stats.norm(0, 2)))
    priors |= {"noise": on_the_line(stats.halfcauchy()), "recall": beta(2.0, 2.0)}
    assert_fits(model, (record, slope, crop), {"gain": 1.0}, log_likelihood, priors)


# A mixture on the torus: the directions of wind and swell in two kinds of weather


def test_skewed_mixture_of_pairs_of_angles():
    def model(angles):
        climate = sample("climate", dist.Dirichlet(jnp.full(2, 2.0)))
        focus = 20 * sample("focus", dist.Beta(2.0, 2.0))
        with plate("kinds", 2):
            wind = sample("wind", dist.VonMises(np.pi, 0.5))
            swell = sample("swell", dist.VonMises(0.0, 0.25))
            lean = sample("lean", dist.Beta(4.0, 4.0).expand([2]).to_event(1)) - 0.5
        with plate("days", len(angles)):
            kind = sample("kind", dist.Categorical(climate), infer={"enumerate": "parallel"})
            even = dist.SineBivariateVonMises(
                wind[kind], swell[kind], focus, focus, weighted_correlation=0.25
            )
            sample("angles", dist.SineSkewed(even, lean[kind]), obs=angles)

    def log_likelihood(climate, focus, wind, swell, lean):
        def bump(u, v):
            return np.exp(20 * focus * (np.cos(u) + np.cos(v) + 0.25 * np.sin(u) * np.sin(v)))

        grid = np.linspace(-np.pi, np.pi, 128, endpoint=False)
        mass = bump(grid, grid[:, None]).mean() * (2 * np.pi) ** 2
        u, v = angles[:, :1] - wind, angles[:, 1:] - swell
        skew = 1 + (lean[:, 0] - 0.5) * np.sin(u) + (lean[:, 1] - 0.5) * np.sin(v)
        return np.log((climate * bump(u, v) * skew).sum(1) / mass).sum()

    rng = np.random.default_rng(4)
    angles = rng.vonmises(np.repeat([[-2.8, 1.0], [0.5, -1.5]], 6, axis=0), 8.0)
    start = {"wind": [3.0, 0.0], "swell": [0.5, -1.0]}
    priors = {
        "climate": dirichlet(2.0),
        "focus": beta(2.0, 2.0),
        "wind": on_the_line(stats.vonmises(0.5, np.pi)),
        "swell": on_the_line(stats.vonmises(0.25)),
        "lean": beta(4.0, 4.0),
    }
    params = assert_fits(model, (angles,), start, log_likelihood, priors)
    assert -np.pi <= params["wind"][0] < -2.5, "the first wind has to cross the seam"
