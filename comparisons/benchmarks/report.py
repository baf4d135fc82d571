"""Rows as text, as a saved file, as a Markdown table and as a chart."""

import json
import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import jax

from benchmarks import peers
from benchmarks.rows import Row

HEADER = ["Section", "Case", "Figure", "jaxem", "Beside", "Its figure", "Ratio", "Answers"]
KEY = (
    "A ratio is the best peer's figure over jaxem's: above 1, jaxem is ahead. "
    "A cost is jaxem's figure over its own on the baseline named beside it."
)


def environment() -> str:
    """The hardware and the libraries' versions."""
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(":")[2].strip() if names else processor
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    libraries = [
        f"{name} {version(name)}" if peers.installed(name) else f"{name} left out (not installed)"
        for name in ["JAX", "NumPyro", "NumPy", *peers.MODULES]
    ]
    return (
        f"{processor}, {cores} cores, JAX on {jax.devices()[0].device_kind}. "
        f"Python {platform.python_version()}, {', '.join(libraries)}."
    )


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value < 0.9995:
        value, unit = 1e3 * value, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _ratio(row: Row) -> str:
    prefix = "cost " if row.baseline else "more than " if row.capped else ""
    return f"{prefix}{_amount(row.ratio, 'x').replace(' ', '')}"


def _cells(row: Row) -> list[str]:
    beside = ["", "", ""]
    if row.theirs is not None:
        beside = [row.peer, "more than " * row.capped + _amount(row.theirs, row.unit), _ratio(row)]
    return [row.section, row.case, row.what, _amount(row.ours, row.unit), *beside, row.answers]


def line(row: Row) -> str:
    _, case, what, ours, peer, theirs, ratio, answers = _cells(row)
    others = ", ".join(f"{name} {_amount(value, row.unit)}" for name, value in row.others.items())
    text = f"{case + ': ' + what:<62} {ours:>10}  {peer:<12} {theirs:>10} {ratio:>7}  {answers}"
    return f"{text}  ({others})" if others else text.rstrip()


def _with_peers(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.theirs is not None and not row.baseline]


def means(rows: list[Row]) -> list[str]:
    """Geometric means of the ratios per pass."""
    rows = _with_peers(rows)
    groups = {
        name + suffix: [row for row in rows if (row.section, row.what) == (section, what)]
        for what, suffix in (("pass", ", like for like"), ("in float64", ", in float64"))
        for section, name in (("passes", "mixtures and latent classes"), ("chains", "chains"))
    }
    return [
        f"Per pass, {name} ({len(ratios)} measured): geometric mean "
        f"{geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x."
        for name, group in groups.items()
        if (ratios := [row.ratio for row in group])
    ]


def save(path: Path, rows: list[Row], setting: str) -> None:
    path.write_text(json.dumps({"setting": setting, "rows": list(map(asdict, rows))}, indent=1))


def load(path: Path) -> tuple[list[Row], str]:
    saved = json.loads(path.read_text())
    return [Row(**row) for row in saved["rows"]], saved["setting"]


def write_table(path: Path, rows: list[Row], setting: str) -> None:
    table = [HEADER, ["---"] * len(HEADER), *map(_cells, rows)]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    path.write_text("\n\n".join([setting, KEY, body, *means(rows)]) + "\n")


def write_chart(path: Path, rows: list[Row], setting: str) -> None:
    # Imported here to keep it out of the processes whose memory is measured.
    from matplotlib.figure import Figure

    rows = _with_peers(rows)
    figure = Figure(figsize=(11, 1.6 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(rows)),
        [row.ratio - 1 for row in rows],
        left=1,
        color=["tab:blue" if row.ratio >= 1 else "tab:red" for row in rows],
        tick_label=[f"{row.section}: {row.case}, {row.what}" for row in rows],
    )
    labels = [
        f"{_ratio(row)} {row.peer}" + " (answers differ)" * row.answers.startswith("DIFFER")
        for row in rows
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="best peer's figure / jaxem's", ylim=(len(rows), -1))
    axes.use_sticky_edges = False
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=7)
    figure.suptitle(setting, fontsize=8, wrap=True)
    figure.savefig(path, dpi=120)
