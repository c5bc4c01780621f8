"""Records with padding against the same bytes as plain numbers, in an all-gather on `host`.

In `fields` the result goes to two fields of wider records, whose third must stay as it is.
"""

import sys
from statistics import median

import numpy as np

import pynccl

from . import jobs, timing
from .cases import KIB, MIB, size_text
from .report import Row, Run

RECORD = np.dtype([("tag", "u1"), ("kept", "u2"), ("value", "f8")], align=True)
TARGETS = {"padded": 0.9, "new_result": 0.9, "fields": None}
ROWS = {
    f"records/{way}/{size_text(nbytes)}": (way, nbytes)
    for way in TARGETS
    for nbytes in (64 * KIB, 16 * MIB)
}
KEYS = list(ROWS)


def measure(run: Run) -> None:
    command = [*jobs.launcher("pynccl", 2), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command):
        key, (ours, plain) = answer["key"], answer["times"].values()
        ratio, target = timing.median_ratio(plain, ours), TARGETS[ROWS[key][0]]
        run.rows.append(
            Row(key, median(ours), {"bytes": median(plain)}, ratio, target, details=answer)
        )


def one_rank(effort: str, *keys: str) -> None:
    with pynccl.init(backend="host") as comm:
        team = timing.Team(comm.barrier, lambda seconds: float(comm.all_reduce(seconds, "max")))
        for key in keys:
            way, nbytes = ROWS[key]
            x, y = (np.zeros(nbytes // share // RECORD.itemsize, RECORD) for share in (2, 1))
            x["value"], y["kept"] = comm.rank + 1, 7
            names = {
                "comm": comm,
                "x": x,
                "y": y,
                "raw_x": x.view("u1"),
                "raw_y": y.copy().view("u1"),
            }
            if way == "fields":
                names.update(x=x[["tag", "value"]], y=y[["tag", "value"]])
            call = "comm.all_gather({0}x, tiled=True" + ", out={0}y" * (way != "new_result") + ")"
            statements = {"pynccl": call.format(""), "bytes": call.format("raw_")}
            times = timing.turn_about(statements, names, team, getattr(timing, effort))
            right = eval(statements["pynccl"], names)["value"] == np.repeat([1, 2], len(x))
            if not right.all() or (way == "fields" and (y["kept"] != 7).any()):
                raise SystemExit(f"{key}: rank {comm.rank} got a wrong result")
            if comm.rank == 0:
                timing.answer(key=key, times=times, statements=statements)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
