"""All-reduces of float32 on `host` whose ops look out for NaN or overflow, against a plain sum."""

import sys
from statistics import median

import numpy as np

import pynccl

from . import jobs, timing
from .cases import KIB, MIB, size_text
from .report import Row, Run

OPS = {"max": (np.max, 0.9), "avg": (np.mean, None)}  # NumPy's function, and the target
ROWS = {
    f"operations/{op}/{size_text(nbytes)}": (op, nbytes)
    for op in OPS
    for nbytes in (8, 64 * KIB, MIB, 16 * MIB)
}
KEYS = list(ROWS)


def measure(run: Run) -> None:
    command = [*jobs.launcher("pynccl", 2), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command):
        key, (ours, sums) = answer["key"], answer["times"].values()
        figures = median(ours), {"sum": median(sums)}, timing.median_ratio(sums, ours)
        run.rows.append(Row(key, *figures, OPS[ROWS[key][0]][1], details=answer))


def one_rank(effort: str, *keys: str) -> None:
    with pynccl.init(backend="host") as comm:
        team = timing.Team(comm.barrier, lambda seconds: float(comm.all_reduce(seconds, "max")))
        for key in keys:
            op, nbytes = ROWS[key]
            xs = np.random.default_rng(0).standard_normal((comm.size, nbytes // 4), "float32")
            xs[-1, -1] = np.nan
            names = {"comm": comm, "x": xs[comm.rank], "y": np.empty_like(xs[0])}
            statements = {name: f"comm.all_reduce(x, {name!r}, out=y)" for name in (op, "sum")}
            times = timing.turn_about(statements, names, team, getattr(timing, effort))
            result = eval(statements[op], names)
            if not np.array_equal(result, OPS[op][0](xs, axis=0), equal_nan=True):
                raise SystemExit(f"{key}: rank {comm.rank} got a wrong result")
            if comm.rank == 0:
                timing.answer(key=key, times=times, statements=statements)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
