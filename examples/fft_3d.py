"""The Fourier transform of a three-dimensional array that is spread over the ranks in slabs.

    python fft_3d.py
    pynccl run -n 4 fft_3d.py        (or mpirun, srun, torchrun)

A rank has a slab of axis 0, so it can transform axes 1 and 2 by itself. For axis 0, the array is
cut anew along axis 1. The lengths need not divide among the ranks. Where they do, the same
transpose is `comm.all_to_all(x, split_axis=1, concat_axis=0)`. Each rank compares its part with
NumPy's transform of the whole.
"""

import argparse
import sys

import numpy as np

import pynccl


def slab(length, rank, size):
    return slice(length * rank // size, length * (rank + 1) // size)


def transpose(comm, x, shape):
    """From this rank's slab of axis 0 to its slab of axis 1."""
    rows, columns = (slab(length, comm.rank, comm.size) for length in shape[:2])
    return comm.redistribute(x, shape, have=rows, want=np.s_[:, columns])


def fft(comm, x, shape):
    return np.fft.fft(transpose(comm, np.fft.fft2(x), shape), axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(50, 37, 24))
    shape = parser.parse_args().shape
    whole = np.random.default_rng(0).normal(size=shape)

    with pynccl.init() as comm:
        rows, columns = (slab(length, comm.rank, comm.size) for length in shape[:2])
        spectrum = fft(comm, whole[rows], shape)
        if not comm.all_reduce(np.allclose(spectrum, np.fft.fftn(whole)[:, columns]), "and"):
            sys.exit("the result differs from the serial transform")
        if comm.rank == 0:
            print(f"{comm.size} rank(s) on {comm.backend}: it agrees with the serial transform")


if __name__ == "__main__":
    main()
