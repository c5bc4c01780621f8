"""`pynccl bench`: time a collective with nccl-tests' flags and table, alone or beside another."""

from __future__ import annotations

import argparse
import os
import sys

from ... import Communicator, device_count, init, spawn
from ..._launch import launchers
from . import flags, ranks, sweep
from .flags import add_arguments
from .settings import Settings

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    try:
        settings = flags.read(args)
    except ValueError as error:
        args.parser.error(str(error))
    job = launchers.detect()
    if args.ranks is not None and job.size != 1 and not job.obstacle:
        args.parser.error(f"{job.launcher} has already started the ranks; leave out --ranks")
    options = {"backend": args.backend, "timeout": settings.timeout}
    try:
        if args.ranks is not None:
            device = _first_gpu(args.backend, None, settings)
            return spawn(_be_process, args.ranks, args=(settings,), device=device, **options)[0]
        device = _first_gpu(args.backend, job.local_rank, settings)
        with init(device=device, **options) as processes:
            return _be_process(processes, settings)
    except MemoryError as error:
        print(f"pynccl bench: out of memory ({error}); try a smaller -e", file=sys.stderr)
        return 1
    except ValueError as error:  # from a PYNCCL_ variable
        print(f"pynccl bench: {error}", file=sys.stderr)
        return 2


def _be_process(processes: Communicator, settings: Settings) -> int:
    return ranks.run_all(processes, settings, sweep.run)


def _first_gpu(backend: str | None, local_rank: int | None, settings: Settings) -> int | None:
    """The device for `init`, so that a process touches no GPU but its own. None lets it choose."""
    placed = settings.first_gpu is not None or (local_rank and settings.ranks_per_process > 1)
    backend = backend or os.environ.get("PYNCCL_BACKEND") or "nccl"
    if placed and backend == "nccl" and device_count():
        return ranks.gpus_of(local_rank or 0, settings)[0]
    return None
