"""Estimates kernels at full size on an H100, beside the times to beat. No GPU is needed, and nothing is measured.

python benchmarks/estimates.py                       every set
python benchmarks/estimates.py floors 'softmax*'     sets and rows, by name or pattern
python benchmarks/estimates.py odd_rows --lines      with each launch, and the counts beside its source
python benchmarks/estimates.py --write DIR           only write the graphs

A row whose source has not changed comes from the cache.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import full_size
from everyday import EVERYDAY
from full_size import Row
from held_out import HELD_OUT
from products import PRODUCTS

import ikun
from ikun.cli.profiling import report

SETS = full_size.SETS | {"everyday": EVERYDAY, "held_out": HELD_OUT, "products": PRODUCTS}


def lead_of(row: Row, options: argparse.Namespace) -> float | None:
    """Prints a row, and gives the rival's time over the estimate."""
    try:
        found = ikun.profile(row.graph, row.sizes, {name: make() for name, make in row.inputs.items()}, options.fixed)
    except (ikun.GraphError, ikun.RunError) as error:
        print(f"{row.name:22} {str(error).splitlines()[0]}", flush=True)
        return None
    time, lead = found.microseconds, row.microseconds / found.microseconds
    limits = ", ".join(f"{limit} {part:,.0f}" for limit, part in found.limits.items() if part > 0.05 * time)
    launches = sum(step.count for step in found.steps if step.kernel)
    print(f"{row.name:22} {time:9,.0f} {row.rival:>12} {row.microseconds:7,.0f} {lead:5.2f} {launches:8}  {limits}")
    if options.details or options.lines:
        print("", *report(found, options.lines), "", sep="\n")
    sys.stdout.flush()
    return lead


def table(title: str, rows: Sequence[Row], options: argparse.Namespace) -> bool:
    print(f"{title + ', in µs':22} estimated {'to beat':>20}  lead launches  limited by")
    leads = {row.name: lead for row in rows if (lead := lead_of(row, options))}
    if leads:
        mean, worst = statistics.geometric_mean(leads.values()), min(leads, key=leads.__getitem__)
        print(f"Estimated lead, geometric mean of {len(leads)}: {mean:.2f}x; worst: {worst} {leads[worst]:.2f}x\n")
    return len(leads) == len(rows)


def named(names: Sequence[str]) -> dict[str, list[Row]]:
    """The rows of each set that those names or patterns pick."""
    return {
        title: [row for row in rows if any(title == name or fnmatch(row.name, name) for name in names)]
        for title, rows in SETS.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help=f"of rows, or of sets: {', '.join(SETS)}")
    parser.add_argument("--details", action="store_true", help="show each launch")
    parser.add_argument("--lines", action="store_true", help="also show the counts beside each line")
    parser.add_argument("--fixed", action="store_true", help="compile for these sizes alone")
    parser.add_argument("--write", type=Path, metavar="DIR", help="write NAME.ikun.json there, and print its sizes")
    options = parser.parse_args()
    known = [*SETS, *(row.name for rows in SETS.values() for row in rows)]
    if unknown := [name for name in options.names if not any(fnmatch(each, name) for each in known)]:
        parser.error(f"no set or row is named {', '.join(unknown)}")
    is_whole = True
    for title, chosen in named(options.names).items():
        if options.write:
            options.write.mkdir(parents=True, exist_ok=True)
            for row in chosen:
                ikun.save(row.graph, path := options.write / f"{row.name}.ikun.json")
                print(path, *(f"--size {name}={value}" for name, value in row.sizes.items()))
        elif chosen:
            is_whole &= table(title, chosen, options)
    return int(not is_whole)


if __name__ == "__main__":
    sys.exit(main())
