"""One rank of a CPU job: `cpu_rank PEER EFFORT KEY...` times pynccl and the peer turn about."""

import contextlib
import os
import re
import sys
from typing import Any

import numpy as np

import pynccl

from . import timing
from .cases import ASIDE, BY_KEY, Case

# Each call as pynccl and mpi4py spell it. MPI broadcasts only in place, so pynccl does too.
CALLS = {
    "all_reduce": ("comm.all_reduce(x, out=y)", "world.Allreduce(x, y, op)"),
    "reduce": ("comm.reduce(x, out=y)", "world.Reduce(x, y, op)"),
    "broadcast": ("comm.broadcast(y, out=y)", "world.Bcast(y)"),
    "all_gather": ("comm.all_gather(x, tiled=True, out=y)", "world.Allgather(x, y)"),
    "gather": ("comm.gather(x, tiled=True, out=y)", "world.Gather(x, y)"),
    "reduce_scatter": (
        "comm.reduce_scatter(x, tiled=True, out=y)",
        "world.Reduce_scatter_block(x, y, op)",
    ),
    "scatter": ("comm.scatter(x, tiled=True, out=y)", "world.Scatter(x, y)"),
    "all_to_all": ("comm.all_to_all(x, out=y)", "world.Alltoall(x, y)"),
    "scan": ("comm.scan(x, out=y)", "world.Scan(x, y, op)"),
    "all_gather_v": (
        "comm.all_gather_v(x, recv_counts=counts, out=y)",
        "world.Allgatherv(x, [y, counts])",
    ),
    "gather_v": ("comm.gather_v(x, recv_counts=counts, out=y)", "world.Gatherv(x, [y, counts])"),
    "reduce_scatter_v": (
        "comm.reduce_scatter_v(x, counts, out=y)",
        "world.Reduce_scatter(x, y, counts, op)",
    ),
    "scatter_v": ("comm.scatter_v(x, counts, out=y)", "world.Scatterv([x, counts], y)"),
    "all_to_all_v": (
        "comm.all_to_all_v(x, counts, recv_counts=counts, out=y)",
        "world.Alltoallv([x, counts], [y, counts])",
    ),
    "ping": ("comm.send(x, 1); comm.recv(y, 1)", "world.Send(x, 1); world.Recv(y, 1)"),
    "pong": ("comm.recv(y, 0); comm.send(x, 0)", "world.Recv(y, 0); world.Send(x, 0)"),
    "send_recv": (
        "comm.send_recv(x, dest=other, source=other, out=y)",
        "world.Sendrecv(x, other, 0, y, other)",
    ),
    "in_place": ("comm.all_reduce(y, out=y)", "world.Allreduce(IN_PLACE, y, op)"),
}


def spelling(case: Case, rank: int) -> tuple[str, str]:
    if case.call == "ping_pong":
        return CALLS["pong" if rank else "ping"]
    return CALLS["in_place" if case.variant == "in_place" else case.call]


