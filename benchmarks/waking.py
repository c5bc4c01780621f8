"""How late a wait for the GPU ends, on a driver that does nothing but keep an event waiting.

The ratio is the time from the call to the end of its wait, over the time that the GPU took.
"""

import ctypes
import random
import sys
import time
from statistics import median

from . import jobs, null_gpu, timing
from .report import Row, Run

SECONDS = {f"waking/{ms:g}ms": ms / 1e3 for ms in (0.25, 1, 4, 16, 64)}
KEYS = list(SECONDS)
TARGET = 1.02


def measure(run: Run) -> None:
    command = [sys.executable, "-m", "benchmarks.waking", run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command, null_gpu.environment()):
        key, ratio = answer["key"], median(answer["ratios"])
        figure, peers = ratio * SECONDS[key], {"the GPU's work": SECONDS[key]}
        run.rows.append(
            Row(key, figure, peers, ratio, TARGET, lower_is_better=True, details=answer)
        )


def main(effort_name: str, *keys: str) -> None:
    import pynccl

    effort = getattr(timing, effort_name)
    busy_until = ctypes.c_double.in_dll(ctypes.CDLL("libcuda.so.1"), "null_gpu_busy_until")
    with pynccl.init(backend="nccl", rank=0, size=1, unique_id=pynccl.unique_id("nccl")) as comm:
        x, wait = pynccl.zeros(8, "float32"), comm.stream.wait
        for key in keys:
            ratios = []
            for _ in range(effort.rounds * max(1, round(effort.seconds / SECONDS[key]))):
                seconds = SECONDS[key] * random.uniform(0.9, 1.1)  # out of step with any naps
                began = time.monotonic()
                busy_until.value = began + seconds
                comm.all_reduce(x, out=x)
                wait()
                ratios.append((time.monotonic() - began) / seconds)
            if min(ratios) < 1:
                raise SystemExit(f"{key}: a wait ended before the GPU's work did")
            timing.answer(key=key, ratios=ratios)


if __name__ == "__main__":
    main(*sys.argv[1:])
