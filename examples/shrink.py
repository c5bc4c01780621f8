"""A job that loses a rank, shrinks, and finishes.

    python examples/shrink.py

Four ranks fit a slope by gradient descent, each on its share of the data, and one is killed on the
way. The script starts the ranks itself, because launchers end the whole job when a rank dies.
"""

import multiprocessing
import os
import signal
import sys

import numpy as np

import pynccl

RANKS, STEPS = 4, 40
VICTIM, FATAL_STEP = 2, 10


def fit(rank: int, unique_id: pynccl.UniqueId) -> None:
    x = np.linspace(-1, 1, 1200)
    y = 3 * x
    comm = pynccl.init(rank=rank, size=RANKS, unique_id=unique_id, timeout=20)
    step, slope = 0, 0.0
    while step < STEPS:
        if (rank, step) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        mine = slice(comm.rank, None, comm.size)
        gradient = 2 * np.mean((slope * x[mine] - y[mine]) * x[mine])
        try:
            slope -= comm.all_reduce(gradient, "avg")
            step += 1
        except (pynccl.PeerLostError, pynccl.CommTimeoutError) as error:
            # The host backend says who is gone. NCCL does not, so a real job asks its scheduler.
            lost = getattr(error, "ranks", None) or [VICTIM]
            with comm:
                comm = comm.shrink(lost)
            # A call can succeed on some ranks and fail on others, so agree on where we are.
            step, slope = comm.broadcast_object((step, slope))
            if comm.rank == 0:
                print(f"{error}\n{comm.size} ranks carry on from step {step}")
    if comm.rank == 0:
        print(f"the slope is {slope:.3f}")
    comm.close()


def main() -> int:
    # With fewer GPUs than ranks, use the CPU. This process makes the id, so it must outlive init.
    unique_id = pynccl.unique_id("nccl" if pynccl.device_count() >= RANKS else "host")
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=fit, args=(rank, unique_id)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return any(process.exitcode for rank, process in enumerate(ranks) if rank != VICTIM)


if __name__ == "__main__":
    sys.exit(main())
