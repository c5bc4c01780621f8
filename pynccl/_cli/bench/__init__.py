"""`pynccl bench`: time a collective with nccl-tests' flags and table, alone or beside another."""

from __future__ import annotations

import argparse
import sys

from ..._launch import launchers
from ..._launch.init import init
from ..._launch.spawn import spawn
from . import flags, sweep
from .flags import add_arguments

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    try:
        settings = flags.read(args)
    except ValueError as error:
        args.parser.error(str(error))
    if args.ranks is not None and (job := launchers.detect()).size > 1:
        args.parser.error(f"{job.launcher} has already started the ranks; leave out --ranks")
    try:
        if args.ranks is not None:
            return spawn(sweep.run, args.ranks, args=(settings,), backend=args.backend)[0]
        with init(backend=args.backend) as comm:
            return sweep.run(comm, settings)
    except MemoryError as error:
        print(f"pynccl bench: out of memory ({error}); try a smaller -e", file=sys.stderr)
        return 1
    except ValueError as error:  # from a PYNCCL_ variable
        print(f"pynccl bench: {error}", file=sys.stderr)
        return 2
