"""The peak memory of `broadcast_object`, on the rank that needs most, beside its result's size.

Every rank gets a copy, so a ratio of 1 is the least possible. The object itself is not counted.
"""

import sys

from . import jobs, timing
from .cases import MIB
from .memory import resident
from .report import Row, Run

KEYS = ["memory/broadcast_object"]
NO_SECOND_COPY = 1.25


def measure(run: Run) -> None:
    nbytes = (100 if run.quick else 200) * MIB
    (answer,) = jobs.answers([*jobs.launcher("pynccl", 2), "-m", __name__, str(nbytes)])
    row = Row(KEYS[0], answer["extra"], {"the result": nbytes}, answer["extra"] / nbytes)
    row.target, row.lower_is_better, row.unit = NO_SECOND_COPY, True, "B"
    run.rows.append(row)


def one_rank(nbytes: int) -> None:
    import numpy as np

    from pynccl import init

    with init(backend="host") as comm:
        weights = [np.full(nbytes // 80, n, "f8") for n in range(10)] if comm.rank == 0 else None
        before = resident("VmRSS")
        got = comm.broadcast_object({"step": 7, "weights": weights})
        extra = int(comm.all_reduce(resident("VmHWM") - before, "max"))
        if [(x.min(), x.max()) for x in got["weights"]] != [(n, n) for n in range(10)]:
            raise SystemExit(f"rank {comm.rank} got a wrong result")
        if comm.rank == 0:
            timing.answer(extra=extra)


if __name__ == "__main__":
    one_rank(int(sys.argv[1]))
