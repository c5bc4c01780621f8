"""Executes a schedule, with nothing but the public `send`, `recv` and `group`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pynccl

from ._arithmetic import arithmetic
from ._check import check, refuse
from ._schedule import REDUCING, Recv, Schedule, Send, block_count, require_schedule

DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged


def run(
    comm: pynccl.Communicator,
    schedule: Schedule,
    x: Any,
    op: Any = "sum",
    *,
    tiled: bool = False,
) -> Any:
    """Carry out `schedule` on `x` over real sends and receives, and return this rank's result.

    The result is shaped like that of the `comm` method that `schedule.collective` names, and `op`
    and `tiled` mean what they do there. `x` is not changed. A `pynccl.Array` or another GPU array
    gives an `Array`, a Python number gives one, and anything else gives NumPy's kind.

    All ranks must call it with the same schedule, shape, dtype and op, outside any group. It blocks
    until the result is there. A schedule that fails `check` raises ValueError before anything is
    sent. NumPy does the arithmetic on the CPU, in the schedule's order even in deterministic mode.
    """
    _refuse_bad_schedule(comm, schedule)
    _refuse_open_group()
    x = float(x) if type(x) is int and isinstance(op, str) and op == "avg" else x
    data, device = _on_host(x)
    shape = _result_shape(schedule, data.shape, tiled)
    dtype = data.dtype if data.dtype.isnative else data.dtype.newbyteorder("=")
    reduction = arithmetic(op, dtype, comm.size) if schedule.collective in REDUCING else None
    if reduction is None and not (isinstance(op, str) and op == "sum"):
        raise ValueError(f"run: {schedule.collective} reduces nothing; leave out op={op!r}")

    _compare_ranks(comm, x, np.empty((0, *data.shape), dtype), op if reduction else None)

    with np.errstate(all="ignore"):  # a collective overflows without a warning
        buffer = data.astype(dtype, order="C").reshape(-1)  # always a copy
        if reduction:
            buffer = reduction.before(buffer)
        chunk, result_blocks = _cut(schedule, comm.rank, buffer)

        for step in schedule.steps:
            actions = [action for action in step if action.rank == comm.rank]
            for recv, arrived in _exchange(comm, actions, chunk):
                own = chunk(recv.chunk)
                own[...] = reduction.combine(own, arrived) if reduction and recv.reduce else arrived

        if schedule.collective == "reduce" and comm.rank != schedule.root:
            return None
        buffer = np.concatenate(result_blocks, dtype=buffer.dtype)
        result = (reduction.after(buffer) if reduction else buffer).reshape(shape)
        result = result.astype(data.dtype, copy=False)

    if device is not None:
        return pynccl.asarray(result, device=device)
    if shape or not np.isscalar(x):
        return result
    return result.item() if type(x) in (bool, int, float, complex) else result[()]


def _compare_ranks(comm: pynccl.Communicator, x: Any, empty: NDArray[Any], op: Any) -> None:
    """Chunks are flat, and say nothing of the op. A collective of no elements compares the rest."""
    if op is None:
        comm.all_gather(empty)
    elif math.prod(empty.shape[1:]) != 1 or empty.dtype != np.int64:
        comm.all_reduce(empty, op)
    else:  # any rank may have a Python int, which must not wrap
        exact = comm.all_reduce(x, op)
        if type(x) is int and not -(2**63) <= exact < 2**63:
            raise OverflowError(f"run: the result, {exact}, does not fit in an int64; use floats")


def _cut(
    schedule: Schedule, rank: int, buffer: NDArray[Any]
) -> tuple[Callable[[int], NDArray[Any]], list[NDArray[Any]]]:
    """A function that gives this rank's copy of a chunk, and the blocks that make up its result.

    Chunks are views of blocks. A block that the rank has no input for is made when it is needed.
    """
    size = int(schedule.size)
    inputs: range
    match schedule.collective:
        case "all_gather":
            inputs, results = range(rank, rank + 1), range(size)
        case "reduce_scatter":
            inputs, results = range(size), range(rank, rank + 1)
        case "all_to_all":
            inputs, results = range(rank * size, (rank + 1) * size), range(rank, size * size, size)
        case _:
            inputs = results = range(1)
    given = np.split(buffer, len(inputs))
    per_block = schedule.chunks // block_count(schedule.collective, size)

    @functools.cache
    def block(number: int) -> NDArray[Any]:
        return given[inputs.index(number)] if number in inputs else np.zeros_like(given[0])

    @functools.cache
    def pieces(number: int) -> list[NDArray[Any]]:
        return np.array_split(block(number), per_block)

    def chunk(number: int) -> NDArray[Any]:
        return pieces(int(number // per_block))[number % per_block]

    return chunk, [block(number) for number in results]


def _exchange(
    comm: pynccl.Communicator, actions: list[Send | Recv], chunk: Callable[[int], NDArray[Any]]
) -> list[tuple[Recv, NDArray[Any]]]:
    """One rank's part of a step. Returns each receive with what arrived for it."""
    arrivals = []
    # Outside a group, a ring of ranks that all send first would wait for each other for ever.
    with pynccl.group():
        for action in actions:
            if isinstance(action, Send):
                comm.send(chunk(action.chunk), int(action.peer))
            else:
                arrived = np.empty_like(chunk(action.chunk))  # the chunk may be on its way out
                comm.recv(arrived, int(action.peer))
                arrivals.append((action, arrived))
    return arrivals


