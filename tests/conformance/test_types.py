"""Every dtype with every op, and the faults of other libraries that concern values."""

import ml_dtypes
import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.problems import MOVING, Problem

RECORD = np.dtype([("id", "i2"), ("position", "f8", (3,)), ("tag", "S3")])
MOVABLE = ["bool", "int16", "float8_e5m2", "complex128", "longdouble", "M8[ns]", "U3", "V5", RECORD]


@pytest.mark.parametrize("dtype", oracle.REDUCIBLE)
@pytest.mark.worlds(sizes=(1, 2, 3))
def test_every_op(comm, dtype):
    for seed, op in enumerate(oracle.ops_of(dtype)):
        problem = Problem(comm, "all_reduce", dtype, (259,), op, seed=seed)
        problem.check(problem.run(problem.x))


@pytest.mark.parametrize("dtype", oracle.REDUCIBLE)
@pytest.mark.worlds(sizes=(2,))
def test_an_exclusive_scan_gives_rank_0_the_identity(comm, dtype):
    for op in oracle.ops_of(dtype):
        if op != "avg":
            problem = Problem(comm, "scan-exclusive", dtype, (5,), op)
            problem.check(problem.run(problem.x))


@pytest.mark.parametrize("dtype", MOVABLE, ids=str)
@pytest.mark.worlds(sizes=(3,))
def test_any_plain_dtype_is_moved_byte_for_byte(comm, dtype):
    for call in MOVING:
        problem = Problem(comm, call, dtype, (3, 2), seed=1)
        problem.check(problem.run(problem.x))


@pytest.mark.parametrize("dtype", [np.dtype([]), np.dtype("S0")], ids=str)
@pytest.mark.worlds(sizes=(2,))
def test_elements_of_no_bytes(comm, dtype):
    for _ in range(4):
        result = comm.all_gather(np.ndarray(3, dtype))
        assert (result.shape, result.dtype) == ((2, 3), dtype)


@pytest.mark.worlds(sizes=(2,), options={"check": True})
def test_equal_record_dtypes_match_however_they_were_made(comm):
    aligned = np.dtype("i1,i4", align=True)
    spelled = {"names": ["f0", "f1"], "formats": ["i1", "i4"], "offsets": [0, 4]}
    x = np.ones(2, aligned).view(np.recarray) if comm.rank else np.ones(2, spelled)
    assert comm.all_gather(x).tolist() == [[(1, 1)] * 2] * 2


@pytest.mark.worlds(sizes=(2,))
def test_ufuncs_mean_what_numpy_means(comm):
    integers = [np.add, np.multiply, np.fmax, np.fmin, np.maximum, np.minimum]
    integers += [np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    logical = [np.logical_and, np.logical_or, np.logical_xor]
    numbers = np.array([[3, -6, 0, 0], [5, 0, 7, 0]])
    for xs, ufuncs in ((numbers, integers), (numbers != 0, integers + logical)):
        for ufunc in ufuncs:
            oracle.assert_same(comm.all_reduce(xs[comm.rank], ufunc), ufunc(*xs))


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.worlds(sizes=(2,))
def test_both_rules_for_nan(comm, dtype):
    nan = np.nan
    x = np.array([[nan, 1, nan, 1], [2, nan, nan, 2]][comm.rank], dtype)
    for ops, expected in [
        ([np.fmax, pynccl.native("max")], [2, 1, nan, 2]),
        ([np.fmin, pynccl.native("min")], [2, 1, nan, 1]),
        (["max", np.maximum], [nan, nan, nan, 2]),
        (["min", np.minimum], [nan, nan, nan, 1]),
    ]:
        for op in ops:
            oracle.assert_same(comm.all_reduce(x, op), np.array(expected, dtype))


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "and", "or", "xor"])
@pytest.mark.worlds(sizes=(1, 2))
def test_any_byte_but_zero_is_true_and_results_are_0_or_1(comm, op):
    raw = np.array([[0, 0, 2, 128, 1, 255], [0, 4, 0, 128, 2, 255]], np.uint8)[: comm.size]
    expected = oracle.UFUNCS[op].reduce(raw != 0, dtype=bool).view(np.uint8)
    for _ in range(4):
        oracle.assert_same(comm.all_reduce(raw[comm.rank].view(bool), op).view(np.uint8), expected)


@pytest.mark.parametrize("dtype", oracle.INTEGERS)
@pytest.mark.worlds(sizes=(2,))
def test_or_of_3_and_1_is_3(comm, dtype):
    assert comm.all_reduce(np.array([3, 1], dtype)[comm.rank], "or") == 3


@pytest.mark.parametrize("dtype", oracle.INTEGERS)
@pytest.mark.worlds(sizes=(2,))
def test_integer_sums_wrap_at_every_length(comm, dtype):
    """For uint8 that is 200 + 200 = 144, where Open MPI's vector code gives 255."""
    value = np.iinfo(dtype).max - 55
    for length in (4, 256):
        x = np.full(length, value, dtype)
        oracle.assert_same(comm.all_reduce(x), x + x)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.worlds(sizes=(2,))
def test_premul_sum_scales_each_rank_by_its_own_factor(comm, dtype):
    x = np.full(3, comm.rank + 1, dtype)
    for scales, expected in [([0.5, 0.5], 1.5), ([2, ml_dtypes.bfloat16(0.5)], 3)] * 3:
        result = comm.all_reduce(x, pynccl.premul_sum(scales[comm.rank]))
        oracle.assert_same(result, np.full(3, expected, dtype))


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.worlds(sizes=(1,))
def test_on_one_rank_avg_and_premul_sum_reach_the_last_element(comm, dtype):
    for length in (1, 17, 16_385, 131_075):
        x = (np.arange(length) % 3 + 1).astype(dtype)
        oracle.assert_same(comm.all_reduce(x, "avg"), x)
        oracle.assert_same(comm.all_reduce(x, pynccl.premul_sum(2)), x + x)


@pytest.mark.worlds(sizes=(2,))
def test_the_average_of_integers_is_refused(comm):
    with pytest.raises(TypeError, match="convert to a float dtype"):
        comm.all_reduce(np.int64(comm.rank + 1), "avg")


@pytest.mark.parametrize("dtype", oracle.COMPLEX)
def test_a_complex_all_to_all_twice_gives_the_input(comm, dtype):
    x = (np.arange(comm.size * 3) + 1j * comm.rank).astype(dtype)
    oracle.assert_same(comm.all_to_all(comm.all_to_all(x)), x)


@pytest.mark.worlds(sizes=(2,))
def test_a_sender_may_drop_its_array_at_once(comm):
    if comm.rank == 0:
        for value in range(4):
            comm.send(pynccl.full(1000, value), 1)
            pynccl.full(1000, -1)
    else:
        for value in range(4):
            assert (comm.recv(np.empty(1000, int), 0) == value).all()
