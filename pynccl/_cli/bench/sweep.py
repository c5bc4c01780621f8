"""What every rank runs: the rows one after another, and on rank 0 the table and the files."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import socket
import statistics
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ... import Communicator, Error, __version__
from . import plot, table
from .collectives import COLLECTIVES
from .flags import Settings
from .measure import measure
from .pair import Pair
from .table import Row
from .trial import Request, Trial
from .values import DTYPES


def run(comm: Communicator, settings: Settings) -> int:
    """Returns the exit code, which is the same on all ranks."""
    speaks = comm.rank == 0

    def say(lines: Iterable[str]) -> None:
        if speaks:
            print("\n".join(lines), flush=True)

    if problem := comm.broadcast_object(_problem(comm, settings) if speaks else None):
        if speaks:
            print(f"pynccl bench: {problem}", file=sys.stderr, flush=True)
        comm.barrier()
        return 2
    about = _about(comm, settings)
    say(table.header(settings, about))
    rows: list[Row] = []
    try:
        with contextlib.ExitStack() as stack:
            pair = Pair(comm, settings) if settings.pair else None
            if pair is not None:
                stack.enter_context(pair.second)
            for row in _rows(comm, settings, pair, arrays=about["buffers"] == "array"):
                rows.append(row)
                say(table.lines(settings, row))
    finally:  # a run that is cut short keeps the rows that it has
        if speaks and settings.json:
            _write_json(settings, about, rows)
    say(table.footer(settings, _failures(rows), _mean_bandwidth(rows)))
    if speaks and settings.plot:
        beside = f" beside {settings.pair}" if settings.pair else ""
        where = f"{comm.size} {comm.backend} rank{'s' * (comm.size > 1)}"
        with _writing(settings.plot):
            plot.draw(rows, f"{settings.collective}{beside} on {where}", settings.plot)
    comm.barrier()  # a launcher may end the job as soon as one rank exits with a failure
    return 1 if _failures(rows) else 0


def _rows(
    comm: Communicator, settings: Settings, pair: Pair | None, *, arrays: bool
) -> Iterator[Row]:
    collective = COLLECTIVES[settings.collective]
    roots = range(comm.size) if settings.root < 0 and settings.rooted else [settings.root]
    for (name, op), root in itertools.product(settings.kinds, roots):
        # nccl-tests shows the op for sendrecv too, which has no use for it.
        shows_op = collective.reduces or collective.name == "send_recv"
        for nbytes in settings.sizes():
            request = Request(collective, nbytes, DTYPES[name], op, root)
            itemsize = request.dtype.itemsize
            count = collective.count(nbytes, itemsize, comm.size)
            row: Row = {
                "size": collective.size(count, itemsize, comm.size),
                "count": count,
                "type": name,
                "redop": op if shows_op else "none",
                "root": root if collective.rooted else -1,
            }
            for half, in_place in (("out_of_place", False), ("in_place", True)):
                options = {"arrays": arrays, "in_place": in_place, "prepared": settings.prepared}
                row[half] = measure(comm, settings, Trial(comm, request, stream=None, **options))
            yield row if pair is None else row | pair.measure(request)


def _problem(comm: Communicator, settings: Settings) -> str | None:
    """What would stop the run later, found before it has taken any time."""
    if settings.rooted and settings.root >= comm.size:
        return f"-r is {settings.root}; pass a rank from 0 to {comm.size - 1}"
    if settings.plot is not None and (reason := plot.why_not(settings.plot)):
        return reason
    for path in (settings.json, settings.plot):
        if path is not None:
            existed = os.path.lexists(path)
            try:
                with _writing(path):
                    open(path, "a").close()
            except Error as error:
                return str(error)
            if not existed:
                os.remove(path)
    return None


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path!r}: {error.strerror}") from None


def _about(comm: Communicator, settings: Settings) -> dict[str, Any]:
    device = comm.device
    on_gpu = device.kind == "cuda"
    me = {"rank": comm.rank, "pid": os.getpid(), "hostname": socket.gethostname()}
    me |= {"device": str(device), "index": device.index if on_gpu else 0}
    return {
        "version": __version__,
        "backend": comm.backend,
        "buffers": settings.buffers or ("array" if on_gpu else "numpy"),
        "devices": comm.all_gather_object({**me, "name": device.name if on_gpu else "CPU"}),
    }


def _failures(rows: list[Row]) -> int:
    """The measurements that had a wrong element."""
    parts = (part for row in rows for part in row.values() if isinstance(part, dict))
    return sum(1 for part in parts if part.get("nwrong"))


def _mean_bandwidth(rows: list[Row]) -> float:
    rates = [row[half]["bus_bw"] for row in rows for half in ("out_of_place", "in_place")]
    return statistics.fmean(rates or [0])


def _write_json(settings: Settings, about: dict[str, Any], rows: list[Row]) -> None:
    assert settings.json is not None
    failures = _failures(rows)
    document = {
        **about,
        "config": dataclasses.asdict(settings),
        "results": rows,
        "out_of_bounds": {"count": failures, "okay": not failures},
        "average_bus_bandwidth": {"bandwidth": _mean_bandwidth(rows)},
    }
    with _writing(settings.json), open(settings.json, "w") as file:
        print(json.dumps(document, indent=1), file=file)