def _refuse_bad_schedule(comm: pynccl.Communicator, schedule: Schedule) -> None:
    require_schedule("run", schedule)
    if schedule.size != comm.size:
        raise ValueError(
            f"run: the schedule is for {schedule.size!r} ranks, but the communicator has "
            f"{comm.size}; build it for comm.size"
        )
    refuse("run: the schedule is wrong, so nothing was sent", check(schedule))


def _refuse_open_group() -> None:
    with pynccl.group() as nothing:
        pass
    if not nothing.done():  # it has joined an outer group, which holds back every call
        raise ValueError("run: each step needs the results of the last; call it outside the group")


def _on_host(x: Any) -> tuple[NDArray[Any], pynccl.Device | None]:
    """`x` as a NumPy array, and its device if the result is to be an Array."""
    has_dlpack = hasattr(x, "__dlpack_device__")
    if isinstance(x, pynccl.Array):
        return x.numpy(), x.device
    if hasattr(x, "__cuda_array_interface__") or (
        has_dlpack and x.__dlpack_device__()[0] in DLPACK_GPU_MEMORY
    ):
        return _on_host(pynccl.asarray(x))
    # `asarray` refuses what a collective does, such as a mask that would be lost.
    data = pynccl.asarray(x, device="cpu").numpy()
    return data.astype(x.dtype, copy=False) if isinstance(x, np.ndarray) else data, None


def _result_shape(schedule: Schedule, shape: tuple[int, ...], tiled: bool) -> tuple[int, ...]:
    size = schedule.size
    if schedule.collective == "all_gather":
        if tiled and not shape:
            raise ValueError("run: a scalar has no axis 0 to join along; leave out tiled=True")
        return (size * shape[0], *shape[1:]) if tiled else (size, *shape)
    if schedule.collective == "reduce_scatter":
        if not shape or (shape[0] % size if tiled else shape[0] != size):
            raise ValueError(
                f"run: reduce_scatter cannot share shape {shape} among {size} ranks; axis 0 must "
                f"have length {size}, or with tiled=True a multiple of {size}"
            )
        return (shape[0] // size, *shape[1:]) if tiled else shape[1:]
    if schedule.collective == "all_to_all" and (not shape or shape[0] % size):
        raise ValueError(
            f"run: all_to_all cannot cut shape {shape} into {size} blocks; "
            f"the length of axis 0 must be a multiple of {size}"
        )
    if tiled:
        raise ValueError(f"run: {schedule.collective} keeps the shape of x; leave out tiled=True")
    return shape
