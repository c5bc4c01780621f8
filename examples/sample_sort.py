"""Sort keys that are spread over the ranks, so that rank r ends with the r-th run of the result.

    python sample_sort.py
    pynccl run -n 4 sample_sort.py        (or mpirun, srun, torchrun)

The ranks agree on boundaries from a small sample, and one uneven all-to-all then takes every key
to the rank that it belongs on. No rank knows beforehand how many it will get. At the end, rank 0
sorts all the keys by itself and compares.
"""

import argparse
import sys

import numpy as np

import pynccl

SAMPLES_PER_RANK = 64


def sample_sort(comm, keys):
    """This rank's run of all the ranks' keys, in order."""
    keys = np.sort(keys)
    samples, _ = comm.all_gather_v(keys[:: max(1, len(keys) // SAMPLES_PER_RANK)])
    if len(samples) == 0:
        return keys
    # Every rank has the same samples, and so picks the same boundaries.
    boundaries = np.sort(samples)[np.arange(1, comm.size) * len(samples) // comm.size]
    counts = np.diff(np.searchsorted(keys, boundaries), prepend=0, append=len(keys))
    received, _ = comm.all_to_all_v(keys, counts)
    return np.sort(received)


def make_keys(rank, count):
    """Skewed, and differently on each rank, so that equal ranges would not be equal shares."""
    return np.random.default_rng(rank).exponential(1 + rank, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=100_000, help="keys on each rank")
    count = parser.parse_args().keys
    if count < 0:
        parser.error("--keys must not be negative")

    with pynccl.init() as comm:
        run = sample_sort(comm, make_keys(comm.rank, count))
        first = comm.scan(len(run), exclusive=True)
        print(f"rank {comm.rank} has {len(run)} keys, from position {first} on")
        result, _ = comm.gather_v(run)
        if comm.rank != 0:
            return
        serial = np.sort(np.concatenate([make_keys(rank, count) for rank in range(comm.size)]))

    if not np.array_equal(result, serial):
        sys.exit("the result differs from the serial sort")
    print("the result agrees with the serial sort")


if __name__ == "__main__":
    main()
