"""One measured figure, and how it is set beside the peers'."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

JAXEM = "jaxem"


class Result(NamedTuple):
    """One library's figure, and the answer that it computed."""

    figure: float
    answer: Any = None


@dataclass(frozen=True)
class Row:
    """jaxem's figure beside the best other one. Lower is better, except for cores."""

    what: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    answers: str = ""
    unit: str = "s"
    capped: bool = False  # The peer ran out of time, so `theirs` is a lower bound.
    baseline: bool = False  # `peer` is another run of jaxem, and the ratio is a cost.
    others: dict[str, float] = field(default_factory=dict)
    section: str = ""
    case: str = ""

    @property
    def ratio(self) -> float | None:
        if self.theirs is None:
            return None
        return self.ours / self.theirs if self.baseline else self.theirs / self.ours


Cases = dict[str, Callable[[], Iterable[Row]]]


def against_peers(what: str, results: dict[str, Result], rtol: float = 1e-8, **fields) -> Row:
    """jaxem beside the best peer, with every peer's answer checked."""
    peers = dict(results)
    ours = peers.pop(JAXEM)
    if not peers:
        return Row(what, ours.figure, **fields)
    fields.setdefault("answers", agreement(results, rtol))
    figures = {name: result.figure for name, result in peers.items()}
    best = min(figures, key=figures.get)
    return Row(what, ours.figure, best, figures.pop(best), others=figures, **fields)


def agreement(results: dict[str, Result], rtol: float) -> str:
    """Which peers' answers differ from jaxem's, relative to its largest entry."""
    ours = np.asarray(results[JAXEM].answer)
    differing = []
    for name, result in results.items():
        if result.answer is None:
            return ""
        theirs = np.asarray(result.answer)
        gap = np.max(np.abs(theirs - ours)) / np.max(np.abs(ours))
        # A float32 sum over a million rows keeps about four digits.
        if not gap <= (max(rtol, 2e-4) if np.float32 in (ours.dtype, theirs.dtype) else rtol):
            differing.append(f"{name} by {gap:.0e}")
    return "DIFFER: " + ", ".join(differing) if differing else "agree"
