"""The real numba-cuda. The stand-in GPU cannot run its kernels, so there a memset acts as one."""

import importlib
import os
import warnings

import numpy as np
import pytest
from streams.support import controls, cuda, delay, total

import pynccl

pytestmark = [pytest.mark.deadline(120), pytest.mark.worlds("nccl", sizes=(2,))]
STREAMS = ["none", "default_stream", "legacy_default_stream", "per_thread_default_stream", "stream"]


def import_or_skip(name):
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:  # 0.30.4 uses a name that NumPy 2.5 lacks
        pytest.skip(f"{name} does not import: {error}")


def library(comm):
    numba = import_or_skip("numba.cuda")
    numba.select_device(comm.device.index)
    return numba


def stream_named(numba, name):
    return 0 if name == "none" else getattr(numba, name)()


def fill(x, value):
    for index in range(len(x)):
        x[index] = value


def slow_fill(numba, x, value, stream, kernels={}):  # noqa: B006
    """Fill an array of int32, after the stream has been busy for a while."""
    if "STANDIN_DEVICES" in os.environ:
        address = x.__cuda_array_interface__["data"][0]
        controls().hold(int(stream), ms=20)
        cuda("cuMemsetD32Async", address, value, x.size, int(stream))
        return
    if not kernels:  # compiling and loading it would outlast the hold
        import_or_skip("numba.cuda.np.arrayobj")  # which it loads for its first kernel
        kernels["fill"] = numba.jit("void(int32[::1], int64)")(fill)
    with warnings.catch_warnings(action="ignore"):  # that one thread is too few
        launch = kernels["fill"][1, 1, stream]
    controls().hold(int(stream), ms=50)
    launch(x, value)


@pytest.mark.parametrize("named", [False, True], ids=["blocking", "on its stream"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_collective_sees_the_work_of_a_slow_kernel(comm, name, named):
    numba = library(comm)
    stream = stream_named(numba, name)
    x = numba.device_array(32, "i4", stream=stream)
    for step in range(3):
        slow_fill(numba, x, step + comm.rank, stream)
        assert comm.all_reduce(x, out=x, stream=stream if named else None) is x
        found = x.copy_to_host()
        if name != "none":
            stream.synchronize()
        assert found.tolist() == [2 * step + 1] * 32


def test_a_kernel_on_a_stream_that_the_array_does_not_name_is_waited_for(comm):
    numba = library(comm)
    x, stream = numba.device_array(32, "i4"), numba.stream()
    for step in range(3):
        slow_fill(numba, x, step + comm.rank, stream)
        assert comm.all_reduce(x).tolist() == [2 * step + 1] * 32


@pytest.mark.parametrize("maker", ["managed_array", "mapped_array"])
def test_a_kernel_on_memory_that_numpy_can_read_is_waited_for(comm, maker):
    numba = library(comm)
    x = getattr(numba, maker)(32, "i4")
    for step in range(3):
        slow_fill(numba, x, step + comm.rank, 0)
        assert comm.all_reduce(x).tolist() == [2 * step + 1] * 32


@pytest.mark.parametrize("name", ["none", "default_stream", "stream"])
def test_kernels_and_collectives_take_turns_on_an_array(comm, name):
    numba, ours = library(comm), pynccl.zeros(32, "i4")
    stream = stream_named(numba, name)
    for step in range(3):
        slow_fill(numba, ours, step + comm.rank, stream)
        delay(comm.stream, 10)
        comm.all_reduce(ours, out=ours)
        assert numba.as_cuda_array(ours).copy_to_host().tolist() == [2 * step + 1] * 32


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "complex64", "i4,f4"])
def test_round_trips_make_no_copy(comm, dtype):
    numba, values = library(comm), np.arange(6).reshape(2, 3).astype(dtype)
    theirs = numba.to_device(values)
    x = pynccl.asarray(theirs)
    assert (x.dtype, x.device, x.tolist()) == (values.dtype, comm.device, values.tolist())
    addresses = [each.__cuda_array_interface__["data"] for each in (x, numba.as_cuda_array(x))]
    assert addresses == [theirs.__cuda_array_interface__["data"]] * 2
    assert comm.all_gather(theirs).tolist() == [values.tolist()] * 2


def test_empty_scalar_and_sliced_arrays(comm):
    numba = library(comm)
    assert comm.all_reduce(numba.to_device(np.zeros((0, 3)))).shape == (0, 3)
    assert comm.all_reduce(numba.to_device(np.float32(comm.rank + 1))).item() == total(comm)
    assert comm.all_reduce(numba.to_device(np.arange(6))[2:4]).tolist() == [4, 6]


def test_a_broadcast_array_is_not_taken_for_the_contiguous_one_that_it_claims_to_be(comm):
    x = library(comm).to_device(np.broadcast_to(np.arange(4), (3, 4)))
    assert comm.broadcast(x).tolist() == [[0, 1, 2, 3]] * 3
