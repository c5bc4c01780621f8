"""`pynccl run`: start the ranks of a script on this machine. Imports nothing heavy."""

from __future__ import annotations

import argparse
import os
import sys

from ..._launch.launchers import MOST_LOCAL_RANKS
from .supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] (script.py | -m module) [argument ...]"
    parser.add_argument(
        "-n", "--ranks", type=_rank_count, required=True, metavar="N", help="how many ranks"
    )
    parser.add_argument(
        "--prefix", action="store_true", help="start each line of output with its rank"
    )
    parser.add_argument(
        "--share-gpu", action="store_true", help="let ranks share a GPU (slow; for teaching)"
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="leave the other ranks running when one fails, for jobs that shrink",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments"
    )


def main(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        args.parser.error("name a script, or a module after -m")
    if not args.module and not os.path.exists(program[0]):
        hint = "; leave out `python`" if program[0] in ("python", "python3") else ""
        args.parser.error(f"there is no script {program[0]!r}{hint}")
    # Unbuffered, so that output is live, and is not lost when a rank has to be stopped.
    environment = {"PYTHONUNBUFFERED": "1", **os.environ}
    if args.share_gpu:
        environment["PYNCCL_SHARE_GPU"] = "1"
    command = [sys.executable, "-m" if args.module else "--", *program]
    supervisor = Supervisor(args.ranks, environment, prefix=args.prefix, keep_going=args.keep_going)
    return supervisor.run(command)


def _rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= float(text) <= MOST_LOCAL_RANKS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of ranks, from 1 to {MOST_LOCAL_RANKS}"
        )
    return int(text)
