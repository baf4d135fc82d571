"""Time jaxem beside the fastest other library, and check that the answers agree.

    python comparisons/speed.py                        every section
    python comparisons/speed.py passes --only full     the cases whose names hold "full"
    python comparisons/speed.py chains --save chains.json
    python comparisons/speed.py --load passes.json chains.json --table speed.md --chart speed.png

The peers come with the `peers` extra. One that is not installed is left out.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import calls, chains, features, first, fits, growth, passes, report, scale, shapes
from benchmarks.rows import Row

SECTIONS = {
    "passes": passes,
    "chains": chains,
    "shapes": shapes,
    "features": features,
    "fits": fits,
    "first": first,
    "calls": calls,
    "scale": scale,
    "growth": growth,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names hold any TEXT")
    add("--list", action="store_true", help="name the cases and run nothing")
    add("--scale", type=float, default=1.0, help="multiply the sizes by this, for a quick trial")
    add("--save", type=Path, help="write the rows as JSON")
    add("--load", type=Path, nargs="+", default=[], help="saved rows; a later one wins")
    add("--table", type=Path, help="write the rows as a Markdown table")
    add("--chart", type=Path, help="write a bar chart of the ratios")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    if not options.sections and not options.load:
        options.sections = list(SECTIONS)
    return options


def measure(section: str, options: argparse.Namespace, failed: list[str]) -> Iterator[Row]:
    print(f"\n{section}", flush=True)
    began = time.perf_counter()
    for case, run in SECTIONS[section].cases(options.scale).items():
        if not any(text in case for text in options.only):
            continue
        if options.list:
            print(case)
            continue
        try:
            for row in run():
                yield replace(row, section=section, case=case)
        except Exception:
            # One broken case should not cost the minutes spent on the others.
            traceback.print_exc()
            failed.append(case)
    print(f"({time.perf_counter() - began:.0f} s)")


def main() -> None:
    options = parse()
    found, settings, failed = [], [], []
    for path in options.load:
        saved, setting = report.load(path)
        found += saved
        settings.append(setting)
    if options.sections:
        shrunk = f" Sizes scaled by {options.scale:g}." if options.scale != 1 else ""
        settings.append(report.environment() + shrunk)
        print(settings[-1], report.KEY, sep="\n")
    for section in options.sections:
        for row in measure(section, options, failed):
            print(report.line(row), flush=True)
            found.append(row)
    rows = list({(row.section, row.case, row.what): row for row in found}.values())
    print("", *report.means(rows), sep="\n")
    setting = "\n\n".join(dict.fromkeys(settings))
    for path, write in (
        (options.save, report.save),
        (options.table, report.write_table),
        (options.chart, report.write_chart),
    ):
        if path:
            write(path, rows, setting)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
