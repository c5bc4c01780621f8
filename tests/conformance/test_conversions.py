"""The fold's narrow floats on every bit pattern: on the CPU, and in the GPU's kernel."""

import numpy as np
import pytest

import pynccl
from conformance import oracle


def every_pattern(dtype):
    dtype = np.dtype(dtype)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


@np.errstate(all="ignore")
def operands(dtype):
    """Pairs in which every pattern is on the left: with every other for fp8, else with many."""
    left = every_pattern(dtype)
    if left.itemsize == 1:
        return np.repeat(left, 256), np.tile(left, 256)
    wide = left.astype("f4")
    half_step = (np.roll(wide, -1) - wide) / 2  # adding it makes a tie
    rights = [np.full_like(wide, -0.0), np.full_like(wide, 1.5), half_step]
    rights.append(np.random.default_rng(0).permutation(wide))
    return np.tile(left, len(rights)), np.concatenate(rights).astype(dtype)


def sweep(comm, dtype):
    left, right = operands(dtype)
    xs = [left, right, np.random.default_rng(1).permutation(left)][: comm.size]
    with pynccl.deterministic():
        for op in ("sum", "prod", "avg"):
            oracle.assert_same(comm.all_reduce(xs[comm.rank], op), oracle.fold(xs, op))


@pytest.mark.parametrize("dtype", oracle.NARROW)
@pytest.mark.worlds("host", "nccl", sizes=(1, 2))
def test_every_bit_pattern_converts_as_in_numpy_and_ml_dtypes(comm, dtype):
    sweep(comm, dtype)
