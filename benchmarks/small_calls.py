"""Calls of 1 KiB between two ranks, on the host and mpi backends, against mpi4py on Open MPI."""

import copy
import sys
from typing import Any, NamedTuple

import numpy as np

import pynccl

from . import cpu, jobs, timing
from .cases import KIB, Case
from .cpu_rank import Mpi
from .report import Run

COUNT = KIB // 4
ON_MPI = 0.2  # the target on the mpi backend
NO_TARGET_ON_MPI = "barrier", "column", "send_and_recv", "dict_of_2", "not_waiting"


class Small(NamedTuple):
    ours: str
    theirs: str
    target: float
    right: str  # true of `got`, after either statement


CALLS = {
    "all_reduce": Small(
        "got = comm.all_reduce(x, out=y)", "world.Allreduce(x, y); got = y", 1, "got == 3"
    ),
    "scalar": Small("got = comm.all_reduce(1.5)", "got = world.allreduce(1.5)", 1.3, "got == 3"),
    "int": Small("got = comm.all_reduce(1000)", "got = world.allreduce(1000)", 1, "got == 2000"),
    "send_recv": Small(
        "got = comm.send_recv(x, dest=peer, source=peer, out=y)",
        "world.Sendrecv(x, peer, 0, y, peer); got = y",
        0.8,
        "got == peer + 1",
    ),
    "group_of_16": Small(
        "with pynccl.group():\n for a, got in pairs: comm.all_reduce(a, out=got)",
        "for a, got in pairs: world.Allreduce(a, got)",
        0.8,
        "got == 3",
    ),
    "all_to_all_v": Small(
        "got, _ = comm.all_to_all_v(x, counts)",
        "world.Alltoall(counts, told); got = np.empty(told.sum(), x.dtype)\n"
        "world.Alltoallv([x, counts], [got, told])",
        0.8,
        "got == np.repeat([1, 2], counts)",
    ),
    "all_gather_object": Small(
        "got = comm.all_gather_object(text)",
        "got = world.allgather(text)",
        0.6,
        "got == ['0' * 1024, '1' * 1024]",
    ),
    "column": Small(
        "got = comm.all_reduce(column, out=column)",
        "packed = column.copy(); world.Allreduce(IN_PLACE, packed); got = column; got[:] = packed",
        0.7,
        "got == 3",
    ),
    "send_and_recv": Small(
        "with pynccl.group():\n comm.send(x, peer); got = comm.recv(y, peer)",
        "waitall([world.Irecv(y, peer), world.Isend(x, peer)]); got = y",
        0.6,
        "got == peer + 1",
    ),
    "dict_of_2": Small(
        "got = comm.all_reduce(xs, out=ys)['b']",
        "world.Allreduce(xs['a'], ys['a']); got = ys['b']; world.Allreduce(xs['b'], got)",
        0.6,
        "got == 3",
    ),
    "not_waiting": Small(
        "with pynccl.group(wait=False) as work:\n got = comm.all_reduce(x, out=y)\nwork.wait()",
        "world.Iallreduce(x, y).Wait(); got = y",
        0.25,
        "got == 3",
    ),
    "barrier": Small("got = comm.barrier()", "got = world.Barrier()", 0.4, "got is None"),
}
CASES = [
    *(Case("small/host", name, KIB, call.target) for name, call in CALLS.items()),
    *(Case("small/mpi", name, KIB, None if name in NO_TARGET_ON_MPI else ON_MPI) for name in CALLS),
]
KEYS = [case.key for case in CASES]


def measure(run: Run) -> None:
    if not jobs.installed("Open MPI"):
        run.leave_out("Open MPI, which `make bench` installs")
        return
    for backend in ("host", "mpi"):
        cases = {c.call: c for c in CASES if c.part.endswith(backend) and run.wants(c.key)}
        command = [*jobs.launcher("Open MPI", 2), "-m", __name__, backend, run.effort, *cases]
        for answer in jobs.answers(command) if cases else ():
            run.versions |= answer.pop("versions")
            run.rows.append(cpu.row(cases[answer.pop("call")], {"Open MPI": answer}))


def time_calls(comm: pynccl.Communicator, mpi: Mpi, effort: timing.Effort, *calls: str) -> None:
    x, counts = np.full(COUNT, comm.rank + 1, "f4"), np.full(2, COUNT // 2)
    names: dict[str, Any] = {"pynccl": pynccl, "np": np, "comm": comm, "world": mpi.world}
    names.update(x=x, y=x.copy(), counts=counts, told=counts.copy(), peer=1 - comm.rank)
    names.update(pairs=[(x.copy(), x.copy()) for _ in range(16)], text=str(comm.rank) * KIB)
    names.update(xs={"a": x, "b": x.copy()}, ys={"a": x.copy(), "b": names["y"]})
    names.update(column=np.zeros((COUNT, 4), "f4")[:, 0])
    names.update(IN_PLACE=mpi.MPI.IN_PLACE, waitall=mpi.MPI.Request.Waitall)
    for call in calls:
        statements = {"pynccl": CALLS[call].ours, "": CALLS[call].theirs}
        times = timing.turn_about(statements, names, mpi.team, effort)
        for statement in statements.values():
            names["y"][:] = names["pairs"][-1][1][:] = 0
            names["column"][:] = x
            exec(statement, names)
            names["got"], names["column"][:] = copy.copy(names["got"]), 0
            if not np.all(eval(CALLS[call].right, names)):
                raise SystemExit(f"`{statement}` gave rank {comm.rank} a wrong result")
        if comm.rank == 0:
            timing.answer(call=call, times=times, statements=statements, versions=mpi.versions)


def one_rank(backend: str, effort: str, *calls: str) -> None:
    from mpi4py import MPI  # noqa: F401 (before `Mpi` can lower the thread level)

    mpi = Mpi(Case(backend, "", KIB, None))
    with pynccl.init(backend=backend) as comm:
        time_calls(comm, mpi, getattr(timing, effort), *calls)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
