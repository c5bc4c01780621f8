"""Time pynccl beside its peers, and hold the ratios against their targets.

A missed target is reported and is no error. A wrong result or a crash is.
"""

import argparse
import sys
from pathlib import Path

from . import (
    arithmetic,
    call_cost,
    cpu,
    halos,
    jobs,
    launch,
    memory,
    network,
    object_memory,
    operations,
    plot,
    programs,
    records,
    report,
    small_calls,
    sweep,
    tensors,
    waking,
)

PARTS = (
    call_cost,
    small_calls,
    sweep,
    programs,
    halos,
    tensors,
    waking,
    cpu,
    network,
    operations,
    records,
    arithmetic,
    launch,
    memory,
    object_memory,
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="rows to run, by some of their words, as in host, host/1MiB or all_reduce/8B; "
        "a whole row with a final / means just that one",
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--json", type=Path, default=jobs.ROOT / "build" / "benchmarks.json")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curve's rows")
    args = parser.parse_args()
    keys = [key for part in PARTS for key in part.KEYS]
    for name in args.names:
        if not any(report.matches(name, key) for key in keys):
            parser.error(f"no row matches {name!r}; --list names them")
    run = report.Run(args.names, args.quick)
    if args.plot and not any(run.wants(key) for key in keys if key.startswith("curve/")):
        run.names.append("curve")
    if args.list:
        print("\n".join(filter(run.wants, keys)))
        return 0
    failures = []
    for part in PARTS:
        if any(map(run.wants, part.KEYS)):
            print(f"running {part.__name__}", file=sys.stderr)
            try:
                part.measure(run)
            except jobs.Failed as failure:
                failures.append(f"{part.__name__} failed: {failure}")
    report.publish(run, args.json)
    if args.plot and (curve := [row for row in run.rows if row.key.startswith("curve/")]):
        plot.draw(curve, args.plot)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
