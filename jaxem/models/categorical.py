"""Programs for categorical answers, numbered from 0."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from jaxem.models.parts import Array, Shape, data_shape, real, simplex


def latent_class(
    answers: Array | None,
    num_classes: int,
    num_levels: int | tuple[int, ...] = 2,
    *,
    design: Array | None = None,
    row_weights: Array = 1.0,
    shape: Shape | None = None,
) -> None:
    """Each of N people is in one of K classes, and answers J items independently given the class.

    `answers` has shape (N, J). `num_levels` is the number of possible answers: one for all items,
    or a tuple with one per item. The latent site is "class". The parameters are `item_probs`
    (J, K, most levels) and `weights` (K,).

    With a `design` (N, P), `class_coef` (K - 1, P) takes the place of `weights`. It gives the log
    odds of each later class against class 0.
    """
    num_rows, num_items = data_shape(answers, shape)
    # A level that an item lacks is declared as exactly 0, which fixes it there.
    levels = np.broadcast_to(num_levels, num_items)[:, None, None]
    uniform = np.repeat((np.arange(levels.max()) < levels) / levels, num_classes, axis=1)
    item_probs = numpyro.param("item_probs", jnp.asarray(uniform), constraint=constraints.simplex)
    if design is None:
        membership = dist.Categorical(simplex("weights", num_classes))
    else:
        class_coef = real("class_coef", num_classes - 1, design.shape[1])
        logits = jnp.concatenate([jnp.zeros((num_rows, 1)), design @ class_coef.T], axis=1)
        membership = dist.Categorical(logits=logits)
    with numpyro.plate("rows", num_rows), handlers.scale(scale=row_weights):
        z = numpyro.sample("class", membership)
        probs = jnp.swapaxes(item_probs, 0, 1)[z]
        numpyro.sample("answers", dist.Categorical(probs).to_event(1), obs=answers)


def dawid_skene(
    item: Array,
    rater: Array,
    rating: Array | None,
    num_items: int,
    num_raters: int,
    num_classes: int,
) -> None:
    """Raters label items, each with errors of their own (Dawid and Skene, 1979).

    `item`, `rater` and `rating` have one entry per label given, in any order. The latent site is
    "truth", one of K classes per item. The parameters are `weights` (K,) and `confusion`
    (raters, K, K), the chance of each rating given the rater and the truth.
    """
    weights = simplex("weights", num_classes)
    # Raters start out better than chance, so that class k comes to mean rating k.
    mostly_right = 0.5 * jnp.eye(num_classes) + 0.5 / num_classes
    confusion = numpyro.param(
        "confusion", jnp.tile(mostly_right, (num_raters, 1, 1)), constraint=constraints.simplex
    )
    with numpyro.plate("items", num_items):
        truth = numpyro.sample("truth", dist.Categorical(weights))
    with numpyro.plate("ratings", len(item)):
        numpyro.sample("rating", dist.Categorical(confusion[rater, truth[item]]), obs=rating)
