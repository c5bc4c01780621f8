"""JAX on real GPUs. Written from the source of JAX and XLA; the stand-in GPU cannot run it."""

import ml_dtypes
import numpy as np
import pytest
from streams.support import Graph, delay, warm

import pynccl

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(180), pytest.mark.worlds("nccl", sizes=(2,))]


def library(comm):
    """JAX, and a function that puts values on this rank's GPU."""
    jax = pytest.importorskip("jax", exc_type=ImportError)
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax, lambda values: jax.device_put(values, jax.devices()[comm.device.index])


def slowly(jax):
    """A function that returns its second argument, once the GPU has worked on the first a while."""

    def function(matrix, x):
        for _ in range(16):
            matrix = jax.numpy.tanh(matrix @ matrix)
        return x + (matrix[0, 0] > 2).astype(x.dtype)

    return jax.jit(function)


@pytest.mark.parametrize("name", ["bool", "int16", "float32", "complex64", "bfloat16"])
def test_round_trips_make_no_copy(comm, name):
    jax, put = library(comm)
    values = np.array([[0, 1, 2]], getattr(ml_dtypes, name, name))
    theirs = put(values)
    x = pynccl.from_dlpack(theirs)
    assert (x.dtype, x.device, x.tolist()) == (values.dtype, comm.device, values.tolist())
    assert x._buffer.address == theirs.unsafe_buffer_pointer()
    got = comm.all_reduce(theirs)
    assert (type(got), got.device) == (type(theirs), theirs.device)
    assert np.asarray(got).tolist() == (values + values).tolist()
    result = comm.all_reduce(x)
    back = jax.numpy.from_dlpack(result)
    assert (back.dtype, back.unsafe_buffer_pointer()) == (values.dtype, result._buffer.address)
    assert np.asarray(back).tolist() == (values + values).tolist()
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(values, out=theirs)


@pytest.mark.parametrize("named", [False, True], ids=["blocking", "on a stream"])
def test_a_collective_sees_the_work_of_a_slow_computation(comm, named):
    jax, put = library(comm)
    slow, matrix = slowly(jax), put(np.ones((4096, 4096), "f4"))
    for step in range(3):
        x = slow(matrix, put(np.full(32, step + comm.rank, "f4")))
        result = comm.all_reduce(x, stream=pynccl.Stream() if named else None)
        assert result.tolist() == [2 * step + 1] * 32


def test_a_computation_sees_the_work_of_a_slow_collective(comm):
    jax, _ = library(comm)
    for step in range(3):
        x = pynccl.full(32, step + comm.rank, "f4")
        delay(comm.stream, 50)
        assert (jax.numpy.from_dlpack(comm.all_reduce(x)) + 1).tolist() == [2 * step + 2] * 32


def test_a_result_is_not_reused_while_a_computation_that_has_let_go_of_it_still_runs(comm):
    jax, put = library(comm)
    slow, matrix = slowly(jax), put(np.ones((4096, 4096), "f4"))
    found, addresses = [], set()
    for step in range(60):
        result = comm.all_reduce(pynccl.full(1000, step, "f4")).wait()
        addresses.add(result._buffer.address)
        found.append(slow(matrix, jax.numpy.from_dlpack(result)))
    assert [np.unique(each).tolist() for each in found] == [[2 * step] for step in range(60)]
    assert len(addresses) < 40


def test_an_array_that_is_still_being_computed_can_be_captured(comm):
    jax, put = library(comm)
    slow, matrix = slowly(jax), put(np.ones((4096, 4096), "f4"))
    out, stream, mine = pynccl.zeros(32, "f4").wait(), pynccl.Stream(), put(np.ones(32, "f4"))
    with comm.split(0) as second:
        warm(second, out)
        slow(matrix, mine).block_until_ready()  # compiles it
        x = slow(matrix, mine)
        with Graph(stream) as graph:
            second.all_reduce(x, out=out, stream=stream)
        with graph.replays() as replay:
            replay()
            assert out.tolist() == [2] * 32
