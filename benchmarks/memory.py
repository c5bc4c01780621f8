"""The memory that a rank uses beyond its two arrays, which must not grow with them.

It is the peak of resident memory, shared pages included, from before `init` to after three
all-reduces. Each size gets fresh processes.
"""

import re
import sys
from pathlib import Path

from . import jobs, timing
from .cases import MIB, size_text
from .report import Row, Run

KEYS = ["memory/default", "memory/deterministic"]
SAME = 1.25  # allows for the kernel's rough count; memory that followed the arrays would give 10


def measure(run: Run) -> None:
    sizes = (16 * MIB, 64 * MIB) if run.quick else (100 * MIB, 1024 * MIB)
    command = [*jobs.launcher("pynccl", 2), "-m", "benchmarks.memory"]
    for key in filter(run.wants, KEYS):
        small, large = (jobs.answers([*command, key, str(size)])[0]["extra"] for size in sizes)
        peers, note = {f"at {size_text(sizes[0])}": small}, f"against {size_text(sizes[1])}"
        run.rows.append(
            Row(key, large, peers, large / small, SAME, lower_is_better=True, unit="B", note=note)
        )


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_rank(key: str, nbytes: int) -> None:
    import numpy as np

    from pynccl import init

    x, y = np.full(nbytes // 4, 1.5, np.float32), np.full(nbytes // 4, -1, np.float32)
    before = resident("VmRSS")
    with init(backend="host", deterministic=key == "memory/deterministic") as comm:
        for _ in range(3):
            comm.all_reduce(x, out=y)
        extra = int(comm.all_reduce(resident("VmHWM") - before, "max"))
        if not y.min() == y.max() == 3:
            raise SystemExit(f"{key}: rank {comm.rank} got a wrong result")
        if comm.rank == 0:
            timing.answer(extra=extra)


if __name__ == "__main__":
    one_rank(sys.argv[1], int(sys.argv[2]))
