"""Deterministic mode gives the bits of the fold in rank order, however the work is cut."""

import contextlib
import threading

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.problems import REDUCING, Problem


def ill_conditioned(comm, dtype, length):
    """Every rank's terms, of which the sum depends on the order. Also returns that sum."""
    random = np.random.default_rng(length)
    span = 7 if dtype == "float16" else 30
    shape = (comm.size, length)
    xs = (random.normal(size=shape) * 2.0 ** random.integers(-2 * span, span, shape)).astype(dtype)
    xs[-1, ::2] = -xs[0, ::2]
    expected = oracle.fold(list(xs), "sum")
    assert expected.tobytes() != oracle.fold(list(np.roll(xs, 1, axis=0)), "sum").tobytes()
    return xs[comm.rank], expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.worlds(sizes=(3, 4), options={"deterministic": True})
def test_the_bits_are_the_same_whole_or_in_buckets_grouped_or_not(comm, dtype):
    x, expected = ill_conditioned(comm, dtype, 30_011)
    oracle.assert_same(comm.all_reduce(x), expected)
    for grouping in (contextlib.nullcontext, pynccl.group):
        with grouping():
            buckets = [comm.all_reduce(part) for part in np.split(x, [1, 8, 1000, 1000, 13_000])]
        oracle.assert_same(np.concatenate(buckets), expected)


@pytest.mark.worlds(sizes=(4,), options={"deterministic": True})
def test_every_reducing_call_gives_those_bits(comm):
    x, expected = ill_conditioned(comm, "float32", 4000)
    n, rank = comm.size, comm.rank
    oracle.assert_same(comm.all_gather(comm.reduce_scatter(x, tiled=True), tiled=True), expected)
    oracle.assert_same(comm.all_gather_v(comm.reduce_scatter_v(x, [1, 0, 3000, 999]))[0], expected)
    oracle.assert_same(comm.all_reduce(x, "avg"), expected / np.float32(n))
    on_last_rank = comm.reduce(x, root=n - 1), comm.scan(x)
    for result in on_last_rank if rank == n - 1 else ():
        oracle.assert_same(result, expected)


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX)
@pytest.mark.worlds(sizes=(3,), options={"deterministic": True})
def test_every_op_on_extreme_values(comm, dtype):
    for seed, op in enumerate(oracle.ops_of(dtype)):
        for call in ("all_reduce", REDUCING[seed % 4 + 1]):
            problem = Problem(comm, call, dtype, (515,), op, seed=seed, ordered=True)
            problem.check(problem.run(problem.x))


@pytest.mark.worlds(sizes=(3,), options={"deterministic": True})
def test_narrow_floats_round_once(comm):
    x = np.array([2048, 1, 1], "float16")[comm.rank]  # 2048 + 1 is 2048 as a float16
    assert comm.all_reduce(x) == 2050
    assert comm.all_reduce(np.float16(60_000), "avg") == 60_000


@pytest.mark.parametrize("kind", [np.array, pynccl.asarray], ids=["numpy", "Array"])
@pytest.mark.worlds(sizes=(4,))
def test_a_block_switches_it_on_for_a_call_that_has_often_run_without(comm, kind):
    values, expected = ill_conditioned(comm, "float32", 1001)
    x, out = kind(values), kind(values)
    prepared = comm.prepare("all_reduce", x, out=out)
    for _ in range(4):
        comm.all_reduce(x, out=out)
    with pynccl.deterministic():
        for _ in range(4):
            oracle.assert_same(comm.all_reduce(x, out=out), expected)
            oracle.assert_same(prepared(), expected)


def is_native(comm):
    import standin

    x = pynccl.ones(5, "float32")
    with standin.Controls().counting() as calls:
        comm.all_reduce(x, out=x)
    return calls["ncclAllReduce"] == 1


@pytest.mark.worlds("standin", sizes=(2,), options={"deterministic": True})
def test_a_block_switches_it_off_for_a_while_and_an_exception_restores_it(comm):
    assert not is_native(comm)
    with pytest.raises(KeyError), pynccl.deterministic(False):
        assert all(is_native(comm) for _ in range(4))
        with pynccl.deterministic():
            assert not is_native(comm)
        assert is_native(comm)
        raise KeyError
    assert not any(is_native(comm) for _ in range(4))


@pytest.mark.worlds("standin", sizes=(2,))
def test_a_block_holds_for_its_own_thread_only(comm):
    found = []
    with pynccl.deterministic():
        assert not is_native(comm)
        thread = threading.Thread(target=lambda: found.append(is_native(comm)))
        thread.start()
        thread.join()
    assert found == [True]


@pytest.mark.worlds("standin", sizes=(2,))
def test_the_environment_sets_it_unless_init_does(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYNCCL_DETERMINISTIC", "1")
        with pynccl.init() as other:
            assert not is_native(other)
        with pynccl.init(deterministic=False) as other:
            assert is_native(other)
