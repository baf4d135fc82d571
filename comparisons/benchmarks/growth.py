"""What ten times each size costs a fit and its queries, in time and in memory."""

from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks import shapes
from benchmarks.rows import Cases, Row
from benchmarks.timing import fresh, once, peak_megabytes, warm
from benchmarks.workloads import KEY, Workload, gaussian_hmm, gaussian_mixture

STEPS = 10


def separate_sites(x):
    with numpyro.plate("rows", x.shape[1]):
        z = numpyro.sample("z", dist.Categorical(jnp.ones(3) / 3))
        for j, column in enumerate(x):
            mean = numpyro.param(f"mean{j}", jnp.arange(3.0))
            numpyro.sample(f"x{j}", dist.Normal(mean[z]), obs=column)


def _sites(count: int) -> Workload:
    return Workload(separate_sites, (np.random.default_rng(0).normal(1, 2, (count, 20_001)),))


def _network(weights: int) -> Workload:
    return shapes.gated(10_001, int(weights**0.5))


SIZES: dict[str, tuple[int, Callable[[int], Workload]]] = {
    "rows": (150_001, partial(gaussian_mixture, dims=4, components=6)),
    "components": (12, partial(gaussian_mixture, 40_001, 6)),
    "columns, diagonal": (25, lambda n: gaussian_mixture(20_001, n, 10, "diagonal")),
    "columns, full": (24, lambda n: gaussian_mixture(10_001, n, 3)),
    "levels": (4_000, lambda n: shapes.topics(200_001, n, 10)),
    "sites": (12, _sites),
    "sequence length": (300, lambda n: gaussian_hmm(150, n, 5)),
    "parameters": (4_000, _network),
}


def _figures(name: str, times: int) -> dict[str, float]:
    size, make = SIZES[name]
    work = make(times * size)
    before, run = peak_megabytes(), partial(work.fit, tol=0, max_steps=STEPS)
    first, fit = once(run)
    queries = {
        "run": run,
        "with_data": lambda: fit.with_data(*work.args, **work.kwargs),
        "posterior": partial(fit.posterior, fit.latent_sites[0]),
        "decode": fit.decode,
        "sample_latents": partial(fit.sample_latents, KEY),
        "pointwise": fit.pointwise_log_likelihood,
        "impute": partial(fit.impute, fit._plan().terms[-1].site.name),
    }
    seconds = {what: warm(query).figure for what, query in queries.items()}
    return {"first run": first, **seconds, "memory": peak_megabytes() - before}


def _growth(name: str) -> Iterator[Row]:
    small, large = (fresh(_figures, name, times) for times in (1, 10))
    for what in small:
        unit = "MB" if what == "memory" else "s"
        yield Row(what, large[what], "a tenth", small[what], unit=unit, baseline=True)


def cases(scale: float) -> Cases:
    return {f"ten times the {name}": partial(_growth, name) for name in SIZES}
