"""The result of a comparison, and its table."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC

from jaxem.compare.thresholds import NO_SPREAD

Verdict = Literal["agrees", "disagrees", "cannot tell"]


class Row(NamedTuple):
    """One entry of a parameter. The last four come from NUTS, and are NaN without it."""

    name: str
    em: float
    map: float
    mean: float = np.nan
    sd: float = np.nan
    r_hat: float = np.nan
    effective_size: float = np.nan


def entry_name(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def summarise(params: dict, map_params: dict, chains: dict) -> list[Row]:
    """A row for each entry. `chains` holds draws shaped (chain, draw, ...), or nothing."""
    rows = []
    for name, value in params.items():
        for index in np.ndindex(value.shape):
            row = Row(entry_name(name, index), float(value[index]), float(map_params[name][index]))
            if chains:
                draws = chains[name][:, :, *index]
                row = row._replace(mean=float(draws.mean()), sd=float(draws.std()))
                if np.ptp(draws) > NO_SPREAD * abs(row.mean):
                    scaled = (draws - row.mean) / row.sd
                    r_hat, size = split_gelman_rubin(scaled), effective_sample_size(scaled)
                    # The estimate turns negative where draws alternate, which is no fault.
                    size = min(size, draws.size) if size > 0 else draws.size
                    row = row._replace(r_hat=float(r_hat), effective_size=float(size))
            rows.append(row)
    return rows


@dataclass(frozen=True, repr=False)
class Comparison:
    """A fit beside gradient ascent and NUTS on the same program. Print it for the table.

    Attributes:
        verdict: "agrees", "disagrees" or "cannot tell".
        reason: why, in a sentence.
        em_objective: the log-likelihood plus log prior that the fit reports.
        objective: the same, recomputed from NumPyro's densities at the fit's parameters.
        map_objective: the highest maximum that gradient ascent found.
        map_params: where it found it, with the fit's labels.
        samples: NUTS draws of all chains by site, with the fit's labels.
        mcmc: NumPyro's sampler, whose own draws are not relabelled.
        divergences: how many of its transitions diverged.
        priors: by site, the prior that NUTS used.
        rows: the lines of the table.

    What was not reached is NaN, empty or None.
    """

    verdict: Verdict
    reason: str
    em_objective: float
    objective: float = np.nan
    map_objective: float = np.nan
    map_params: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)
    mcmc: MCMC | None = None
    divergences: int = 0
    priors: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return self.verdict == "agrees"

    def __repr__(self) -> str:
        header = ["", "EM", "MAP", "NUTS mean", "NUTS sd", "r-hat", "effective size"]
        formats = [".6g", ".6g", ".6g", ".3g", ".3f", ".0f"]
        cells = [header]
        cells += [[row.name, *map(_number, row[1:], formats)] for row in self.rows]
        for label, *values in (
            ("objective", self.em_objective, self.map_objective),
            ("recomputed", self.objective, np.nan),
        ):
            cells.append([label, *(_number(value, ".6f") for value in values), *[""] * 4])
        columns = range(len(header) if self.mcmc else 3)
        widths = [max(len(line[column]) for line in cells) for column in columns]
        lines = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
            for line in cells
        ]
        if self.mcmc:
            chains, draws = self.mcmc.num_chains, self.mcmc.num_samples
            lines += ["", f"NUTS: {chains} chains of {draws} draws, {self.divergences} divergences"]
            for prior in dict.fromkeys(self.priors.values()):
                names = ", ".join(name for name in self.priors if self.priors[name] == prior)
                lines.append(f"Prior for {names}: {prior}")
        return "\n".join([*lines, "", f"Verdict: {self.verdict}. {self.reason}"])


def _number(value: float, spec: str) -> str:
    return "" if np.isnan(value) else format(value, spec)
