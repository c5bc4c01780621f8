"""What CuPy, JAX, Numba and PyTorch really do, acted out by arrays that do only that."""

import pytest
from harness.holds import on_device
from streams.producers import (
    LEGACY,
    Versioned,
    exchange_table,
    foreign,
    protocols,
)
from streams.support import Graph, controls, cuda, on_gpus, peek, raw_stream, standin_only

import pynccl

one_rank = on_gpus(sizes=(1,))


@one_rank
@pytest.mark.parametrize("named", [None, 0])
def test_an_interface_that_names_no_stream_or_0_is_on_the_default_stream(comm, named):
    stream = pynccl.Stream()
    with foreign("Described", 1) as x:
        x.read()
        x.changes = {"stream": named}
        for value, options in enumerate([{}, {"stream": stream}] * 2):
            controls().hold(LEGACY, ms=20)
            cuda("cuMemsetD32Async", x.address, value, 4, LEGACY)
            assert comm.all_reduce(x, **options).tolist() == [value] * 4
        controls().hold(stream.__cuda_stream__()[1], ms=20)
        comm.all_reduce(pynccl.full(4, 9, "i4"), out=x, stream=stream)
        assert peek(x.address, 4, LEGACY).tolist() == [9] * 4


@on_gpus(sizes=(1,), gpus=2)
@protocols
def test_the_producer_is_asked_on_its_own_gpu_whichever_is_current(comm, protocol):
    with foreign(protocol, 0) as x:
        controls().hold(x.stream, ms=20)
        x.fill(5)
        with on_device(1):
            assert comm.all_reduce(x).tolist() == [5] * 4
            assert int(cuda("cuCtxGetDevice")) == 1


class Jax(Versioned):
    at = block_until_ready = None

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != -1, "jaxlib would hand this to the driver"
        return super().__dlpack__(stream=stream)


@one_rank
def test_a_jax_array_is_ready_before_it_is_captured(comm):
    out, stream = pynccl.zeros(4, "i4").wait(), pynccl.Stream()
    with comm.split(0) as second, foreign("Versioned", 0) as x:
        x.__class__ = Jax
        second.all_reduce(x, out=out).wait()
        controls().hold(x.stream, ms=50)
        x.fill(8)
        with Graph(stream) as graph:
            second.all_reduce(x, out=out, stream=stream)
        with graph.replays() as replay:
            replay()
            assert out.tolist() == [8] * 4
        with pytest.raises(ValueError, match="read-only"):
            second.all_reduce(out, out=x)


@one_rank
def test_an_array_that_lies_on_several_devices_is_refused(comm):
    class Sharded:
        def __dlpack_device__(self):
            raise BufferError("only supported for unsharded arrays")

    with pytest.raises(ValueError, match=r"all_reduce on rank 0: .*unsharded"):
        comm.all_reduce(Sharded())


def never_asked(self, **options):
    raise BufferError("it was asked in Python")


@one_rank
@pytest.mark.parametrize(
    ("table", "used"), [("current", True), ("chained", True), ("future", False), ("none", False)]
)
def test_the_table_of_c_functions_is_used_if_its_version_is_known(comm, table, used):
    tables = {"current": exchange_table(1), "future": exchange_table(2), "none": 7}
    tables["chained"] = exchange_table(2, older=tables["current"])
    members = {"__dlpack_c_exchange_api__": tables[table], "__dlpack__": never_asked}
    with foreign("Versioned", 3) as x:
        x.__class__ = kind = type("Tensor", (Versioned,), members)
        if used:
            assert comm.all_reduce(x).tolist() == pynccl.asarray(x).tolist() == [3] * 4
            x.__class__ = type("Subclass", (kind,), {})  # its memory may not be its values
        with pytest.raises(ValueError, match="asked in Python"):
            comm.all_reduce(x)


@one_rank
def test_a_call_on_another_stream_does_not_hold_up_a_dlpack_producer(comm):
    with foreign("Exchanged", 3) as x, raw_stream() as stream:
        comm.all_reduce(x, out=x)
        with controls().holding(stream):
            comm.all_reduce(x, out=x, stream=stream)
            assert x.read() == [3] * 4


@one_rank
@pytest.mark.parametrize("protocol", ["Versioned", "Exchanged"])
def test_a_named_stream_joins_the_capture_of_a_dlpack_producer(comm, protocol):
    out, stream = pynccl.zeros(4, "i4").wait(), pynccl.Stream()
    with comm.split(0) as second, foreign(protocol, 0) as x:
        with Graph(x.stream) as graph:
            x.fill(6)
            second.all_reduce(x, out=out, stream=stream)
            joined = cuda("cuEventCreate", 0)
            cuda("cuEventRecord", joined, stream.__cuda_stream__()[1])
            cuda("cuStreamWaitEvent", x.stream, joined, 0)
        with graph.replays() as replay:
            replay()
            x.read()
        cuda("cuEventDestroy", joined)
        assert out.tolist() == [6] * 4


@standin_only(sizes=(1,))
@pytest.mark.parametrize("nbytes", [3000, 1 << 20])
def test_results_that_are_exported_on_a_side_stream_are_reused(comm, nbytes):
    x = pynccl.ones(nbytes, "u1")
    with raw_stream() as stream, controls().counting() as calls:
        for _ in range(300):
            comm.all_reduce(x).wait().__dlpack__(stream=stream)
    assert calls["cuMemAlloc"] < 40 and calls["cuMemFree"] < 20
    pynccl.empty_cache()


@one_rank
def test_but_not_while_a_consumer_that_has_let_go_reads_them_on_yet_another_stream(comm):
    """JAX names one stream and computes on another, and drops an input once the work is queued."""
    x, seen = pynccl.empty(555, "i4"), pynccl.zeros((40, 555), "i4").wait()
    with raw_stream() as named, raw_stream() as compute:
        controls().hold(compute, ms=200)
        for step, row in enumerate(seen):
            x.fill(step)
            result = comm.all_reduce(x).wait()
            result.__dlpack__(stream=named)
            cuda("cuMemcpyAsync", row._buffer.address, result._buffer.address, x.nbytes, compute)
    assert seen.numpy()[:, 0].tolist() == list(range(40))
    pynccl.empty_cache()
