"""pynccl's own GPU kernels, for `benchmarks.gpu`.

The fold, the strided copy and a cast run on one GPU, each against a device-to-device copy of as
many bytes. A bool all-reduce, which ends with a fold, runs on all ranks against that of uint8.
"""

import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

import pynccl
from pynccl._glue import unwrap
from pynccl._plans.dtypes import Type
from pynccl._plans.ops import Op
from pynccl._plans.plan import Plan
from pynccl._plans.steps import (
    OUT,
    Box,
    Copy,
    Elementwise,
    Fold,
    Local,
    Operator,
    Round,
    Steps,
    Strided,
    X,
)
from pynccl._streams.launch import launch_local
from pynccl._streams.stream import queue_of

from . import jobs, timing
from .cases import KIB, MIB, size_text
from .report import Row, Run

SIZES, QUICK_SIZES = (16 * MIB, 256 * MIB), (64 * KIB,)
OF_A_COPY, OVER_UINT8 = 0.8, 1.1
FOLDS = {
    Type.BOOL: Op.XOR,
    **dict.fromkeys((Type.UINT8, Type.FLOAT8_E4M3FN, Type.INT16, Type.FLOAT16), Op.SUM),
    **dict.fromkeys((Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64), Op.SUM),
    Type.COMPLEX128: Op.PROD,
}
UFUNCS = {Op.XOR: np.bitwise_xor, Op.SUM: np.add, Op.PROD: np.multiply}
RUN_BYTES = 4 * KIB  # the strided copy takes the left half of a matrix


def rows(run: Run, launcher: list[str], deadline: float) -> Iterator[Row]:
    sizes = map(str, QUICK_SIZES if run.quick else SIZES)
    command = [*launcher, "-m", "benchmarks.kernels", run.effort, *sizes]
    for answer in jobs.answers(command, deadline=deadline):
        (_, ours), (peer, theirs) = answer["times"].items()
        costs = peer == "uint8"
        ratio = timing.median_ratio(*((ours, theirs) if costs else (theirs, ours)))
        target = None if run.quick else OVER_UINT8 if costs else OF_A_COPY
        figures = median(ours), {peer: median(theirs)}, ratio, target
        yield Row(answer["key"], *figures, lower_is_better=costs, details=answer)


def kernels(nbytes: int) -> Iterator[tuple[str, Local, np.ndarray, np.ndarray, int]]:
    """Each one's name, step, input and result, and the bytes that it reads and writes."""
    random = np.random.default_rng(0)
    for code, op in FOLDS.items():
        count = nbytes // code.size
        x = np.resize(random.integers(0, 4, 1021).astype(code.dtype), (2, count))
        step = Fold(OUT, X, 2, nbytes, count, code, op)
        yield f"fold/{code.name.lower()}", step, x, UFUNCS[op](*x), 3 * nbytes
    x = np.resize(random.integers(0, 256, 1021, np.uint8), (nbytes // RUN_BYTES, 2 * RUN_BYTES))
    box = Box(OUT, X, RUN_BYTES, ((len(x), RUN_BYTES, 2 * RUN_BYTES),))
    yield "strided", Strided((box,)), x, x[:, :RUN_BYTES], 2 * nbytes
    x = np.resize(random.random(1021, np.float32), nbytes // 4)
    cast = Elementwise(OUT, X, len(x), Type.BFLOAT16, Type.FLOAT32, Operator.CAST)
    yield "cast", cast, x, x.astype(Type.BFLOAT16.dtype), 3 * nbytes // 2


def time_kernels(comm: pynccl.Communicator, nbytes: int, effort: timing.Effort) -> None:
    for name, step, data, expected, moved in kernels(nbytes):
        x, out = pynccl.asarray(data), pynccl.zeros(expected.shape, expected.dtype)
        spare = pynccl.empty(moved // 2, "uint8")
        names: dict[str, Any] = {"launch": launch_local}
        queue = queue_of(comm.stream, unwrap(x).runtime)
        for who, work, target in ("kernel", step, out), ("copy", Copy(OUT, X, moved // 2), spare):
            names[who] = Plan(Steps([Round([work])])), unwrap(x), unwrap(target), queue
        statements = {"pynccl": "launch(*kernel)", "device copy": "launch(*copy)"}
        finish = comm.stream.wait
        times = timing.turn_about(statements, names, timing.Team(), effort, finish=finish)
        if out.numpy().tobytes() != expected.tobytes():
            raise SystemExit(f"{name} gave a wrong result")
        timing.answer(key=f"kernel/{name}/{size_text(nbytes)}", times=times)


def time_bools(
    comm: pynccl.Communicator, nbytes: int, effort: timing.Effort, team: timing.Team
) -> None:
    period = np.arange(1021)
    mine = np.resize(period % (comm.size + 1) == comm.rank, nbytes)
    names = {"comm": comm, "bools": pynccl.asarray(mine), "raw": pynccl.asarray(mine.view("u1"))}
    statements = {
        "pynccl": "comm.all_reduce(bools, out=bools)",
        "uint8": "comm.all_reduce(raw, 'max', out=raw)",
    }
    times = timing.turn_about(statements, names, team, effort, finish=comm.stream.wait)
    expected = np.resize(period % (comm.size + 1) != comm.size, nbytes)
    if names["bools"].numpy().tobytes() != expected.tobytes():
        raise SystemExit(f"a bool all-reduce gave rank {comm.rank} a wrong result")
    if comm.rank == 0:
        timing.answer(key=f"kernel/bool_all_reduce/{size_text(nbytes)}", times=times)


def main(effort_name: str, *sizes: str) -> None:
    effort = getattr(timing, effort_name)
    with pynccl.init(backend="host") as host, pynccl.init(backend="nccl", timeout=120) as comm:
        team = timing.Team(host.barrier, lambda seconds: float(host.all_reduce(seconds, "max")))
        for nbytes in map(int, sizes):
            if comm.rank == 0:
                time_kernels(comm, nbytes, effort)
            host.barrier()  # the other ranks may share its GPU
            time_bools(comm, nbytes, effort, team)


if __name__ == "__main__":
    main(*sys.argv[1:])
