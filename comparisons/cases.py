"""Every case of `data/reference.json` as a NumPyro program with its arguments.

    case = CASES["galaxies_k3"]
    fit = jaxem.EM(case.model).run(key, *case.args, **case.kwargs)

Declared values are zeros, ones and uniform probabilities: they say nothing about the answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from datasets import load, matrix, reference
from jaxem import models


@dataclass(frozen=True)
class Case:
    """A program, its arguments, and its right answer in the program's own parameters."""

    name: str
    model: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def reference(self) -> dict[str, Any]:
        return reference(self.name)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The optimum."""
        return to_params(self.reference["params"])

    @property
    def standard_errors(self) -> dict[str, np.ndarray]:
        """The errors at the optimum, NaN on a boundary. Not every reference has them."""
        errors = _arrays(self.reference["se_observed_information"])
        if "var" in errors:
            # The delta method, which is exact for observed information at an optimum.
            errors["sd"] = errors.pop("var") / (2 * self.params["sd"])
        return errors


def to_params(values: dict[str, Any]) -> dict[str, np.ndarray]:
    """Parameters as `reference.json` lists them, in the form that the programs take."""
    params = _arrays(values)
    if "var" in params:
        params["sd"] = np.sqrt(params.pop("var"))
    return params


def _arrays(values: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(value, dtype=float) for name, value in values.items()}


def two_coins(heads, tosses):
    """Each round tosses one of two coins, picked with equal chances."""
    prob = numpyro.param("prob", jnp.full(2, 0.5), constraint=constraints.unit_interval)
    with numpyro.plate("rows", len(heads)):
        component = numpyro.sample("component", dist.Categorical(jnp.array([0.5, 0.5])))
        numpyro.sample("heads", dist.Binomial(tosses, prob[component]), obs=heads)


def linkage(cell, freq):
    """Four cells are seen, of which the first merges two hidden ones."""
    theta = numpyro.param("theta", 0.5, constraint=constraints.unit_interval)
    probs = jnp.array([2, theta, 1 - theta, 1 - theta, theta]) / 4
    seen_as = jnp.eye(4)[jnp.array([0, 0, 1, 2, 3])]
    with numpyro.plate("rows", len(cell)), handlers.scale(scale=freq):
        hidden = numpyro.sample("hidden", dist.Categorical(probs))
        numpyro.sample("cell", dist.Categorical(seen_as[hidden]), obs=cell)


def abo(phenotype, freq):
    """Two alleles (A, B or O) decide a blood group (A, B, AB or O)."""
    allele_freq = numpyro.param("allele_freq", jnp.ones(3) / 3, constraint=constraints.simplex)
    seen_as = jnp.eye(4)[jnp.array([[0, 2, 0], [2, 1, 1], [0, 1, 3]])]
    with numpyro.plate("rows", len(phenotype)), handlers.scale(scale=freq):
        mother = numpyro.sample("mother", dist.Categorical(allele_freq))
        father = numpyro.sample("father", dist.Categorical(allele_freq))
        numpyro.sample("phenotype", dist.Categorical(seen_as[mother, father]), obs=phenotype)


def anaesthesia(ratings, rater):
    """Dawid and Skene's model on a table with a row per patient; `rater` names each column's."""
    weights = numpyro.param("weights", jnp.full(4, 0.25), constraint=constraints.simplex)
    confusion = numpyro.param(
        "confusion", jnp.full((5, 4, 4), 0.25), constraint=constraints.simplex
    )
    with numpyro.plate("patients", len(ratings), dim=-2):
        truth = numpyro.sample("truth", dist.Categorical(weights))
        with numpyro.plate("columns", len(rater), dim=-1):
            numpyro.sample("rating", dist.Categorical(confusion[rater, truth]), obs=ratings)


def with_intercept(covariates: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(covariates)), covariates])


def _gaussian_cases() -> list[Case]:
    faithful = matrix("faithful")
    waiting = faithful[:, 1]
    iris = matrix("iris", "sepal_length", "sepal_width", "petal_length", "petal_width")
    mixtures = {
        "faithful_waiting_k2": (waiting, 2),
        "faithful_waiting_k2_tied": (waiting, 2, "tied"),
        "faithful_k2_full": (faithful, 2),
        "faithful_k2_diag": (faithful, 2, "diagonal"),
        "faithful_k2_spherical": (faithful, 2, "spherical"),
        "faithful_k2_tied": (faithful, 2, "tied"),
        "faithful_k3_tied": (faithful, 3, "tied"),
        "iris_k3": (iris, 3),
        "galaxies_k3": (load("galaxies")["velocity"], 3),
    }
    stretch, tuned = matrix("tonedata").T
    return [
        *(Case(name, models.gaussian_mixture, args) for name, args in mixtures.items()),
        Case("tonedata_k2", models.regression_mixture, (with_intercept(stretch), tuned, 2)),
        Case("airquality", models.incomplete_normal, (matrix("airquality"),)),
    ]


def _count_cases() -> list[Case]:
    deaths, days = matrix("death_notices").T
    students = load("biochemists")
    articles = students.pop("art")
    design = with_intercept(np.column_stack(list(students.values())))
    earthquakes = load("earthquakes")["count"]
    return [
        Case("two_coins", two_coins, (load("two_coins")["heads"], 10)),
        Case("three_coins", models.coin_mixture, (load("three_coins")["heads"], 3, 2)),
        Case("death_notices_k2", models.poisson_mixture, (deaths, 2), {"row_weights": days}),
        Case("biochemists_zip", models.zero_inflated_poisson, (design, articles)),
        Case("earthquakes_k2", models.poisson_hmm, (earthquakes, 2)),
        Case("earthquakes_k3", models.poisson_hmm, (earthquakes, 3)),
    ]


def _categorical_cases() -> list[Case]:
    def on_last_column(name: str, table: np.ndarray, num_classes: int, num_levels: int) -> Case:
        args = (table[:, :-1], num_classes, num_levels)
        return Case(name, models.latent_class, args, {"design": with_intercept(table[:, -1])})

    election = matrix("election")
    complete = election[~np.isnan(election).any(axis=1)].astype(int)
    rater = np.array([0, 0, 0, 1, 2, 3, 4])
    return [
        Case("carcinoma_k2", models.latent_class, (matrix("carcinoma"), 2)),
        Case("carcinoma_k3", models.latent_class, (matrix("carcinoma"), 3)),
        on_last_column("cheating_gpa_k2", matrix("cheating"), 2, 2),
        on_last_column("election_party_k3", election, 3, 4),
        on_last_column("election_party_k3_complete", complete, 3, 4),
        Case("linkage", linkage, (np.arange(4), load("linkage")["freq"])),
        Case("abo", abo, (np.arange(4), load("abo")["freq"])),
        Case("anaesthesia", anaesthesia, (matrix("anaesthesia"), rater)),
    ]


CASES = {case.name: case for case in _count_cases() + _gaussian_cases() + _categorical_cases()}
