"""Exchange with libraries on the GPU, and the stream rules of their protocols."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from harness.holds import on_device
from streams.producers import LEGACY, Described, foreign, protocols
from streams.support import (
    controls,
    cuda,
    delay,
    held,
    integer,
    on_gpus,
    peek,
    raw_stream,
    total,
    warm,
)

import pynccl
from pynccl import _glue


@on_gpus(sizes=(2,))
@protocols
def test_a_collective_sees_the_finished_work_of_a_slow_producer(comm, protocol):
    with foreign(protocol, 0) as x:
        for step in range(3):
            controls().hold(x.stream, ms=10)
            x.fill(step + comm.rank + 1)
            result = comm.all_reduce(x)
            assert type(result) is pynccl.Array and result.done()
            assert result.tolist() == [2 * step + total(comm)] * 4


@on_gpus(sizes=(2,))
@protocols
def test_without_a_stream_the_call_returns_when_the_result_is_there(comm, protocol):
    with foreign(protocol, 0) as x:
        for _ in range(3):
            x.fill(comm.rank + 1)
            delay(comm.stream, 10)
            assert comm.all_reduce(x, out=x) is x
            assert x.read() == [total(comm)] * 4


@on_gpus(sizes=(2,))
@protocols
def test_with_a_stream_it_returns_at_once_and_that_stream_has_the_result(comm, protocol):
    with foreign(protocol, 0) as x:
        comm.all_reduce(x)
        for _ in range(3):
            with controls().holding(x.stream):
                x.fill(comm.rank + 1)
                comm.all_reduce(x, out=x, stream=x.stream)
            assert x.read() == [total(comm)] * 4


@on_gpus(sizes=(2,))
def test_the_stream_that_an_interface_names_waits_for_the_call(comm):
    stream = pynccl.Stream()
    with foreign("Described", comm.rank + 1) as x:
        for _ in range(3):
            x.fill(comm.rank + 1)
            delay(stream, 10)
            comm.all_reduce(x, out=x, stream=stream)
            assert x.read() == [total(comm)] * 4


@on_gpus(sizes=(2,))
@protocols
def test_a_group_that_does_not_wait_covers_foreign_arrays(comm, protocol):
    with foreign(protocol, comm.rank + 1) as x:
        comm.all_reduce(x)
        with held(comm.stream):
            with pynccl.group(wait=False) as work:
                comm.all_reduce(x, out=x)
            assert not work.done()
        work.wait()
        assert x.read() == [total(comm)] * 4


@on_gpus(sizes=(1,))
@protocols
def test_a_foreign_array_lives_until_its_work_is_over(comm, protocol):
    stream = pynccl.Stream()
    with foreign(protocol, 5) as lender:
        for _ in range(3):
            x = object.__new__(type(lender))
            x.__dict__, alive = lender.__dict__, weakref.ref(x)
            with held(stream):
                result = comm.all_reduce(x, stream=stream)
                del x
                gc.collect(0)
                pynccl.ones(1).wait()
                assert alive() is not None
            assert result.wait().tolist() == [5] * 4 and alive() is None


@on_gpus(sizes=(1,))
@protocols
def test_an_array_over_foreign_memory_is_no_copy_and_waits_for_its_producer(comm, protocol):
    with foreign(protocol, 0) as theirs:
        controls().hold(theirs.stream, ms=10)
        theirs.fill(3)
        make = pynccl.asarray if protocol == "Described" else pynccl.from_dlpack
        x, mine = make(theirs), pynccl.zeros(4, "i4")
        mine[...] = theirs
        assert x.tolist() == mine.tolist() == [3] * 4
        assert pynccl.zeros_like(theirs).tolist() == [0] * 4
        x[2:].fill(4)
        assert peek(theirs.address, 4, LEGACY).tolist() == [3, 3, 4, 4]


@on_gpus(sizes=(1,))
@protocols
def test_read_only_gpu_memory_is_read_and_never_written(comm, protocol):
    with foreign(protocol, 2, readonly=True) as x:
        for write in (lambda: comm.all_reduce(x, out=x), lambda: pynccl.asarray(x).fill(0)):
            with pytest.raises(ValueError, match="read-only"):
                write()
        assert comm.all_reduce(x).tolist() == [2] * 4
        assert pynccl.asarray(x).__cuda_array_interface__["data"] == (x.address, True)


@on_gpus(sizes=(1,), gpus=2)
@protocols
def test_an_array_on_another_gpu_is_refused_with_both_named(comm, protocol):
    with on_device(1), foreign(protocol, 2) as x, on_device(0):
        with pytest.raises(ValueError, match="on cuda:1, but the work is on cuda:0"):
            comm.all_reduce(x)
        assert pynccl.asarray(x).device == pynccl.Device(1)
        assert comm.all_reduce(pynccl.asarray(x, device=comm.device)).tolist() == [2] * 4


@on_gpus(sizes=(1,))
def test_a_description_that_cannot_be_honoured_is_refused(comm):
    host = np.zeros(4, "i4")
    with foreign("Described", 1) as x:
        for changes, error, words in [
            ({"shape": (2,), "data": (x.address + 1, False)}, ValueError, "aligned"),
            ({"shape": (-1,)}, ValueError, "negative"),
            ({"strides": (16,) * 9}, ValueError, "but strides"),
            ({"data": (host.ctypes.data, False)}, ValueError, "not memory that CUDA knows"),
            ({"mask": x}, TypeError, "mask"),
            ({"typestr": ">i4"}, TypeError, "native"),
            ({"version": 4}, ValueError, "version 4"),
        ]:
            x.changes = changes
            with pytest.raises(error, match=words):
                comm.all_reduce(x)
        x.changes = {"shape": (1, 4), "strides": (400, 4)}
        assert comm.all_reduce(x).tolist() == [[1] * 4]
        x.changes = {"shape": (0, 4), "data": (0, False)}
        assert comm.all_reduce(x).shape == (0, 4)


@on_gpus(sizes=(1,))
def test_a_producer_from_before_streams_is_taken_to_use_the_default_one(comm):
    with foreign("Described", 1) as x:
        x.read()
        x.changes = {"version": 2}
        controls().hold(LEGACY, ms=10)
        cuda("cuMemsetD32Async", x.address, 6, 4, LEGACY)
        assert comm.all_reduce(x).tolist() == [6] * 4


@on_gpus(sizes=(1,))
def test_gpu_memory_is_never_read_as_host_memory(comm):
    x = pynccl.ones(2)
    nameless = type("Nameless", (), {"__dlpack__": staticmethod(x.__dlpack__)})()
    with pytest.raises(ValueError, match="where host data is needed"):
        comm.all_reduce(nameless)


@pytest.mark.worlds("nccl", sizes=(2,))
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_types_are_reduced_through_both_protocols(comm, dtype):
    x = pynccl.asarray([0, 1, 2], getattr(ml_dtypes, dtype, dtype))
    interface = x.__cuda_array_interface__
    assert interface["typestr"] == ("|b1" if dtype == "bool" else f"|V{x.dtype.itemsize}")
    for members in (
        {"__cuda_array_interface__": interface, "dtype": x.dtype},
        {name: staticmethod(getattr(x, name)) for name in ("__dlpack__", "__dlpack_device__")},
    ):
        result = comm.all_reduce(type("Foreign", (), members)())
        assert result.dtype == x.dtype and result.tolist() == (x + x).tolist()


def export(x, way, stream):
    """The address that a consumer gets, and the stream on which it may use it."""
    if way == "interface":
        interface = x.__cuda_array_interface__
        return interface["data"][0], interface["stream"]
    named = {"dlpack": stream, "dlpack on 1": 1, "dlpack on 2": 2, "dlpack on None": None}[way]
    return _glue.import_dlpack(x.__dlpack__(stream=named, max_version=(1, 0)))[1], named or LEGACY


@on_gpus(sizes=(2,))
@pytest.mark.parametrize(
    "way", ["interface", "dlpack", "dlpack on 1", "dlpack on 2", "dlpack on None"]
)
def test_an_export_makes_the_consumers_stream_wait_and_not_the_host(comm, way):
    x = pynccl.full(6, comm.rank + 1, "i4").wait()
    warm(comm, x)
    with raw_stream() as stream:
        with held(comm.stream):
            comm.all_reduce(x, out=x)
            address, stream = export(x[2:], way, stream)
            assert not comm._state.runtime.idle(stream)
        assert peek(address, 4, stream).tolist() == [total(comm)] * 4


@on_gpus(sizes=(2,))
@pytest.mark.parametrize("way", ["interface", "dlpack on None", "dlpack"])
def test_an_exported_array_stays_in_step_with_the_default_stream_or_a_pynccl_one(comm, way):
    x, own = pynccl.zeros(4, "i4"), pynccl.Stream()
    warm(comm, x)
    address, stream = export(x, way, own.__cuda_stream__()[1])
    for value in range(1, 4):
        controls().hold(stream, ms=5)
        cuda("cuMemsetD32Async", address, value, 4, stream)
        delay(comm.stream, 10 * (value % 2))
        comm.all_reduce(x, out=x)
        assert peek(address, 4, stream).tolist() == [2 * value] * 4
    with controls().holding(stream):
        cuda("cuMemsetD32Async", address, 9, 4, stream)
        assert not x.done()
    assert x.tolist() == [9] * 4 and x.wait().done()


@on_gpus(sizes=(1,))
@pytest.mark.parametrize("way", ["interface", "dlpack"])
def test_exported_memory_is_not_reused_under_its_consumer(comm, way):
    x = pynccl.zeros(777, "i4")
    with raw_stream() as stream:
        address, stream = export(x, way, stream)
        with controls().holding(stream):
            cuda("cuMemsetD32Async", address, 9, 777, stream)
            del x
            others = [pynccl.ones(777, "i4").wait() for _ in range(4)]
        cuda("cuStreamSynchronize", stream)
    assert all((other == 1).all() for other in others)


@pytest.mark.worlds("nccl", sizes=(1,))
def test_an_export_describes_the_array(comm):
    x = pynccl.zeros((2, 3), "f4")
    found = x[1:].__cuda_array_interface__
    assert (found["version"], found["shape"], found["typestr"]) == (3, (1, 3), "<f4")
    assert (found["data"], found["strides"]) == ((x._buffer.address + 12, False), None)
    assert x[:0].__cuda_array_interface__["data"] == (0, False)
    assert x.__dlpack_device__() == (2, comm.device.index)
    copied = _glue.import_dlpack(x.__dlpack__(copy=True, max_version=(1, 0)))
    assert copied[1] != x._buffer.address and copied[-1] == 2
    with pytest.raises(ValueError, match="ambiguous"):
        x.__dlpack__(stream=0)


@on_gpus(sizes=(2,))
def test_cuda_core_buffers_and_streams(comm):
    core = pytest.importorskip("cuda.core", exc_type=ImportError)
    from cuda.core.utils import StridedMemoryView

    device = core.Device(comm.device.index)
    device.set_current()
    stream = device.create_stream()
    buffer = device.allocate(8, stream=stream)
    comm.all_reduce(pynccl.zeros(8, "i1")).wait()
    with controls().holding(integer(stream.handle)):
        cuda("cuMemsetD8Async", buffer.handle, comm.rank + 1, 8, stream.handle)
        assert comm.all_reduce(buffer, out=buffer, stream=stream) is buffer
    stream.sync()
    x = pynccl.from_dlpack(buffer)
    assert x._buffer.address == int(buffer.handle) and x.tolist() == [total(comm)] * 8

    ours = pynccl.Stream(priority="high")
    theirs = device.create_stream(ours)
    assert theirs.priority == ours.priority
    delay(comm.stream, 10)
    result = comm.all_reduce(pynccl.ones((2, 3), "i4"))
    view = StridedMemoryView.from_dlpack(result, stream_ptr=integer(theirs.handle))
    assert (view.ptr, view.shape, view.dtype) == (result._buffer.address, (2, 3), np.int32)
    assert peek(view.ptr, 6, theirs.handle).tolist() == [2] * 6
    stream.close()


def warm_foreign(comm, x):
    """Repeat a call on foreign arrays so that NCCL has connected for the next."""
    for _ in range(3):
        comm.all_reduce(x, "max", out=x, stream=x.stream)
    x.read()


@on_gpus(sizes=(2,))
@protocols
def test_a_repeated_call_keeps_foreign_arrays_alive_until_it_is_over(comm, protocol):
    with foreign(protocol, comm.rank + 1) as out:
        warm_foreign(comm, out)
        x = type(out)(out.stream)
        address, alive = x.address, weakref.ref(x)
        with controls().holding(out.stream):
            x.fill(10 + comm.rank)
            assert comm.all_reduce(x, "max", out=out, stream=out.stream) is out
            del x
            gc.collect()
            assert alive() is not None
        assert out.read() == [11] * 4
        comm.barrier()
        assert alive() is None
        cuda("cuMemFree", address)


@on_gpus(sizes=(2,))
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"shape": (2,)}, ValueError, "out has shape"),
        ({"typestr": "<u4"}, TypeError, "out has dtype"),
        ({"strides": (0,)}, ValueError, "overlap one another"),
        ({"readonly": True}, ValueError, "read-only"),
    ],
)
def test_a_repeated_call_still_refuses_a_bad_foreign_out(comm, changes, error, message):
    with foreign("Described", 5) as x:
        warm_foreign(comm, x)
        out = Described(x.stream, readonly="readonly" in changes)
        out.fill(7)
        out.changes = changes
        with pytest.raises(error, match=f"all_reduce on rank {comm.rank}: .*{message}"):
            comm.all_reduce(x, "max", out=out, stream=x.stream)
        assert out.read() == [7] * 4
        cuda("cuMemFree", out.address)
