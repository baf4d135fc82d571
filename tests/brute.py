"""An oracle that visits every joint assignment of a program's discrete latents.

It runs the program once per assignment and adds up NumPyro's own `log_prob`s, so it knows nothing
of plates or chains and shares no code with jaxem. It takes Bernoulli and Categorical latents, and
NaN for missing data. Check weights by repeating rows, and masks by leaving rows out.
"""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from scipy.special import logsumexp, softmax


@dataclass(frozen=True)
class Table:
    """Arrays by site name, whose first axis runs over the joint assignments."""

    values: dict
    log_probs: dict
    sizes: dict

    @property
    def log_joint(self):
        return sum(map(_total, self.log_probs.values()))

    @property
    def log_likelihood(self):
        return logsumexp(self.log_joint)

    @property
    def entropy(self):
        log_posterior = self.log_joint - self.log_likelihood
        possible = log_posterior[np.isfinite(log_posterior)]
        return -np.exp(possible) @ possible

    def posterior(self, site):
        return self._marginal(site, self.log_joint)

    def filtered(self, site, outside=()):
        """The posterior at each step given the data so far; `outside` lists sites with no time."""

        def up_to(t):
            return sum(
                _total(log_prob if name in outside else log_prob[:, : t + 1])
                for name, log_prob in self.log_probs.items()
            )

        # Every path up to t has equally many continuations, so the repeats cancel.
        steps = range(self.values[site].shape[1])
        return np.stack([self._marginal(site, up_to(t))[t] for t in steps])

    def given(self, **known):
        """The assignments that agree with `known` wherever it is not NaN."""
        clashes = sum(
            _total((self.values[name] != value) & ~np.isnan(value)) for name, value in known.items()
        )
        return Table(
            {name: value[clashes == 0] for name, value in self.values.items()},
            {name: log_prob[clashes == 0] for name, log_prob in self.log_probs.items()},
            self.sizes,
        )

    def _marginal(self, site, log_joint):
        return np.tensordot(softmax(log_joint), np.eye(self.sizes[site])[self.values[site]], 1)


def tabulate(model, params, *args, **kwargs):
    """The log-probability of each site under every assignment, at these parameters."""
    shapes, sizes = {}, {}

    def sites(latents):
        inputs = jax.tree.map(_to_jax, (args, kwargs, params))
        program = handlers.substitute(handlers.seed(model, 0), {**inputs[2], **latents})
        trace = handlers.trace(program).get_trace(*inputs[0], **inputs[1])
        # A sample site named in `params` holds a prior, which is no part of the likelihood.
        return {
            k: site for k, site in trace.items() if site["type"] == "sample" and k not in params
        }

    def find_latents():
        for name, site in sites({}).items():
            if not site["is_observed"]:
                shapes[name] = jnp.shape(site["value"])
                sizes[name] = len(site["fn"].enumerate_support(expand=False))

    def log_probs(latents):
        return {k: _log_prob(site["fn"], site["value"]) for k, site in sites(latents).items()}

    with jax.enable_x64(True):
        jax.eval_shape(find_latents)
        values = _assignments(shapes, sizes)
        count = math.prod(sizes[name] ** math.prod(shapes[name]) for name in shapes)
        table = jax.jit(jax.vmap(log_probs, axis_size=count))(values)
        return Table(values, jax.tree.map(np.asarray, table), sizes)


def assert_matches(fit, table):
    """The fit's likelihood, posteriors and decoding are those of the table."""
    np.testing.assert_allclose(fit.log_likelihood, table.log_likelihood, rtol=1e-10, atol=1e-10)
    for site in table.values:
        np.testing.assert_allclose(
            fit.posterior(site), table.posterior(site), atol=1e-10, strict=True
        )
    if table.values:
        # Compared by probability, since several assignments may share the maximum.
        decoded = fit.decode()
        chosen = table.given(**{site: np.asarray(decoded[site], float) for site in table.values})
        np.testing.assert_allclose(chosen.log_joint, [table.log_joint.max()], rtol=1e-10)


def _assignments(shapes, sizes):
    per_site = [
        list(itertools.product(range(sizes[name]), repeat=math.prod(shape)))
        for name, shape in shapes.items()
    ]
    columns = zip(*itertools.product(*per_site), strict=True)
    return {
        name: np.reshape(column, (-1, *shape))
        for (name, shape), column in zip(shapes.items(), columns, strict=True)
    }


def _log_prob(fn, value):
    """Log-probabilities that start with the site's batch axes and leave out NaN entries."""
    if isinstance(fn, dist.ExpandedDistribution | dist.Independent):
        return _log_prob(fn.base_dist, value)
    if isinstance(fn, dist.Unit):
        return fn.log_factor
    seen = ~jnp.isnan(value)
    if isinstance(fn, dist.MultivariateNormal):
        # Missing entries become independent standard normals at 0, whose density is then removed.
        both = seen[..., :, None] & seen[..., None, :]
        cov = jnp.where(both, fn.covariance_matrix, jnp.eye(value.shape[-1]))
        padded = dist.MultivariateNormal(0.0, cov).log_prob(jnp.where(seen, value - fn.loc, 0.0))
        return padded + (~seen).sum(-1) * math.log(2 * math.pi) / 2
    filled = jnp.where(seen, value, 0)
    log_prob = fn.log_prob(filled.astype(int) if fn.is_discrete else filled)
    return jnp.where(seen.all(tuple(range(-fn.event_dim, 0))), log_prob, 0.0)


def _to_jax(leaf):
    # The copy keeps JAX from reusing a float32 version of an array that it has seen before.
    return jnp.asarray(np.array(leaf)) if isinstance(leaf, np.ndarray | jax.Array) else leaf


def _total(array):
    return array.reshape(len(array), -1).sum(axis=1)
