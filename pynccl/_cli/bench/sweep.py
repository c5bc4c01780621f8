"""What every rank runs: the rows, one after another."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

from ... import Communicator, __version__
from . import buffers, report, table
from .collectives import COLLECTIVES
from .measure import measure
from .pair import Pair
from .ranks import Rank, Team, in_group
from .settings import Settings
from .table import Row
from .trial import Request, Trial
from .values import TYPES


def run(job: Communicator, settings: Settings, team: Team | None = None) -> int:
    """Returns the exit code, which is the same on all ranks."""
    speaks = job.rank == 0
    with in_group(job, settings, team or Team()) as rank:
        about = _about(rank, settings)
        arrays = about["buffers"] == "array"
        if problem := job.broadcast_object(_problem(rank, settings, arrays) if speaks else None):
            if speaks:
                print(f"pynccl bench: {problem}", file=sys.stderr, flush=True)
            job.barrier()
            return 2
        asked, settings = settings, buffers.within_memory(job, settings)
        results = report.Report(settings, about, writes=speaks)
        results.say(table.header(settings, about, reduced=settings != asked))
        try:
            _sweep(rank, settings, results, arrays=arrays)
        finally:  # a run that is cut short keeps the rows that it has
            results.write_json()
        # Rank 0's group decides, since groups of different sizes have different bandwidths. The
        # others wait for it, because a launcher may end the job once one rank exits with a failure.
        return 0 if job.broadcast_object(results.finish()) else 1


def _sweep(rank: Rank, settings: Settings, results: report.Report, *, arrays: bool) -> None:
    comm = rank.comm
    with contextlib.ExitStack() as stack:
        pair = Pair(rank, settings) if settings.pair else None
        if pair is not None:
            stack.enter_context(pair.second)
        memory = stack.enter_context(buffers.for_sweep(comm, settings, arrays=arrays))
        for type_name, request in _requests(settings, _smallest_group(rank)):
            row = _labels(request, type_name, comm.size)
            for half, in_place in (("out_of_place", False), ("in_place", True)):
                trials = [
                    Trial(comm, request, each, in_place=in_place, prepared=settings.prepared)
                    for each in memory
                ]
                row[half] = measure(rank, settings, trials)
            results.add(row if pair is None else row | pair.measure(request))


def _requests(settings: Settings, ranks: int) -> Iterator[tuple[str, Request]]:
    """Each row, in nccl-tests' order, with the name of its type."""
    roots = range(ranks) if settings.root < 0 and settings.rooted else [settings.root]
    collective = COLLECTIVES[settings.collective]
    for (name, op), root in itertools.product(settings.kinds, roots):
        for _ in range(settings.run_cycles) if settings.run_cycles else itertools.count():
            for nbytes in settings.sizes():
                yield name, Request(collective, nbytes, TYPES[name].dtype, op, root)


def _labels(request: Request, type_name: str, ranks: int) -> Row:
    collective, itemsize = request.collective, request.dtype.itemsize
    count = collective.count(request.nbytes, itemsize, ranks)
    # nccl-tests shows the op for sendrecv too, which has no use for it.
    shows_op = collective.reduces or collective.name == "send_recv"
    return {
        "size": collective.size(count, itemsize, ranks),
        "count": count,
        "type": type_name,
        "redop": request.op if shows_op else "none",
        "root": request.root if collective.rooted else -1,
    }


def _smallest_group(rank: Rank) -> int:
    return min(collections.Counter(rank.groups).values())


def _problem(rank: Rank, settings: Settings, arrays: bool) -> str | None:
    """What would stop the run later, found before it has taken any time."""
    on_gpu = rank.comm.device.kind == "cuda"
    if settings.rooted and settings.root >= _smallest_group(rank):
        return f"-r is {settings.root}; pass a rank from 0 to {_smallest_group(rank) - 1}"
    if settings.cudagraph and not on_gpu:
        return f"-G needs CUDA graphs, which the {rank.comm.backend} backend lacks; pass -G 0"
    if on_gpu and not arrays and (settings.cudagraph or settings.local_register):
        return "-G and -R need buffers on the GPU; leave out --buffers numpy"
    return report.why_not(settings)


def _about(rank: Rank, settings: Settings) -> dict[str, Any]:
    job, device = rank.job, rank.job.device
    on_gpu = device.kind == "cuda"
    me = {
        "rank": job.rank,
        "group": rank.groups[job.rank],
        "pid": os.getpid(),
        "hostname": socket.gethostname(),
        "device": str(device),
        "index": device.index if on_gpu else 0,
        "name": device.name if on_gpu else "CPU",
    }
    return {
        "version": __version__,
        "backend": job.backend,
        "buffers": settings.buffers or ("array" if on_gpu else "numpy"),
        "devices": job.all_gather_object(me),
    }
