"""What the default meaning of an op costs on GPUs, against `pynccl.native`. For `benchmarks.gpu`.

The route depends on the number of ranks, so each row names the one that it took.
"""

import sys
from collections.abc import Iterator
from statistics import median

import numpy as np

import pynccl
from pynccl._plans.dtypes import plain

from . import jobs, timing
from .cases import KIB, MIB, size_text
from .report import Row, Run

SIZES, QUICK_SIZES = (KIB, MIB, 64 * MIB), (KIB,)
CASES = (
    ("all_reduce", "max", "float32"),
    ("all_reduce", "min", "float64"),
    ("all_reduce", "max", "bfloat16"),
    ("reduce", "max", "float32"),
    ("reduce_scatter", "max", "float32"),
    ("all_reduce", "sum", "float8_e4m3fn"),
    ("all_reduce", "sum", "bfloat16"),
    ("reduce_scatter", "avg", "bfloat16"),
    ("all_reduce", "avg", "float32"),
)


def rows(run: Run, launcher: list[str], deadline: float) -> Iterator[Row]:
    sizes = map(str, QUICK_SIZES if run.quick else SIZES)
    command = [*launcher, "-m", __name__, run.effort, *sizes]
    for answer in jobs.answers(command, deadline=deadline):
        ours, native = answer["times"].values()
        figures = median(ours), {"native": median(native)}, timing.median_ratio(ours, native)
        yield Row(answer["key"], *figures, lower_is_better=True, details=answer)


def time_case(
    comm: pynccl.Communicator,
    case: tuple[str, str, str],
    nbytes: int,
    team: timing.Team,
    effort: timing.Effort,
) -> None:
    call, op, dtype = case[0], case[1], plain(case[2])
    count = max(1, nbytes // dtype.itemsize // comm.size)
    # One rank has each element, as a power of two, so that no order of adding rounds it.
    owners, sign = np.resize(np.arange(1021), count) % comm.size, -1 if op == "min" else 1
    mine = np.tile((sign * 4.0 * (owners == comm.rank)).astype(dtype), (comm.size, 1))
    expected = np.array(sign * 4 / (comm.size if op == "avg" else 1)).astype(dtype)
    out = pynccl.zeros(mine.shape[call == "reduce_scatter" :], dtype)
    names = {"comm": comm, "x": pynccl.asarray(mine), "out": out, "native": pynccl.native(op)}
    statements = {
        "pynccl": f"comm.{call}(x, {op!r}, out=out)",
        "native": f"comm.{call}(x, native, out=out)",
    }
    times = timing.turn_about(statements, names, team, effort, finish=comm.stream.wait)
    out.fill(0)
    result = eval(statements["pynccl"], names)
    if result is not None and not (result.numpy() == expected).all():
        raise SystemExit(
            f"`{statements['pynccl']}` of {dtype} gave rank {comm.rank} a wrong result"
        )
    if comm.rank == 0:
        route = comm._state.plans.fixed(call, op, 0, False, mine.shape, dtype).steps.route
        key = "/".join(["route", *case, route, size_text(nbytes)])
        timing.answer(key=key, times=times, statements=statements)


def main(effort: str, *sizes: str) -> None:
    with pynccl.init(backend="host") as host, pynccl.init(backend="nccl", timeout=120) as comm:
        team = timing.Team(host.barrier, lambda seconds: float(host.all_reduce(seconds, "max")))
        for nbytes in map(int, sizes):
            for case in CASES:
                time_case(comm, case, nbytes, team, getattr(timing, effort))


if __name__ == "__main__":
    main(*sys.argv[1:])
