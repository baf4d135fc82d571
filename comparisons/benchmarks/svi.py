"""NumPyro's SVI as a peer: Adam on the same objective, in its default float32.

`SVI.run` compiles at every call, so `climb` compiles `SVI.update` once, off the clock, and stops it
at the first step that is good enough. That is SVI at its best.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers, optim
from numpyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from numpyro.infer.autoguide import AutoDelta

from benchmarks.rows import Result
from benchmarks.workloads import KEY, Workload

LEARNING_RATE = 0.05


def for_program(model: Callable[..., None], guide: Callable[..., Any] | None = None) -> SVI:
    """SVI with the program's discrete latents summed out."""
    from numpyro.contrib.funsor import config_enumerate

    guide = guide or (lambda *_: None)
    return SVI(config_enumerate(model), guide, optim.Adam(LEARNING_RATE), TraceEnum_ELBO())


def _for_workload(work: Workload) -> SVI:
    model = work.svi_model or work.model
    sites = handlers.trace(handlers.seed(model, KEY)).get_trace(*work.args).values()
    hidden = [site for site in sites if site["type"] == "sample" and not site["is_observed"]]
    if not hidden:
        return SVI(model, lambda *_: None, optim.Adam(LEARNING_RATE), Trace_ELBO())
    priors = [site["name"] for site in hidden if not site["fn"].support.is_discrete]
    guide = AutoDelta(handlers.block(handlers.seed(model, KEY), expose=priors)) if priors else None
    return for_program(model, guide)


def climb(
    work: Workload, small: Workload, optimum: dict[str, Any], target: float, cap: float
) -> tuple[Result, bool]:
    """Warm seconds to reach the target objective, and whether the cap came first.

    The answer is SVI's objective at `optimum`, which shows that it climbs the same function even
    when it runs out of time. `small` has the same parameters, and keeps the untimed set-up cheap.
    """
    svi = _for_workload(small)
    arrays = {i: jnp.asarray(a) for i, a in enumerate(work.args) if isinstance(a, np.ndarray)}

    def state_at(params):
        named = {
            name + suffix: jnp.asarray(value, jnp.float32)
            for name, value in params.items()
            for suffix in ("", "_auto_loc")
        }
        return svi.init(KEY, *small.args, init_params=named)

    @jax.jit
    def advance(state, arrays, steps):
        args = [arrays.get(i, value) for i, value in enumerate(work.args)]

        def step(carry):
            state, loss = svi.update(carry[0], *args)
            return state, -loss, carry[2] - 1

        start = (state, jnp.float32(-np.inf), steps)
        return jax.lax.while_loop(lambda c: (c[1] < target) & (c[2] > 0), step, start)[:2]

    answer = np.float32(advance(state_at(optimum), arrays, 1)[1])
    start = state_at(work.start or {})
    jax.block_until_ready(advance(start, arrays, 0))
    # Long enough that looking at the clock between them costs nothing.
    steps = max(1, 200_000 // len(work.args[0]))

    def attempt():
        state, began = start, time.perf_counter()
        while True:
            state, objective = advance(state, arrays, steps)
            reached, seconds = bool(objective >= target), time.perf_counter() - began
            if reached or seconds > cap:
                return not reached, seconds

    attempts = [attempt()]
    if attempts[0][1] < cap / 5:
        attempts += [attempt(), attempt()]
    capped, seconds = min(attempts)
    return Result(seconds, answer), capped
