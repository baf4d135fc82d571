"""A fit as one printed table."""

from typing import Any

import jax
import numpy as np

from jaxem.reporting.diagnosis import REASONS
from jaxem.solve.status import Status
from jaxem.support.errors import ModelError
from jaxem.support.thresholds import MOST_SUMMARISED


def by_entry(params: dict[str, Any]) -> dict[str, float]:
    entries = {}
    for (site, *path), values in jax.tree.leaves_with_path(params):
        for index, value in np.ndenumerate(np.asarray(values)):
            place = f"[{', '.join(map(str, index))}]" if index else ""
            entries[f"{site.key}{jax.tree_util.keystr(tuple(path))}{place}"] = float(value)
    return entries


def _criteria(fit: Any) -> dict[str, Any]:
    try:
        return {
            "free parameters": fit.num_params,
            "AIC, BIC": f"{float(fit.aic):.3f}, {float(fit.bic):.3f}",
        }
    except ModelError as refusal:
        return {"free parameters": refusal}


def summary(
    fit: Any,
    errors: dict[str, Any] | None,
    missing: dict[str, int] | None,
    is_large: bool,
    is_dear: bool,
) -> str:
    """A large fit has too many values for errors unasked, and a dear one for their count too."""
    estimates, spreads = by_entry(fit.params), by_entry(errors or {})
    width = max(map(len, ["parameter", *estimates]))
    lines = [f"{'parameter':<{width}}  {'estimate':>12}  {'std. error':>12}"]
    for name, value in estimates.items():
        error = spreads.get(name, np.nan)
        lines.append(
            f"{name:<{width}}  {value:>12.6g}  {'-' if np.isnan(error) else f'{error:.4g}':>12}"
        )
    facts = {
        "status": f"{fit.status}, after {fit.num_steps} steps ({fit.num_passes} passes)",
        "log-likelihood": f"{float(fit.log_likelihood):.6f}",
        **({} if is_dear else _criteria(fit)),
        "starts": f"{int(fit.starts.num_agreeing)} of {len(fit.starts.sound)} reached this optimum",
    }
    if missing is not None:
        gaps = ", ".join(f"{n} in {site}" for site, n in missing.items() if n)
        facts["missing entries"] = gaps or "none"
    if is_large:
        left_out = "errors and criteria" if is_dear else "errors"
        facts["left out"] = f"{left_out}, as there are over {MOST_SUMMARISED:,} values"
    if not fit.num_steps:
        facts = {name: fact for name, fact in facts.items() if name not in ("status", "starts")}
    lines += ["", *(f"{name:<16} {value}" for name, value in facts.items())]
    is_plain = fit.message == REASONS[Status.CONVERGED]
    return "\n".join(lines if is_plain else [*lines, fit.message])
