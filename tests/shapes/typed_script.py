"""A user's script, for mypy and pyright. It is never run. Each ignored line must be an error."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import pynccl
from pynccl import Array, Communicator

Floats = NDArray[np.float32]
Counts = NDArray[np.int64]


def results(comm: Communicator, x: Floats, y: Array, grads: dict[str, Floats]) -> None:
    assert_type(comm.all_reduce(x), Floats)
    assert_type(comm.all_reduce(y, np.maximum), Array)
    assert_type(comm.all_reduce(x, pynccl.premul_sum(0.5), out=y), Array)
    assert_type(comm.all_reduce([1, 2], out=x), Floats)
    assert_type(comm.all_reduce(np.float32(1), "avg"), np.float32)
    assert_type(comm.all_reduce([1, 2]), Any)
    assert_type(comm.all_reduce(grads), dict[str, Floats])
    assert_type(comm.broadcast(None, root=1, out=grads), dict[str, Floats])
    assert_type(comm.all_reduce(pynccl.tree((x, y))), tuple[Floats, Array])
    assert_type(comm.recv(pynccl.tree([x]), 0), list[Floats])
    assert_type(comm.all_gather(grads, tiled=True), dict[str, Floats])
    assert_type(comm.all_gather({"loss": 1.0}), Any)
    assert_type(comm.gather(pynccl.tree([y])), list[Array] | None)
    assert_type(comm.reduce_scatter(State(x)), State)
    assert_type(comm.scatter(None, out=pynccl.tree([x])), list[Floats])
    assert_type(comm.send_recv(grads, dest=0, source=1), dict[str, Floats])
    assert_type(comm.reduce(x), Floats | None)
    assert_type(comm.scan(y, exclusive=True), Array)
    assert_type(comm.all_gather(x, axis=-1), Floats)
    assert_type(comm.gather(y, tiled=True), Array | None)
    assert_type(comm.reduce_scatter(x, "max", axis=1), Floats)
    assert_type(comm.scatter(None, out=y), Array)
    assert_type(comm.all_to_all(y, split_axis=1), Array)
    assert_type(comm.redistribute(x, (4, 4), have=np.s_[:2], want=np.s_[..., :2]), Floats)
    assert_type(comm.all_gather_v(x), tuple[Floats, Counts])
    assert_type(comm.gather_v(y), tuple[Array | None, Counts | None])
    assert_type(comm.all_to_all_v(x, [1, 2], out=y), tuple[Array, Counts])
    assert_type(comm.scatter_v(x, [1, 2]), Floats)
    assert_type(comm.reduce_scatter_v(y, [1, 2]), Array)
    assert_type(comm.send_recv(x, dest=None, source=1), Floats)
    assert_type(comm.recv(y, None), Array)
    assert_type(comm.gather_object(grads), list[dict[str, Floats]] | None)
    assert_type(comm.scatter_object([y, y]), Array)


@dataclass(frozen=True)
class State:
    weights: Floats


class Stats(NamedTuple):
    loss: float


def numbers_and_classes(comm: Communicator, n: int, loss: float, done: bool, z: complex) -> None:
    assert_type(comm.all_reduce(n), int)
    assert_type(comm.all_reduce(n, "avg"), float)
    assert_type(comm.all_reduce(loss, "avg"), float)
    assert_type(comm.all_reduce(done, "or"), bool)
    assert_type(comm.all_reduce(np.float64(1), "avg"), np.float64)
    assert_type(comm.reduce(n, "max"), int | None)
    assert_type(comm.reduce(n, "avg"), float | None)
    assert_type(comm.scan(n, exclusive=True), int)
    assert_type(comm.broadcast(z), complex)
    assert_type(comm.send_recv(loss, dest=0, source=1), float)
    assert_type(comm.all_reduce(State(np.ones(2, np.float32))), State)
    assert_type(comm.reduce(Stats(loss)), Stats | None)


class Tensor:
    """It has what tells PyTorch's from other arrays."""

    def new_empty(self, size: tuple[int, ...]) -> "Tensor":
        return self


def tensors(comm: Communicator, t: Tensor, state: dict[str, Tensor]) -> None:
    assert_type(comm.all_reduce(t, "avg"), Tensor)
    assert_type(comm.gather(t), Tensor | None)
    assert_type(comm.all_to_all_v(t, [1, 2]), tuple[Tensor, Counts])
    assert_type(comm.reduce_scatter(state), dict[str, Tensor])


def communicators(color: int | None, u: Floats) -> None:
    with pynccl.init(backend="host") as comm, comm.grid((-1, -1), periodic=True) as grid:
        assert_type(comm.backend, Literal["nccl", "host", "mpi"])
        assert_type(comm.split(comm.node), Communicator)
        assert_type(comm.split(color), Communicator | None)
        assert_type(grid, pynccl.Grid)
        assert_type(grid.along(0), Communicator)
        assert_type(grid.neighbors(0), tuple[int | None, int | None])
        assert_type(comm.redistribute(u, (8, 8), have=grid.block((8, 8)), want=...), Floats)
        grid.exchange(u, width=(1, 2))


def mistakes(comm: Communicator, x: Floats) -> None:
    comm.all_reduce(x, "mean")  # type: ignore
    comm.all_gather(x, axis="rows")  # type: ignore
    comm.reduce(x).sum()  # type: ignore
    comm.split(None).barrier()  # type: ignore
    pynccl.init(backend="gloo")  # type: ignore
