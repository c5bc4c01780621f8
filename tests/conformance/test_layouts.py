"""Strided, reversed, byte-swapped and other awkward host arrays, as input and as `out`."""

import array
import contextlib

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.layouts import LAYOUTS, assert_nothing_else_touched, lay_out
from conformance.problems import CALLS, FIXED, Problem


def layout_of(comm, first, *, shift=0):
    """Each rank has another one."""
    return LAYOUTS[(LAYOUTS.index(first) + comm.rank + shift) % len(LAYOUTS)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.worlds(sizes=(2,))
def test_every_call_reads_and_writes_the_logical_values(comm, layout):
    for call in CALLS:
        problem = Problem(comm, call, "int32", (4, 3, 2), seed=1)
        x = lay_out(problem.x, layout_of(comm, layout))
        x.flags.writeable = False
        out = lay_out(np.zeros(problem.out_shape, "int32"), layout_of(comm, layout, shift=3))
        result = problem.run(x, out=out)
        problem.check(result)
        assert result is None or result is out
        oracle.assert_same(x, problem.x)
        assert_nothing_else_touched(out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.worlds(sizes=(1, 3))
def test_in_place(comm, layout):
    for call in FIXED:
        problem = Problem(comm, call, "int64", (2, 3))
        x, out = problem.in_place(lambda values: lay_out(values, layout_of(comm, layout)))
        problem.check(problem.run(x, out=out))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.worlds(sizes=(2,))
def test_after_plain_arrays_of_that_shape_have_been_through(comm, layout):
    problem = Problem(comm, "all_reduce", "float64", (3, 4))
    plain = problem.x.copy()
    for _ in range(4):
        problem.check(problem.run(problem.x, out=plain))
    awkward = lay_out(problem.x, layout)
    problem.check(problem.run(awkward))
    problem.check(problem.run(awkward, out=plain))
    awkward[...] = 0
    problem.check(problem.run(problem.x, out=awkward))
    assert_nothing_else_touched(awkward)


@pytest.mark.parametrize("dtype", ["uint16", "bfloat16", "float32", "complex64"])
@pytest.mark.worlds(sizes=(2,))
def test_a_result_keeps_the_byte_order_of_its_input(comm, dtype):
    problem = Problem(comm, "all_reduce", dtype, (5,))
    x = lay_out(problem.x, ["swapped", "plain"][comm.rank])
    result = problem.run(x)
    problem.check(result)
    assert result.dtype == x.dtype


@pytest.mark.worlds(sizes=(2,))
def test_records_whose_fields_differ_in_byte_order(comm):
    dtype = "<i4,>f8" if comm.rank else ">i4,<f8"
    result = comm.all_gather(np.array([(comm.rank + 1, 0.5)], dtype), tiled=True)
    assert result.tolist() == [(1, 0.5), (2, 0.5)]


@pytest.mark.worlds(sizes=(2,))
def test_a_view_of_some_fields_leaves_the_others(comm):
    ones, records = np.ones(3, "i4,i4,i4"), np.zeros(3, "i4,i4,i4")
    for _ in range(4):
        comm.broadcast(ones[["f0", "f2"]], out=records[["f0", "f2"]])
        assert records.tolist() == [(1, 0, 1)] * 3


@pytest.mark.worlds(sizes=(2,))
def test_columns_of_one_matrix(comm):
    matrix = np.array([[0, 0], [1, 1]])
    assert comm.all_gather(matrix[:, 0]).tolist() == [[0, 1], [0, 1]]
    comm.all_reduce(matrix[:, 0], out=matrix[:, 1])
    assert matrix.tolist() == [[0, 0], [1, 2]]


@pytest.mark.worlds(sizes=(2,))
def test_inputs_that_repeat_their_memory(comm):
    repeated = np.broadcast_to(np.arange(3), (2, 3))
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(4), 3)
    for x in (repeated, windows):
        oracle.assert_same(comm.all_reduce(x), 2 * x)


@pytest.mark.worlds(sizes=(2,))
def test_buffers_that_are_not_numpy_arrays(comm):
    out = array.array("i", [0, 0])
    assert comm.all_reduce(array.array("i", [1, 2]), out=out) is out
    assert out.tolist() == [2, 4]
    out = bytearray(3)
    comm.broadcast(memoryview(b"abc"), out=out)
    assert out == b"abc"
    assert comm.all_reduce(range(3)).tolist() == [0, 2, 4]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("layout", ["plain", "reversed"])
def test_every_call_in_one_group_between_sends_and_recvs(comm, layout, wait):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    problems = [
        Problem(comm, call, ["int16", "int32"][seed % 2], (4, 3), seed=seed).tell_counts()
        for seed, call in enumerate(CALLS)
        if call != "send_recv"
    ]
    results, letters = [], []
    with pynccl.group(wait=wait) as work:
        for index, problem in enumerate(problems):
            mine = layout_of(comm, layout, shift=index)
            # A letter has the size of a collective's block, so nothing would notice a mix-up.
            comm.send(lay_out(np.full((4, 3), 100 * comm.rank + index, problem.dtype), mine), right)
            out = lay_out(np.zeros(problem.out_shape, problem.dtype), mine) if index % 3 else None
            results.append(problem.run(lay_out(problem.x, mine), out=out))
            letters.append(comm.recv(lay_out(np.zeros((4, 3), problem.dtype), mine), left))
    work.wait()
    for index, (problem, result, letter) in enumerate(zip(problems, results, letters, strict=True)):
        problem.check(result)
        assert (letter == 100 * left + index).all()
        assert_nothing_else_touched(letter)


READERS = [
    lambda result: result[0],
    lambda result: result + 1,
    lambda result: result.T.sum(),
    lambda result: result.reshape(-1).tolist(),
    lambda result: np.concatenate([result]),
    lambda result: list(result.flat),
    lambda result: str(result),
]


@pytest.mark.worlds(sizes=(2,))
def test_a_numpy_result_cannot_be_read_inside_its_group(comm):
    with pynccl.group(wait=False):
        result = comm.all_reduce(np.arange(3))
        for read in [*READERS, comm.all_reduce]:
            with pytest.raises(ValueError, match="before the group is left"):
                read(result)
    for read in READERS:
        assert np.array_equal(read(result), read(2 * np.arange(3)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.worlds(sizes=(2,))
def test_the_result_of_a_group_that_raised_is_never_read_or_sent(comm, nested):
    with pytest.raises(KeyError), pynccl.group():
        with pynccl.group() if nested else contextlib.nullcontext():
            result = comm.all_reduce(np.arange(3))
        raise KeyError
    for read in [*READERS, comm.all_reduce]:
        with pytest.raises(pynccl.Error, match="the group raised an exception"):
            read(result)
