"""An all-reduce of floats and bools: on this machine's GPUs if it has any, else on its CPUs."""

import os

import numpy as np

import pynccl


def work(comm: pynccl.Communicator) -> str:
    total = comm.all_reduce(np.arange(4.0) + comm.rank)
    anyone = comm.all_reduce(np.array([comm.rank == 1, False]))  # a bool sum is an "or"

    gradients = pynccl.full(1 << 20, comm.rank, "float32")  # on this rank's device
    with pynccl.Stream(priority="high"):
        comm.all_reduce(gradients, "avg", out=gradients)  # returns at once; reading it waits

    n = comm.size
    assert total.tolist() == [n * i + n * (n - 1) / 2 for i in range(4)]
    assert anyone.tolist() == [True, False]
    assert np.allclose(gradients, (n - 1) / 2)
    return (
        f"rank {comm.rank} of {n}, {comm.backend} backend on {comm.device}: "
        f"sum {total}, any {anyone}, average {gradients[0]}"
    )


if __name__ == "__main__":
    gpus = 0 if os.environ.get("PYNCCL_BACKEND") == "host" else pynccl.device_count()
    if gpus == 1:  # two ranks on one GPU are slow, but they are real
        os.environ["PYNCCL_SHARE_GPU"] = "1"
    print(*pynccl.spawn(work, max(gpus, 2) if gpus else 4), sep="\n")
    print("All results are correct.")
