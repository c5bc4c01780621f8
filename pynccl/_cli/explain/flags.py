"""The flags of `pynccl explain`, and the subject that they describe."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

from ...algorithms import Link
from ...algorithms._algorithms import ALGORITHMS
from ...algorithms._explain import model
from ...algorithms._explain.costs import MOST_CHANNELS_SIMULATED, MOST_RANKS_SIMULATED
from ...algorithms._explain.subject import Subject
from ...algorithms._outline import Ranks
from ...algorithms._schedule import COLLECTIVES, ROOTED
from ...algorithms._simulate import NETWORK, NVLINK

MOST_RANKS_STEPPED = 256  # a ring has about 4 n² actions for each channel
MOST_RANKS_MODELLED = 1 << 20
LEAST_BANDWIDTH, MOST_BANDWIDTH = 0.001, 100_000  # GB/s
MOST_LATENCY = 1_000_000  # microseconds
PAGE_START = b"<!doctype html>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = parser.add_argument
    add("collective", choices=COLLECTIVES, metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add(
        "--algorithm",
        metavar="A",
        help="ring (the default); for all_reduce also tree, halving_doubling or hierarchical; "
        "for all_to_all pairwise (the default) or bruck; "
        "or your own FILE.py, which is run and whose build(size) returns a Schedule",
    )
    add("--ranks", type=int, default=4, metavar="N", help="how many ranks (default 4)")
    add("--root", type=int, metavar="R", help="the root of a broadcast or reduce (default 0)")
    add("--channels", type=int, metavar="C", help="copies that run side by side (default 1)")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--html", type=Path, metavar="FILE", help="write a page to step through in a browser")
    output("--follow", type=int, metavar="R", help="show every step as rank R sees it, a line each")

    add = parser.add_argument_group("the cluster").add_argument
    add(
        "--nodes",
        type=int,
        metavar="N",
        help="machines that hold the ranks (default: one each, or for hierarchical about the "
        "square root of their number)",
    )
    for flag, link, what in (
        ("--inside", NVLINK, "each rank's simulated link inside its node"),
        ("--between", NETWORK, "each node's simulated link to the others"),
    ):
        usual = f"{link.latency * 1e6:g},{link.bandwidth / 1e9:g}"
        text = f"latency and bandwidth of {what} (default {usual})"
        add(flag, type=_link, default=link, metavar="US,GB/S", help=text)
    add(
        "--bandwidth",
        type=float,
        metavar="GB/S",
        help=f"of the bus in the model of NCCL's choice (default: {model.NVLINK_BANDWIDTH:g} on "
        f"one node, else {model.CHANNEL_BANDWIDTH:g} for each GPU of a node)",
    )


def subject(args: argparse.Namespace) -> Subject:
    """What the flags ask for. Exits with a usage error if they make no sense."""
    error, known = args.parser.error, ALGORITHMS[args.collective]
    algorithm = next(iter(known)) if args.algorithm is None else args.algorithm
    own = algorithm.endswith(".py")
    if not own and algorithm not in known:
        error(
            f"{args.collective} has no algorithm {algorithm!r}; "
            f"use {', '.join(known)}, or a FILE.py of your own"
        )
    if args.channels is not None and own:
        error("--channels is for the built-in algorithms only")
    channels = 1 if args.channels is None else args.channels
    if not 1 <= channels <= MOST_CHANNELS_SIMULATED:
        error(f"--channels must be from 1 to {MOST_CHANNELS_SIMULATED}, not {channels}")

    most, where = MOST_RANKS_MODELLED, ""
    if args.follow is not None:
        most, where = MOST_RANKS_STEPPED // channels, " to go through the steps"
    elif args.html or own:
        most, where = MOST_RANKS_SIMULATED, " with --html" if args.html else " for your own file"
    if not 1 <= args.ranks <= most:
        error(f"--ranks must be from 1 to {most}{where}, not {args.ranks}")
    if args.root is not None and (own or args.collective not in ROOTED):
        error(f"--root is for the built-in {' and '.join(ROOTED)} only")
    for flag, rank in (("--root", args.root), ("--follow", args.follow)):
        if rank is not None and not 0 <= rank < args.ranks:
            error(f"{flag} must be a rank from 0 to {args.ranks - 1}, not {rank}")

    nodes = _usual_nodes(algorithm, args.ranks) if args.nodes is None else args.nodes
    if nodes < 1 or args.ranks % nodes:
        error(f"--nodes must divide the {args.ranks} ranks evenly; {nodes} does not")
    if args.bandwidth is not None and not LEAST_BANDWIDTH <= args.bandwidth <= MOST_BANDWIDTH:
        error(
            f"--bandwidth must be from {LEAST_BANDWIDTH} to {MOST_BANDWIDTH} GB/s, "
            f"not {args.bandwidth:g}"
        )
    if args.html and not _may_replace(args.html, Path(algorithm) if own else None):
        error(
            f"--html would overwrite {str(args.html)!r}, which is not a page; "
            "use another name, such as page.html"
        )
    ranks = Ranks(args.ranks, nodes, args.root or 0)
    name = Path(algorithm).name
    return Subject(
        args.collective, name, ranks, channels, args.inside, args.between, args.bandwidth
    )


def _may_replace(target: Path, source: Path | None) -> bool:
    """Whether writing a page to `target` loses nothing but an earlier page."""
    if not os.path.isfile(target):
        return True
    if source and os.path.exists(source) and target.samefile(source):
        return False
    if target.resolve().suffix.lower() in (".html", ".htm"):
        return True
    try:
        with target.open("rb") as file:
            return file.read(len(PAGE_START)) in (b"", PAGE_START)
    except OSError:
        return False


def _usual_nodes(algorithm: str, size: int) -> int:
    if algorithm != "hierarchical":
        return size
    return max(nodes for nodes in range(1, math.isqrt(size) + 1) if size % nodes == 0)


def _link(text: str) -> Link:
    try:
        latency, bandwidth = map(float, text.split(","))
    except ValueError:
        latency = bandwidth = math.nan
    if not (0 <= latency <= MOST_LATENCY and LEAST_BANDWIDTH <= bandwidth <= MOST_BANDWIDTH):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a latency (0 to {MOST_LATENCY} microseconds) and a bandwidth "
            f"({LEAST_BANDWIDTH} to {MOST_BANDWIDTH} GB/s), as in 14,24"
        )
    return Link(latency / 1e6, bandwidth * 1e9)
