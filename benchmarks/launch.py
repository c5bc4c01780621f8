"""From typing the launcher's command to the first all-reduce's result, on two ranks."""

import tempfile
import time
from pathlib import Path
from statistics import median

from . import jobs, timing
from .report import Row, Run

KEYS = ["launch/first_result"]

OURS = """
import numpy as np
import pynccl
with pynccl.init(backend="host") as comm:
    y = comm.all_reduce(np.ones(2, "float32"))
    if comm.rank == 0:
        print("result", y.tolist(), flush=True)
"""
THEIRS = """
import numpy as np
from mpi4py import MPI
y = np.empty(2, "float32")
MPI.COMM_WORLD.Allreduce(np.ones(2, "float32"), y)
if MPI.COMM_WORLD.rank == 0:
    print("result", y.tolist(), flush=True)
"""


def first_result(library: str, script: Path) -> float:
    script.write_text(OURS if library == "pynccl" else THEIRS)
    command = [*jobs.launcher(library, 2), str(script)]
    start = time.perf_counter()
    with jobs.started(command) as process:
        said = ""
        for line in process.stdout:
            said += line
            if line.startswith("result"):
                break
        seconds = time.perf_counter() - start
        if "result [2.0, 2.0]" not in said:
            raise jobs.Failed(f"{library} did not get the right first result:\n{said}")
        jobs.output_of(process)
    return seconds


def measure(run: Run) -> None:
    mpis = [library for library in jobs.MPIS if jobs.installed(library)]
    for library in set(jobs.MPIS) - set(mpis):
        run.leave_out(f"{library}, which `make bench` installs")
    times: dict[str, list[float]] = {library: [] for library in ("pynccl", *mpis)}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2 if run.quick else 8):
            for library, seconds in times.items():
                seconds.append(first_result(library, Path(folder, "first_result.py")))
    times = {library: seconds[1:] for library, seconds in times.items()}  # the first fills caches
    ratio = min((timing.median_ratio(times[mpi], times["pynccl"]) for mpi in mpis), default=None)
    peers = {library: median(times[library]) for library in mpis}
    run.rows.append(Row(KEYS[0], median(times["pynccl"]), peers, ratio, 0.5, details=times))
