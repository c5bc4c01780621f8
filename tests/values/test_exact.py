"""Floats on 1 to 64 ranks: NaN propagates, errors stay within the bounds, averages stay finite."""

import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import standin
from conformance import oracle
from harness.worlds import ON_GPU
from streams.support import run_script
from values import exact

import pynccl
from pynccl._plans.dtypes import Type
from pynccl._plans.planner import HALF_RANKS, average_can_overflow
from pynccl.algorithms import run, schedule


def sizes(quick, slow):
    return [*quick, *(pytest.param(size, marks=pytest.mark.slow) for size in slow)]


@pytest.mark.worlds(sizes=(1, 3))
def test_all_reduce(comm):
    exact.all_reduces(comm)


@pytest.mark.worlds(sizes=(3,))
@pytest.mark.thorough
def test_every_other_call_that_reduces(comm):
    exact.other_calls(comm)


@pytest.mark.slow
@pytest.mark.worlds("mpi", sizes=(9,))
def test_nine_processes(comm):
    exact.all_reduces(comm)


@pytest.mark.parametrize("size", sizes([2, 9], [5, 8, 17, 33, 64]))
def test_many_ranks_on_the_host(size):
    pynccl.spawn(exact.all_reduces, size, threads=True, backend="host")


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs the stand-in GPU")
@pytest.mark.parametrize(
    ("function", "ranks"),
    [("all_reduces", (2, 5, 6, 7, 8, 9, 10)), ("all_reduces", (24, 64)), ("other_calls", (6, 10))],
    ids=str,
)
@pytest.mark.deadline(180)
def test_many_ranks_on_gpus(function, ranks):
    source = f"""
        import pynccl
        from values import exact

        for size in {ranks}:
            pynccl.spawn(exact.{function}, size, threads=True, backend="nccl")
    """
    run_script(source, standin.environment(devices=max(ranks), delay_us=0))


def schedules(comm):
    tree = schedule("all_reduce", "tree", comm.size)
    for x, op, verify in exact.cases(comm):
        once = x.itemsize == 1 or (x.itemsize == 2 and comm.size > 8)
        verify(run(comm, tree, x, op), rounds_once=once)


@pytest.mark.parametrize("size", sizes([3], [9]))
def test_schedules(size):
    pynccl.spawn(schedules, size, threads=True, backend="host")


def test_a_schedule_shows_what_nccls_own_average_loses():
    def averages(comm):
        ring, one = schedule("all_reduce", "ring", 6), np.ones(1, ml_dtypes.float8_e5m2)
        return [float(run(comm, ring, one, op)[0]) for op in ("avg", pynccl.native("avg"))]

    assert pynccl.spawn(averages, 6, threads=True, backend="host")[0] == [1, 0.875]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", *oracle.COMPLEX])
@pytest.mark.worlds(sizes=(2, 3))
def test_one_overflow_in_a_long_average_leaves_the_other_bits_alone(comm, dtype):
    xs = np.random.default_rng(0).normal(size=(comm.size, 5000)).astype(dtype)
    before = comm.all_reduce(xs[comm.rank], "avg")
    huge = 2.0 ** (ml_dtypes.finfo(dtype).maxexp - 1)
    xs[:, 1500] = before[1500] = huge
    x = xs[comm.rank]
    after = comm.all_reduce(x, "avg", out=x)
    assert abs(complex(after[1500]) / huge - 1) <= float(ml_dtypes.finfo(dtype).eps)
    oracle.assert_same(np.delete(after, 1500), np.delete(before, 1500))


@pytest.mark.slow
@pytest.mark.worlds("standin", sizes=(11,), devices=11)  # 11 shares of the largest add up to inf
def test_the_average_keeps_nccls_bits_where_it_is_halved_against_overflow(comm):
    x = np.random.default_rng(comm.rank).normal(size=1000) * np.logspace(-300, 300, 1000)
    oracle.assert_same(comm.all_reduce(x, "avg"), comm.all_reduce(x, pynccl.native("avg")))
    largest = np.finfo(float).max
    assert comm.all_reduce(np.full(1, largest), pynccl.native("avg")) == np.inf
    assert comm.all_reduce(np.full(1, largest), "avg") == largest


def rounded(x, digits):
    step = Fraction(1, 2**digits)
    while x < step * 2 ** (digits - 1):
        step /= 2
    return round(x / step) * step


@pytest.mark.parametrize(
    "code", [Type.FLOAT16, Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64], ids=repr
)
def test_the_planner_knows_on_how_many_ranks_nccls_average_can_overflow(code):
    """Rounding is monotonic, so the worst input is the largest float, here just below 1."""
    digits = ml_dtypes.finfo(code.dtype).nmant + 1
    for n in (*range(2, HALF_RANKS + 1), 16, 32):
        term = (1 - Fraction(1, 2**digits)) * rounded(Fraction(1, n), digits)
        most = [0, rounded(term, digits)]  # of so many terms, added in any order
        for count in range(2, n + 1):
            sums = [most[part] + most[count - part] for part in range(1, count)]
            most.append(rounded(max(*sums, most[-1] + term), digits))  # a fused multiply-add
        assert average_can_overflow(code, n) == (most[n] >= 1), n


def test_a_native_op_is_a_value():
    for op in ("max", pynccl.premul_sum(0.5)):
        native = pynccl.native(op)
        assert native == pynccl.native(native) == pickle.loads(pickle.dumps(native))
        assert repr(native) == f"native({op!r})" and b"_plans" not in pickle.dumps(native)
    for bad, error in [("xor", ValueError), (np.maximum, TypeError), (np.ones(2), TypeError)]:
        with pytest.raises(error, match="pass 'sum', 'prod'"):
            pynccl.native(bad)


@pytest.mark.worlds(sizes=(2,))
def test_an_op_from_elsewhere_is_refused_with_our_spelling(comm):
    wrong = [(max, "max"), ("mean", "avg"), (np.sum, "sum"), ("SUM", "sum"), (np.mean, "avg")]
    if comm.backend == "mpi":
        from mpi4py import MPI

        wrong += [(MPI.SUM, "sum"), (MPI.MIN, "min")]
    for op, spelling in wrong:
        with pytest.raises((TypeError, ValueError), match=f"; pass op='{spelling}'$"):
            comm.all_reduce(np.ones(2), op)
    with pytest.raises(TypeError, match="convert to a float dtype"):
        comm.all_reduce(np.ones(2, int), pynccl.native("avg"))
    assert comm.all_reduce(np.int8(comm.rank), pynccl.native("max")) == 1


@pytest.mark.parametrize("other", [np.fmax, pynccl.native("max")], ids=str)
@pytest.mark.parametrize("as_tree", [False, True], ids=["array", "tree"])
@pytest.mark.worlds("host", "nccl", sizes=(2,))
def test_ranks_that_treat_nan_differently_are_a_mismatch(comm, other, as_tree):
    x = {"a": np.ones(2, int), "b": np.ones(2)} if as_tree else np.ones(2)
    with pytest.raises(pynccl.MismatchError), comm.split(0) as second:
        second.all_reduce(x, other if comm.rank else "max")
