"""Memory, streams and events are given back, but never early."""

import gc
import os
import sys
import weakref

import numpy as np
import pytest
from harness.worlds import ON_GPU, Place
from streams.support import (
    alone,
    controls,
    delay,
    eventually,
    held,
    holdable,
    in_threads,
    run_script,
    standin_only,
    warm,
)

import pynccl
from pynccl._streams import pool as pools

MIB = 1 << 20


def footprint(comm):
    """Python's objects, resident bytes, and the GPU's bytes and events."""
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    gpu = controls().usage() if comm.backend == "nccl" and not ON_GPU else None
    on_gpu = (gpu.device_bytes + gpu.pinned_bytes, gpu.events) if gpu else (0, 0)
    return np.array([sys.getallocatedblocks(), resident, *on_gpu])


class Lender:
    """Another library's view of an Array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unwaited_call(comm, kind):
    x, values, streams = pynccl.ones(256), np.ones(256), [pynccl.Stream(), pynccl.Stream()]

    def on_numpy(number):
        with pynccl.group(wait=False):
            comm.all_reduce(values)

    return {
        "in place": lambda number: comm.all_reduce(x, "max", out=x),
        "new results": lambda number: comm.all_reduce(x),
        "two streams": lambda number: comm.all_reduce(x, stream=streams[number % 2]),
        "ordered": lambda number: comm.reduce(x, "max", out=x),
        "numpy": on_numpy,
        "foreign": lambda number: comm.all_reduce(Lender(x), stream=streams[0]),
    }[kind]


def assert_flat(comm, kind, count):
    call = unwaited_call(comm, kind)
    for number in range(1100):  # fills the rings of events and of history
        call(number)
    comm.barrier()
    before = footprint(comm)
    for number in range(count):
        call(number)
    growth = footprint(comm) - before  # with the last calls still in flight
    comm.barrier()
    comm.stream.wait()
    assert (growth < [30_000, 24 * MIB, 2 * MIB, 600]).all(), growth
    objects = (footprint(comm) - before)[0]
    assert objects < min(count // 2, 2000), objects


@holdable(sizes=(1,))
@pytest.mark.parametrize("kind", ["in place", "new results", "two streams", "numpy"])
def test_memory_stays_flat_over_calls_that_nobody_waits_for(comm, kind):
    assert_flat(comm, kind, 1500)


@pytest.mark.slow
@pytest.mark.deadline(240)
@pytest.mark.worlds("host", "nccl", sizes=(1,), delay_us=0)
@pytest.mark.parametrize(
    ("kind", "count"),
    [("in place", 1_000_000), ("new results", 50_000), ("ordered", 10_000), ("foreign", 10_000)],
)
def test_memory_stays_flat_over_a_million_calls(comm, kind, count):
    assert_flat(comm, kind, count)


@pytest.mark.worlds("host", sizes=(1,))
def test_allocating_lets_the_streams_catch_up_when_much_is_held(comm):
    x, pool, most = pynccl.ones(MIB, "u1"), pools.pool_of(comm._state.runtime), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "BACKLOG_BYTES", 4 * MIB)
        delay(comm.stream, 40)
        for _ in range(30):
            comm.all_reduce(x)
            most = max(most, sum(each.size for each in pool.dropped()))
    assert most <= 6 * MIB


@standin_only(sizes=(1,))
def test_dropping_an_array_calls_no_cuda_and_a_steady_loop_allocates_nothing(comm):
    x = pynccl.ones(1000)
    comm.all_reduce(x).wait()
    with held(comm.stream), controls().counting() as calls:
        for _ in range(20):
            comm.all_reduce(x)
    assert calls["cuMemAlloc"] == calls["cuMemFree"] == 0
    with controls().counting() as calls:
        del x
    assert not calls


@standin_only(sizes=(1,))
def test_host_data_is_staged_through_pinned_memory(comm):
    before = controls().usage().pageable_copies
    assert comm.all_reduce(pynccl.asarray([1.5, 2.5]).numpy()).tolist() == [1.5, 2.5]
    assert controls().usage().pageable_copies == before


@alone
def test_a_view_keeps_the_memory_and_not_the_array(comm):
    x = pynccl.arange(1000)
    view, alive = x[10:12], weakref.ref(x)
    del x
    pynccl.zeros(1000, int).wait()
    assert alive() is None and view.tolist() == [10, 11]


@pytest.mark.worlds("host", "standin", sizes=(1,))
def test_streams_and_events_are_given_back(comm):
    def count():
        gc.collect()
        pynccl.Stream()  # destroys those that were dropped
        if comm.backend == "nccl":
            return controls().usage().streams + controls().usage().events
        return len(os.listdir("/proc/self/task"))

    x, kept = pynccl.ones(4).wait(), []
    comm.stream.wait()
    before = count()
    for _ in range(40):
        with pynccl.Stream():
            x.fill(2)
            kept.append(x.copy().wait())
            pynccl.Event(timing=True).record().wait()
        in_threads(lambda: x.copy().wait())
    with comm.split(0) as second:
        for _ in range(40):
            second.all_reduce(x, out=x, stream=pynccl.Stream())
    member = weakref.ref(second._state)
    del second
    x.wait()
    eventually(lambda: count() < before + 30)
    assert member() is None


@pytest.mark.worlds("nccl", sizes=(1,), memory=64 * MIB)
def test_running_out_of_memory_empties_the_cache_and_then_says_so(comm):
    x = pynccl.ones(4)
    warm(comm, x)
    for size in (40, 30, 50):  # each fits only once the last, which is still in use, is freed
        big = pynccl.empty(size * MIB, "u1")
        delay(comm.stream, 10)
        comm.all_reduce(x, out=big[:32].view("f8"))
        cycle = [big]
        cycle.append(cycle)
        del big, cycle
    kept = pynccl.empty(40 * MIB, "u1")
    for registrable in (False, True):
        with pytest.raises(pynccl.CudaError, match=r"out of memory.*cuda:0") as caught:
            pynccl.empty(40 * MIB, "u1", registrable=registrable)
        assert caught.value.code == 2
    with pytest.raises(pynccl.CudaError, match="out of memory"):
        comm.all_reduce(kept)
    assert comm.all_reduce(x).tolist() == [1] * 4  # nothing was sent, so it is still usable


@pytest.mark.parametrize("nbytes", [1, 512, 513, 5000, MIB, MIB + 1, 3 << 30])
def test_a_size_class_wastes_at_most_an_eighth(nbytes):
    assert nbytes <= pools.size_class(nbytes) <= max(nbytes + 511, nbytes * 9 / 8)


@pytest.mark.skipif(ON_GPU, reason="counts the stand-in's allocations")
def test_closing_the_last_communicator_returns_the_cache_and_a_fork_frees_nothing():
    script = """
        import os, warnings, pynccl, standin
        gpu = standin.Controls()
        with pynccl.init() as comm:
            x = comm.all_reduce(pynccl.ones(1000))
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                try:
                    x.numpy()
                except pynccl.Error as error:
                    del x
                    os._exit("forked from" not in str(error))
                os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
            assert x.numpy().sum() == 1000
            del x
        assert gpu.usage().device_bytes == gpu.usage().pinned_bytes == 0, gpu.usage()
        assert gpu.take_violations() == []
    """
    run_script(script, Place("standin", 1).environment())
