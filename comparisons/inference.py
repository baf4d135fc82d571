"""EM against NumPyro's own MAP and NUTS, in answer and in time.

python comparisons/inference.py
python comparisons/inference.py --only coins

All three get the same program, with priors, and the same single start, in float64. MAP is 2,000
Adam steps of `SVI` with `AutoDelta`; NUTS is one chain of 500 warm-up steps and 1,000 draws.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, TraceEnum_ELBO, init_to_value
from numpyro.infer.autoguide import AutoDelta

import jaxem
from datasets import load, matrix
from jaxem.checking.relabel import Move, Symmetry, align
from output import heading, panels, print_table, save

KEY = jax.random.key(0)
SUMMED = {"enumerate": "parallel"}


def coins(heads):
    bias = numpyro.sample("bias", dist.Beta(2.0, 2.0).expand([2]).to_event(1))
    with numpyro.plate("rounds", len(heads)):
        z = numpyro.sample("z", dist.Categorical(jnp.full(2, 0.5)), infer=SUMMED)
        numpyro.sample("heads", dist.Binomial(10, bias[z]), obs=heads)


def normals(x):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(2, 2.0)))
    mean = numpyro.sample("mean", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    sd = numpyro.sample("sd", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights), infer=SUMMED)
        numpyro.sample("x", dist.Normal(mean[z], sd[z]), obs=x)


def classes(answers):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(2, 2.0)))
    yes = numpyro.sample("yes", dist.Beta(2.0, 2.0).expand([2, answers.shape[1]]).to_event(2))
    with numpyro.plate("rows", len(answers)):
        z = numpyro.sample("z", dist.Categorical(weights), infer=SUMMED)
        numpyro.sample("answers", dist.Bernoulli(yes[z]).to_event(1), obs=answers)


def problems():
    """By name: a program, its data and a start."""
    rng, even = np.random.default_rng(0), np.full(2, 0.5)
    many = np.concatenate([rng.normal(-1, 0.8, 15_000), rng.normal(2, 1, 5_000)])
    rough = {"weights": even, "mean": np.array([1.0, 5.0]), "sd": np.ones(2)}
    sides = {"weights": even, "yes": np.repeat([[0.3], [0.7]], 7, axis=1)}
    return {
        "two coins": (coins, load("two_coins")["heads"], {"bias": np.array([0.6, 0.5])}),
        "Old Faithful": (normals, matrix("faithful")[:, 0], rough),
        "carcinoma": (classes, matrix("carcinoma"), sides),
        "20,000 rows": (normals, many, rough | {"mean": np.array([-2.0, 3.0])}),
    }


def by_em(model, data, start):
    em = jaxem.EM(model, init_params=start, num_starts=1, progress_bar=False)
    return em.run(KEY, data).params


def by_map(model, data, start):
    continuous = handlers.block(handlers.seed(model, 0), hide=["z"])
    guide = AutoDelta(continuous, init_loc_fn=init_to_value(values=start))
    adam = optax.adam(optax.exponential_decay(0.1, 2000, 0.01))
    svi = SVI(model, guide, adam, TraceEnum_ELBO(max_plate_nesting=1))
    return guide.median(svi.run(KEY, 2000, data, progress_bar=False).params)


def by_nuts(model, data, start):
    kernel = NUTS(model, init_strategy=init_to_value(values=start))
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(KEY, data)
    return mcmc.get_samples()


METHODS = {"EM": by_em, "MAP": by_map, "NUTS": by_nuts}


def timed(method, model, data, start):
    """The answer, and the seconds for a first call, which compiles, and for a second."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        answer = jax.device_get(method(model, jnp.array(data), jax.tree.map(jnp.array, start)))
        seconds.append(time.perf_counter() - began)
    return answer, seconds


def measure(name, model, data, start):
    heading(name)
    results = {method: timed(run, model, data, start) for method, run in METHODS.items()}
    (em, _), (peak, _), (draws, _) = results.values()
    # NUTS may swap the two labels, which run along the first axis of every parameter.
    swap = Symmetry(2, (0, 1), {site: Move((-x.ndim,)) for site, x in start.items()})
    draws = align({site: draws[site] for site in start}, em, [swap])
    means = {site: x.mean(0) for site, x in draws.items()}
    rows = [
        [f"{site}{list(index)}"]
        + [f"{x[index]:.4f}" for x in (em[site], peak[site], means[site], draws[site].std(0))]
        for site in start
        for index in np.ndindex(em[site].shape)
    ]
    objectives = (jaxem.EM(model).at(params, data).objective for params in (em, peak, means))
    rows.append(["objective", *(f"{value:.4f}" for value in objectives), ""])
    for call, label in enumerate(["first call (s)", "second call (s)"]):
        rows.append([label, *(f"{seconds[call]:.3f}" for _, seconds in results.values()), ""])
    print_table(["", "EM", "MAP", "NUTS mean", "NUTS sd"], rows)
    return np.array([seconds for _, seconds in results.values()])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="problems whose names hold it")
    only = parser.parse_args().only
    with jax.enable_x64(True):
        times = {name: measure(name, *rest) for name, rest in problems().items() if only in name}
    if not times:
        parser.error(f"no such problem; there are {', '.join(problems())}")

    figure, axes = panels(2)
    axes[1].sharex(axes[0])
    for call, ax in enumerate(axes):
        for i, method in enumerate(METHODS):
            ax.plot([each[i, call] for each in times.values()], list(times), "o", label=method)
        ax.set(xscale="log", xlabel="seconds", title=["first call", "second call"][call])
        ax.grid(axis="y", color="0.9")
        ax.invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    save(figure, "inference")


if __name__ == "__main__":
    main()
