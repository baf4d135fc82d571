"""What a call of a program gives, and what is known of it between calls."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Arrays = dict[str, Any]


class CannotCheck(Exception):
    """The comparison cannot be made; the message says why."""


@dataclass(frozen=True)
class Latent:
    """A finite site that is unobserved, or observed with entries that may be missing."""

    size: int
    shape: tuple[int, ...]  # time comes first in a scan
    observed: bool
    scan: int | None  # which scan holds it


class Record(NamedTuple):
    """What one call of the program gives, by site name."""

    log_probs: Arrays
    weights: Arrays
    absent: Arrays  # the cells of a latent that are masked, or whose label is known
    gaps: Arrays  # whether the site's data hold a NaN
    constraints: dict[str, Any]
    bounds: Arrays  # the ends of a prior's range, where its declared support may be wider
    declared: Arrays


@dataclass
class Findings:
    """What the first calls of a program showed, which the later ones rely on."""

    latents: dict[str, Latent] = field(default_factory=dict)
    with_gaps: set[str] = field(default_factory=set)
    # The discrete sites observed as floats or booleans, and those of them that serve as indices.
    convertible: set[str] = field(default_factory=set)
    indices: set[str] = field(default_factory=set)
    asks_for_keys: bool = False


def is_gap_of_mask(site: str) -> bool:
    """Whether this is NumPyro's name for the missing half of an `obs_mask`."""
    return site.endswith("_unobserved")
