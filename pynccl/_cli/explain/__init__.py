"""`pynccl explain`: an algorithm step by step, in the terminal or as a page."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from ... import algorithms
from ...algorithms._builders import BUILDERS
from ...algorithms._check import check_actions, first_few
from ...algorithms._schedule import COLLECTIVES, ROOTED
from . import model, page, terminal
from .story import Story, tell

# A ring has about 4 n² actions, and a page shows n³ contributions at once.
MOST_RANKS_STEPPED = 256
MOST_RANKS_DRAWN = 64
MOST_RANKS_MODELLED = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = parser.add_argument
    add("collective", choices=COLLECTIVES, metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add(
        "--algorithm",
        default="ring",
        metavar="A",
        help="ring (the default); for all_reduce also tree or halving_doubling; "
        "or your own FILE.py, which is run and whose build(size) returns a Schedule",
    )
    add("--ranks", type=int, default=4, metavar="N", help="how many ranks (default 4)")
    add("--root", type=int, metavar="R", help="the root of a broadcast or reduce (default 0)")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--html", type=Path, metavar="FILE", help="write a page to step through in a browser")
    output("--follow", type=int, metavar="R", help="show every step as rank R sees it, a line each")
    add = parser.add_argument_group("the model of what NCCL would choose").add_argument
    add("--nodes", type=int, metavar="N", help="machines that hold the ranks (default: one each)")
    add(
        "--bandwidth",
        type=float,
        metavar="GB/S",
        help=f"of the bus (default: {model.NVLINK_BANDWIDTH:g} on one node, "
        f"else {model.CHANNEL_BANDWIDTH:g} for each GPU of a node)",
    )


def main(args: argparse.Namespace) -> int:
    """Explain the schedule. The exit code is 1 if the checker finds it wrong."""
    _check_flags(args)
    cluster = _cluster(args)
    if args.ranks > MOST_RANKS_STEPPED:
        print(f"Steps are shown for up to {MOST_RANKS_STEPPED} ranks, so this is the model only.\n")
        print(*terminal.prediction(args.collective, cluster), sep="\n")
        return 0

    schedule = _own_schedule(args) if args.algorithm.endswith(".py") else _built_in(args)
    if problems := check_actions(schedule):
        return _report(problems)
    if (schedule.collective, schedule.size) != (args.collective, args.ranks):
        args.parser.error(
            f"build({args.ranks}) returned {schedule.collective} on {schedule.size} ranks, "
            f"but {args.collective} on {args.ranks} was asked for"
        )
    story = tell(schedule, Path(args.algorithm).name)
    if args.html:
        _write_page(args, story, cluster)
    else:
        print(*terminal.lines(story, cluster, follow=args.follow), sep="\n")
    return _report(story.problems)


def _check_flags(args: argparse.Namespace) -> None:
    error, own = args.parser.error, args.algorithm.endswith(".py")
    if not own and args.algorithm not in BUILDERS[args.collective]:
        error(
            f"{args.collective} has no algorithm {args.algorithm!r}; "
            f"use {', '.join(BUILDERS[args.collective])}, or a FILE.py of your own"
        )
    most, where = MOST_RANKS_MODELLED, ""
    if args.html:
        most, where = MOST_RANKS_DRAWN, " with --html"
    elif own or args.follow is not None:
        most, where = MOST_RANKS_STEPPED, " to go through the steps"
    if not 1 <= args.ranks <= most:
        error(f"--ranks must be from 1 to {most}{where}, not {args.ranks}")
    if args.root is not None and (own or args.collective not in ROOTED):
        error(f"--root is for the built-in {' and '.join(ROOTED)} only")
    for flag, rank in (("--root", args.root), ("--follow", args.follow)):
        if rank is not None and not 0 <= rank < args.ranks:
            error(f"{flag} must be a rank from 0 to {args.ranks - 1}, not {rank}")


def _cluster(args: argparse.Namespace) -> model.Cluster:
    nodes = args.ranks if args.nodes is None else args.nodes
    if nodes < 1 or args.ranks % nodes:
        args.parser.error(f"--nodes must divide the {args.ranks} ranks evenly; {nodes} does not")
    if args.bandwidth is None:
        return model.Cluster(args.ranks, nodes, model.usual_bandwidth(args.ranks, nodes))
    if not 0.001 <= args.bandwidth <= 100_000:
        args.parser.error(f"--bandwidth must be from 0.001 to 100000 GB/s, not {args.bandwidth:g}")
    return model.Cluster(args.ranks, nodes, args.bandwidth)


def _built_in(args: argparse.Namespace) -> algorithms.Schedule:
    return algorithms.schedule(args.collective, args.algorithm, args.ranks, root=args.root or 0)


def _own_schedule(args: argparse.Namespace) -> algorithms.Schedule:
    if not Path(args.algorithm).is_file():
        args.parser.error(f"--algorithm: there is no file {args.algorithm!r}")
    # An exception in the file keeps its traceback, which is what its author needs.
    names = runpy.run_path(args.algorithm)
    if not callable(names.get("build")):
        args.parser.error(f"{args.algorithm!r} must define build(size), which returns a Schedule")
    schedule: algorithms.Schedule = names["build"](args.ranks)
    return schedule


def _write_page(args: argparse.Namespace, story: Story, cluster: model.Cluster) -> None:
    text = page.render(story, cluster)
    try:
        args.html.write_text(text, encoding="utf-8")
    except OSError as error:
        args.parser.error(f"--html: cannot write {str(args.html)!r}: {error.strerror}")
    print(f"Wrote {str(args.html)!r}. Open it in a browser.")


def _report(problems: list[str]) -> int:
    if not problems:
        return 0
    sys.stdout.flush()  # keeps the verdict below the steps when both go to one pipe
    print("The schedule is wrong:", file=sys.stderr)
    for problem in first_few(problems):
        print(terminal.paragraph(problem, bullet="- "), file=sys.stderr)
    return 1