def buffers(case: Case, rank: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The input, the output, and what the output must become, if anything."""
    call = case.call.removesuffix("_v")  # which gets even counts
    count = case.nbytes // np.dtype(case.dtype).itemsize
    count //= size if call in ("all_gather", "gather") else 1
    periods = np.random.default_rng(0).integers(0, 2 if case.dtype == "bool" else 99, (size, 1021))
    inputs = [np.resize(period.astype(case.dtype), count) for period in periods]
    expected = {
        "all_reduce": lambda: sum(inputs[1:], inputs[0]),
        "reduce": lambda: sum(inputs),
        "broadcast": lambda: inputs[0],
        "all_gather": lambda: np.concatenate(inputs),
        "gather": lambda: np.concatenate(inputs),
        "reduce_scatter": lambda: np.split(sum(inputs), size)[rank],
        "scatter": lambda: np.split(inputs[0], size)[rank],
        "all_to_all": lambda: np.concatenate([np.split(x, size)[rank] for x in inputs]),
        "scan": lambda: sum(inputs[: rank + 1]),
        "ping_pong": lambda: inputs[1 - rank],
        "send_recv": lambda: inputs[1 - rank],
    }[call]()
    gets_result = rank == 0 or call not in ("reduce", "gather")
    return inputs[rank], np.empty_like(expected), expected if gets_result else None


class Mpi:
    def __init__(self, case: Case) -> None:
        import mpi4py

        # MPI is faster without its locks, but MPICH yields to other ranks only if it has them.
        if case.part not in ("mpi", "crowded"):
            mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self.MPI, self.world = MPI, MPI.COMM_WORLD
        self.team = timing.Team(self.world.Barrier, lambda t: self.world.allreduce(t, MPI.MAX))
        name, numbers = MPI.get_vendor()
        self.versions = {name: ".".join(map(str, numbers)), "mpi4py": mpi4py.__version__}

    def ways(self, case: Case, rank: int, names: dict[str, Any]) -> dict[str, str]:
        """Every reasonable way to make the call. The fastest will stand for this MPI."""
        MPI, world, x, y = self.MPI, self.world, names["x"], names["y"]
        names.update(world=world, IN_PLACE=MPI.IN_PLACE, op=MPI.SUM)
        plain = spelling(case, rank)[1]
        if case.dtype == "bool":
            names.update(op=MPI.LOR, BOR=MPI.BOR, x8=x.view("u1"), y8=y.view("u1"))
            return {
                "MPI.LOR": plain,
                ASIDE + "as bytes with MPI.BOR": "world.Allreduce(x8, y8, BOR)",
            }
        if case.dtype == "float16":
            return self._float16_ways(names)
        if case.variant == "prepared":
            names["request"] = world.Allreduce_init(x, y, MPI.SUM)
            return {"": plain, "persistent": "request.Start(); request.Wait()"}
        return {"": plain}

    def _float16_ways(self, names: dict[str, Any]) -> dict[str, str]:
        MPI, x, y = self.MPI, names["x"], names["y"]

        def add(source: Any, target: Any, datatype: Any) -> None:
            total = np.frombuffer(target, np.float16)
            np.add(np.frombuffer(source, np.float16), total, out=total)

        names.update(add=MPI.Op.Create(add, commute=True), wide=np.empty(x.size, np.float32))
        names.update(x16=x.view("u2"), y16=y.view("u2"))
        ways = {
            "NumPy user op": "world.Allreduce(x16, y16, add)",
            "through float32": "wide[:] = x; world.Allreduce(IN_PLACE, wide, op); y[:] = wide",
        }
        try:
            names["half"] = half = MPI.FLOAT16_T
            self.world.Allreduce([x, half], [y, half], MPI.SUM)
        except (AttributeError, MPI.Exception):
            return ways
        return {**ways, "native": "world.Allreduce([x, half], [y, half], op)"}


class Gloo:
    def __init__(self, comm: pynccl.Communicator) -> None:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        store = dist.FileStore(os.environ["BENCHMARK_STORE"], comm.size)
        dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
        self.torch, self.dist = torch, dist
        self.team = timing.Team(comm.barrier, lambda t: float(comm.all_reduce(t, "max")))
        self.versions = {"torch": torch.__version__}

    def ways(self, case: Case, rank: int, names: dict[str, Any]) -> dict[str, str]:
        names.update(dist=self.dist, tensor=self.torch.from_numpy(names["y"]))
        return {"in place": "dist.all_reduce(tensor)"}  # it has no other, and is spared the copy


class DefaultMode:
    """The peer of deterministic mode."""

    def __init__(self, comm: pynccl.Communicator) -> None:
        self.comm, self.versions = comm, {}
        self.team = timing.Team(comm.barrier, lambda t: float(comm.all_reduce(t, "max")))

    def ways(self, case: Case, rank: int, names: dict[str, Any]) -> dict[str, str]:
        names["default"] = self.comm
        return {"": "default.all_reduce(x, out=y)"}


def registered_copy(comm: pynccl.Communicator, x: np.ndarray, stack: contextlib.ExitStack) -> Any:
    window = pynccl.empty(x.shape, x.dtype, registrable=True)
    window[...] = x
    return np.from_dlpack(stack.enter_context(comm.register(window, symmetric=True)))


def measure(case: Case, comm: pynccl.Communicator, peer: Any, effort: timing.Effort) -> None:
    x, y, expected = buffers(case, comm.rank, comm.size)
    names = {"comm": comm, "x": x, "y": y, "other": 1 - comm.rank}
    names["counts"] = [max(x.size, y.size) // comm.size] * comm.size
    ours = spelling(case, comm.rank)[0]
    if case.variant == "prepared":
        names["prepared"], ours = comm.prepare("all_reduce", x, out=y), "prepared()"
    windows = contextlib.ExitStack()
    if case.part == "registered":  # the peer keeps NumPy's memory, as its users would
        names["our_x"], names["our_y"] = (registered_copy(comm, each, windows) for each in (x, y))
        ours = re.sub(r"\b[xy]\b", r"our_\g<0>", ours)
    statements = {"pynccl": ours, **peer.ways(case, comm.rank, names)}
    if case.part == "busy":  # a turn must span many time slices
        effort = effort._replace(seconds=6 * effort.seconds)
    times = timing.turn_about(statements, names, peer.team, effort)
    for way, statement in statements.items():  # afterwards, so that it is the hot path's result
        in_place = way == "in place" or case.variant == "in_place" or case.call == "broadcast"
        result = names.get("our_y", y) if way == "pynccl" else y
        result[:] = x if in_place else 0
        exec(statement, names)
        peer.team.barrier()
        if expected is not None and not np.array_equal(result, expected):
            raise SystemExit(f"{case.key}: `{statement}` gave rank {comm.rank} a wrong result")
    windows.close()
    if comm.rank == 0:
        timing.answer(key=case.key, times=times, statements=statements, versions=peer.versions)


def main(library: str, effort: str, *keys: str) -> None:
    cases = [BY_KEY[key] for key in keys]
    backend = "mpi" if cases[0].part == "mpi" else "host"
    peer: Any = Mpi(cases[0]) if library == "mpi4py" else None
    with pynccl.init(backend=backend) as comm:
        if library == "pynccl":
            with pynccl.init(backend=backend, deterministic=True) as ordered:
                for case in cases:
                    measure(case, ordered, DefaultMode(comm), getattr(timing, effort))
            return
        peer = peer or Gloo(comm)
        for case in cases:
            measure(case, comm, peer, getattr(timing, effort))
        if library == "Gloo":
            peer.dist.destroy_process_group()


if __name__ == "__main__":
    np.seterr(over="ignore")  # sums in place grow without end
    main(*sys.argv[1:])
