"""Simulated data, each with its program and a start that every library is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import jaxem
from jaxem import models

KEY = jax.random.key(0)


@dataclass(frozen=True)
class Workload:
    model: Callable[..., None]
    args: tuple[Any, ...]
    start: dict[str, np.ndarray] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The same objective with the latents summed by hand, where NumPyro cannot sum them.
    svi_model: Callable[..., None] | None = None

    def em(self, **options: Any) -> jaxem.EM:
        """From the shared start alone."""
        return jaxem.EM(
            self.model, num_starts=1, init_params=self.start, progress_bar=False, **options
        )

    def fit(self, **options: Any) -> jaxem.Fit:
        return self.em(**options).run(KEY, *self.args, **self.kwargs)

    def steps(self, count: int, **options: Any) -> float:
        """A `Stepper`: plain EM, with nothing that a peer's pass does not have."""
        return self.fit(accelerate=False, tol=0, max_steps=count, **options).history[count - 1]


def scaled(size: int, scale: float, least: int = 300) -> int:
    """Odd, so that no size is a multiple of a block."""
    return max(int(size * scale), min(size, least)) | 1


def gaussian_mixture(
    rows: int, dims: int, components: int, covariance: str = "full", gap: float = 3.0
) -> Workload:
    """Unit Gaussians whose nearest two centres are `gap` apart. One dimension gives flat data."""
    rng = np.random.default_rng(0)
    centres = np.arange(components)[:, None] if dims == 1 else rng.normal(size=(components, dims))
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    centres = (centres - centres.mean(0)) * gap / distances[distances > 0].min()
    x = rng.normal(size=(rows, dims))
    # In pieces, so that making the data does not set the process's peak memory.
    for piece in np.array_split(x, 1 + rows // 100_000):
        piece += centres[rng.integers(components, size=len(piece))]
    mean = centres + rng.normal(size=centres.shape) * 0.2 * gap / np.sqrt(dims)
    if dims == 1:
        x, mean, spread = x[:, 0], mean[:, 0], {"sd": np.full(components, 1.5)}
    else:
        spread = {
            "full": {"cov": np.tile(2 * np.eye(dims), (components, 1, 1))},
            "tied": {"cov": 2 * np.eye(dims)},
            "diagonal": {"sd": np.full((components, dims), 1.5)},
            "spherical": {"sd": np.full(components, 1.5)},
        }[covariance]
    start = {"weights": np.full(components, 1 / components), "mean": mean, **spread}
    return Workload(models.gaussian_mixture, (x, components, covariance), start)


def latent_class(rows: int, items: int, classes: int, levels: int = 2) -> Workload:
    rng = np.random.default_rng(0)
    probs = 0.8 * rng.dirichlet(np.full(levels, 0.5), size=(items, classes)) + 0.2 / levels
    member = rng.integers(classes, size=rows)
    answers = np.stack(
        [(rng.random((rows, 1)) > item.cumsum(-1)[member, :-1]).sum(-1) for item in probs], axis=1
    )
    start = {"weights": np.full(classes, 1 / classes), "item_probs": (probs + 1 / levels) / 2}
    return Workload(models.latent_class, (answers, classes, levels), start)


def gaussian_hmm(sequences: int, length: int, states: int) -> Workload:
    """Chains of numbers that jump to a random state at one step in ten."""
    rng = np.random.default_rng(0)
    spell = np.cumsum(rng.random(sequences * length) < 0.1).reshape(sequences, length)
    centres = 2.0 * np.arange(states) - (states - 1)
    x = rng.choice(centres, spell.max() + 1)[spell] + rng.normal(size=spell.shape)
    start = {
        "initial": np.full(states, 1 / states),
        "transition": 0.5 * np.eye(states) + 0.5 / states,
        "mean": centres + 0.3 * rng.normal(size=states),
        "sd": np.full(states, 1.5),
    }
    if sequences == 1:
        return Workload(models.gaussian_hmm, (x[0], states), start)
    return Workload(
        models.gaussian_hmm, (x, states), start, {"lengths": np.full(sequences, length)}
    )
