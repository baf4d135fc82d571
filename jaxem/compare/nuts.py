"""NUTS on the summed-out density, with weak priors where the program has none."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

from jaxem.compare import thresholds
from jaxem.compare.terrain import Terrain

PRIORS = {
    "own": "the program's own",
    "flat": "flat over its constraint",
    "normal": "normal when unconstrained, around the estimates pooled over labels, "
    f"{thresholds.PRIOR_WIDTH:g} times as wide as their spread and one observation's error",
}


def run_nuts(
    key: jax.Array, terrain: Terrain, num_warmup: int, num_samples: int, num_chains: int
) -> MCMC:
    """Run chains from beside the fit, in the terrain's units; again, gently, if they diverge."""
    space, origin, steps = terrain.space, terrain.origin, terrain.steps

    @jax.jit
    def potential(x: jax.Array) -> jax.Array:
        free = origin + steps * x
        params, log_jacobian = space.with_jacobian(free)
        distance = (free - terrain.centre) / (thresholds.PRIOR_WIDTH * terrain.spread)
        return jnp.sum(space.is_normal * distance**2) / 2 - terrain.density(params) - log_jacobian

    starts = np.array([(terrain.near() - origin) / steps for _ in range(num_chains)])
    for acceptance in thresholds.ACCEPTANCES:
        kernel = NUTS(
            potential_fn=potential,
            dense_mass=space.size <= num_warmup // thresholds.WARMUP_PER_COORDINATE,
            target_accept_prob=acceptance,
            forward_mode_differentiation=terrain.surface.forward_mode,
        )
        mcmc = MCMC(
            kernel,
            num_warmup=num_warmup,
            num_samples=num_samples,
            num_chains=num_chains,
            chain_method=_one_by_one,
            postprocess_fn=lambda x: space.with_jacobian(origin + steps * x)[0],
            progress_bar=False,
        )
        mcmc.run(key, init_params=starts)
        if count_divergences(mcmc) <= thresholds.MAX_DIVERGENT * num_chains * num_samples:
            break
    return mcmc


def count_divergences(mcmc: MCMC) -> int:
    return int(np.asarray(mcmc.get_extra_fields(group_by_chain=True)["diverging"]).sum())


def _one_by_one(chain: Callable) -> Callable:
    """All chains in one compiled loop; NumPyro's "sequential" sets each up op by op."""
    return jax.jit(lambda inputs: jax.lax.map(chain, inputs))
