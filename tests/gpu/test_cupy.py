"""CuPy on real GPUs. Written from CuPy's source; the stand-in GPU cannot run it."""

import gc

import numpy as np
import pytest

import pynccl

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(180), pytest.mark.worlds("nccl", sizes=(2,))]

SLOW_FILL = """
extern "C" __global__ void slow_fill(float *x, float value) {
    for (long long start = clock64(); clock64() - start < 50000000;) {}
    x[threadIdx.x] = value;
}
"""


def library(comm):
    cupy = pytest.importorskip("cupy", exc_type=ImportError)
    cupy.cuda.Device(comm.device.index).use()
    return cupy


def slow_fill(cupy, x, value):
    """Keeps the current stream busy for some tens of milliseconds first."""
    cupy.RawKernel(SLOW_FILL, "slow_fill")((1,), (x.size,), (x, np.float32(value)))


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float32", "complex64"])
def test_round_trips_make_no_copy(comm, dtype):
    cupy, values = library(comm), np.arange(6).reshape(2, 3).astype(dtype)
    theirs = cupy.asarray(values)
    x = pynccl.from_dlpack(theirs)
    assert (x.dtype, x.device, x.tolist()) == (dtype, comm.device, values.tolist())
    assert cupy.from_dlpack(x).data.ptr == cupy.asarray(x).data.ptr == theirs.data.ptr
    for convert in (cupy.from_dlpack, cupy.asarray):
        assert convert(comm.all_reduce(x)).get().tolist() == (values + values).tolist()
    assert comm.all_reduce(theirs, out=theirs) is theirs
    assert theirs.get().tolist() == (values + values).tolist()


@pytest.mark.parametrize("named", [False, True], ids=["blocking", "on its stream"])
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_collective_sees_the_work_of_a_slow_kernel(comm, named, protocol):
    cupy = library(comm)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = given = cupy.zeros(32, "f4")
        if protocol == "interface":
            members = {"__cuda_array_interface__": x.__cuda_array_interface__}
            given = type("Described", (), members)()
        for step in range(3):
            slow_fill(cupy, x, step + comm.rank)
            comm.all_reduce(given, out=given, stream=stream if named else None)
            assert x.get().tolist() == [2 * step + 1] * 32


def test_kernels_on_the_default_stream_and_collectives_take_turns_on_an_array(comm):
    cupy, ours = library(comm), pynccl.zeros(32, "f4")
    theirs = cupy.from_dlpack(ours)
    for step in range(3):
        slow_fill(cupy, theirs, step + comm.rank)
        comm.all_reduce(ours, out=ours)
        theirs += 1
        assert ours.tolist() == [2 * step + 2] * 32


def test_cupy_can_work_on_a_pynccl_stream(comm):
    cupy, stream = library(comm), pynccl.Stream(priority="high")
    if hasattr(cupy.cuda.Stream, "from_external"):
        wrapped = cupy.cuda.Stream.from_external(stream)
    else:
        wrapped = cupy.cuda.ExternalStream(stream.__cuda_stream__()[1])
    with wrapped, stream:
        ours = pynccl.zeros(32, "f4")
        slow_fill(cupy, cupy.from_dlpack(ours), comm.rank + 1)
        result = comm.all_reduce(ours)
    assert result.tolist() == [3] * 32


@pytest.mark.worlds("nccl", sizes=(1,), gpus=2)
def test_another_gpu_may_be_current(comm):
    cupy = library(comm)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(32, "f4")
        slow_fill(cupy, x, 5)
        with cupy.cuda.Device(1):
            assert comm.all_reduce(x).tolist() == [5] * 32


def test_a_strided_array_is_an_input_and_an_out(comm):
    x = library(comm).arange(6).reshape(2, 3)
    comm.all_reduce(x[:, 0], out=x[::-1, 2])
    assert x.tolist() == [[0, 1, 3 * comm.size], [3, 4, 0]]


def test_a_graph_of_kernels_and_a_collective(comm):
    cupy = library(comm)
    with comm.split(0) as second, cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(32, "f4")

        def step():
            cupy.add(x, np.float32(comm.rank + 1), out=x)
            second.all_reduce(x, out=x, stream=stream)

        step()  # compiles the kernel, and connects
        stream.synchronize()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            step()
        finally:
            graph = stream.end_capture()
        found = [x.get()[0]]
        for _ in range(2):
            graph.launch(stream)
            found.append(x.get()[0])
        del graph  # NCCL cannot free a communicator that a graph uses
        gc.collect()
    assert found == [3, 9, 21]
