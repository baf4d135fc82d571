"""Look inside a distribution: its parts, and whether its draws follow its density."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpyro.distributions as dist

from jaxem.program.describe import peel
from jaxem.support.arrays import is_traced

_UNCENSORED = "ignores the censoring when it draws. Give the censoring a model of its own"
# The samplers of NumPyro's that do not follow the density beside them.
_UNFAITHFUL = {
    dist.LeftCensoredDistribution: _UNCENSORED,
    dist.RightCensoredDistribution: _UNCENSORED,
    dist.IntervalCensoredDistribution: _UNCENSORED,
    dist.MaskedDistribution: "is inside another distribution, whose draws ignore the mask",
    dist.TruncatedPolyaGamma: "draws only from an approximation",
}


def parts_of(fn: Any) -> Iterator[Any]:
    """A distribution, and all those that it wraps or mixes."""
    yield fn
    for value in vars(fn).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, dist.Distribution):
                yield from parts_of(part)


def obstacle_to_drawing(fn: Any) -> str | None:
    """Why a draw from this distribution need not follow its `log_prob`, if there is a reason."""
    for part in parts_of(peel(fn).base):
        if (reason := _obstacle(part)) is not None:
            return f"its {type(part).__name__} {reason}"
    return None


def _obstacle(fn: Any) -> str | None:
    sampler = _definer(fn, "sample")
    density = _definer(fn, "log_prob", "component_log_probs")
    if sampler is dist.Distribution:
        return "has no `sample` method"
    if sampler is density and sampler in _UNFAITHFUL:
        return _UNFAITHFUL[sampler]
    if sampler is dist.Delta and (is_traced(fn.log_density) or np.any(fn.log_density)):
        return "has a `log_density`, which changes the density but not the draws"
    # A site draws through `sample_with_intermediates`, which need not call `sample`.
    for method in ("sample", "sample_with_intermediates"):
        definer = _definer(fn, method)
        if definer is not dist.Distribution and not _belong_together(definer, density):
            return (
                f"has the density of {density.__name__} but the `{method}` of "
                f"{definer.__name__}. Define both in one class"
            )
    return None


def _definer(fn: Any, *names: str) -> Any:
    """The first of a distribution's classes to define any of these methods."""
    return next(kind for kind in type(fn).__mro__ if vars(kind).keys() & names)


def _belong_together(sampler: Any, density: Any) -> bool:
    """Whether the sampler of one class was written for the density of the other."""
    are_numpyros = all(kind.__module__.startswith("numpyro.") for kind in (sampler, density))
    is_its_first = issubclass(sampler, density) and density.sample is dist.Distribution.sample
    return sampler is density or are_numpyros or is_its_first
