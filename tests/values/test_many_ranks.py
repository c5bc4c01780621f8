"""Why bool is not simply summed as uint8."""

import numpy as np
import pytest

import pynccl


def sums(comm):
    truth = comm.all_reduce(np.ones(3, bool))
    assert truth.dtype == bool
    return truth.view(np.uint8).tolist(), comm.all_reduce(np.ones(3, np.uint8)).tolist()


@pytest.mark.parametrize(("size", "wrapped"), [(256, 0), (300, 44)])
@pytest.mark.thorough
def test_a_bool_sum_stays_true_where_a_uint8_sum_wraps(size, wrapped):
    results = pynccl.spawn(sums, size, threads=True, backend="host")
    assert results == [([1] * 3, [wrapped] * 3)] * size
