"""Cached memory and NCCL's own buffers go back, and never by a free that could deadlock."""

import math
import threading
from unittest import mock

import pytest
from streams.support import (
    Graph,
    controls,
    delay,
    eventually,
    in_threads,
    standin_only,
    total,
    warm,
)

import pynccl
from pynccl._streams import cache

MIB = 1 << 20

on_one = pytest.mark.worlds("nccl", sizes=(1,))


def is_allocated(address):
    from cuda.bindings import driver

    return not driver.cuMemGetAddressRange(address)[0]


def dropped(nbytes, device=None):
    """The address of memory that is now in the cache."""
    return pynccl.empty(nbytes, "u1", device=device)._buffer.address


def small_limit():
    """The cache holds 32 MiB, and has not been trimmed lately."""
    return mock.patch.multiple(cache, CACHE_BYTES=32 * MIB, _last_trim=-math.inf)


@on_one
def test_a_large_array_goes_back_while_calls_go_on(comm):
    x = pynccl.ones(4)
    warm(comm, x)
    comm.all_reduce(x, out=x).wait()
    with small_limit():
        address = dropped(64 * MIB)
        assert is_allocated(address)
        comm.all_reduce(x, out=x).wait()
        assert not is_allocated(address)


@on_one
def test_it_goes_back_later_if_the_gpu_is_busy_at_first(comm):
    x = pynccl.ones(4).wait()
    warm(comm, x)
    with small_limit():
        with controls().holding(comm.stream.__cuda_stream__()[1]):
            comm.all_reduce(x, out=x)
            address = dropped(64 * MIB)
            comm.all_reduce(x, out=x)
        assert is_allocated(address)
        for _ in range(32):
            comm.all_reduce(x.wait(), out=x)
        assert not is_allocated(address)


@standin_only(sizes=(1,))
def test_a_loop_over_large_arrays_does_not_free_them_in_each_turn(comm):
    x = pynccl.ones(4)
    with small_limit(), mock.patch.object(cache, "PAUSE_SECONDS", 60), controls().counting() as n:
        for _ in range(5):
            dropped(64 * MIB)
            comm.all_reduce(x.wait(), out=x)
    assert n["cuMemAlloc"] <= 2
    pynccl.empty_cache()


@standin_only(sizes=(1,))
def test_empty_cache_waits_and_frees_all_that_was_dropped(comm):
    kept = pynccl.asarray([1.5, 2.5])
    pynccl.empty_cache()
    before = controls().usage()
    delay(comm.stream, 20)
    assert comm.all_reduce(pynccl.ones(5000)).shape == (5000,)
    assert pynccl.arange(3000).numpy()[-1] == 2999
    assert controls().usage().pinned_bytes > before.pinned_bytes
    pynccl.empty_cache()
    assert controls().usage()[:4] == before[:4] and kept.tolist() == [1.5, 2.5]


@pytest.mark.worlds(sizes=(1,))
def test_empty_cache_works_on_every_backend(comm):
    x = comm.all_reduce(pynccl.ones(3))
    assert pynccl.empty_cache() is None and x.tolist() == [1] * 3


@standin_only(sizes=(1,))
def test_a_thread_rank_frees_nothing_while_another_gpu_waits_for_it(comm):
    comms, launched = pynccl.init_all([0, 1], timeout=20), threading.Event()
    arrays = [pynccl.ones(4, device=each.device) for each in comms]

    def work(rank):
        mine, x = comms[rank], arrays[rank]
        mine.all_reduce(x, out=x).wait()
        if rank == 0:
            launched.wait()
            with controls().counting() as calls:
                dropped(64 * MIB, mine.device)
                pynccl.empty_cache()
            assert calls["cuMemFree"] == 0
        mine.all_reduce(x, out=x)
        launched.set()
        if rank == 1:
            done.wait()
        done.set()
        return x.tolist()

    done = threading.Event()
    with small_limit(), comms[0], comms[1]:
        assert in_threads(lambda: work(0), lambda: work(1)) == [[4] * 4] * 2


@standin_only(sizes=(1,))
def test_no_launch_begins_while_another_thread_frees(comm):
    from standin import Fault

    x = pynccl.ones(4)
    for _ in range(2):
        comm.all_reduce(x, out=x).wait()
    dropped(12345)
    controls().plan(Fault("cuMemFree", stall_ms=None))
    freer = threading.Thread(target=pynccl.empty_cache)
    freer.start()
    eventually(controls().stalled_threads)
    ended = []
    threading.Timer(0.1, lambda: (ended.append(True), controls().clear_faults())).start()
    comm.all_reduce(x, out=x)
    assert ended
    freer.join()


# Suspending


@pytest.mark.worlds(sizes=(2,))
def test_calls_work_after_a_suspension_and_are_refused_inside(comm):
    x = pynccl.full(4, comm.rank + 1)
    prepared, pending = comm.prepare("all_reduce", x, out=pynccl.empty_like(x)), comm.all_reduce(x)
    with comm.suspended():
        assert pending.done() and (x.copy() == comm.rank + 1).all()
        for call in (
            prepared,
            comm.barrier,
            lambda: comm.all_reduce(x),
            lambda: comm.all_gather_v([1]),
            lambda: comm.broadcast_object(1),
            lambda: comm.split(0),
            lambda: comm.shrink([1 - comm.rank]),
            lambda: comm.register(x),
            comm.suspended().__enter__,
        ):
            with pytest.raises(ValueError, match=f"on rank {comm.rank}: .* is suspended"):
                call()
    assert (prepared() == total(comm)).all()


@pytest.mark.worlds(sizes=(2,))
def test_an_exception_resumes_and_a_close_does_not(comm):
    with pytest.raises(KeyError), comm.suspended():
        raise KeyError
    with pytest.raises(ValueError, match="group"), pynccl.group(), comm.suspended():
        pass
    with comm.split(0) as second, second.suspended():
        second.close()
    assert comm.all_reduce(1) == 2


@pytest.mark.worlds("host", "nccl", sizes=(2,))
def test_ctrl_c_inside_a_suspension_fails_the_communicator(comm):
    with comm.split(0) as second:
        with pytest.raises(KeyboardInterrupt), second.suspended():
            comm.barrier()
            raise KeyboardInterrupt
        with pytest.raises(pynccl.Error, match="interrupted"):
            second.barrier()


@standin_only(sizes=(2,))
@pytest.mark.parametrize("blocking", [1, 0])
def test_nccl_gives_its_buffers_back_for_the_block(comm, blocking):
    with pynccl.init(config={"blocking": blocking}) as other:
        before = controls().usage().suspended_communicators
        with other.suspended():
            assert controls().usage().suspended_communicators == before + 1
        assert controls().usage().suspended_communicators == before
        assert other.all_reduce(1) == 2


@standin_only(sizes=(2,))
def test_communicators_that_share_resources_cannot_be_suspended(comm):
    with pynccl.init(config={"splitShare": 1}) as parent, parent.split(0) as child:
        for each in (parent, child):
            with pytest.raises(ValueError, match="splitShare"), each.suspended():
                pass
            assert each.all_reduce(1) == 2


@pytest.mark.worlds("nccl", sizes=(2,), nccl_version=22105)
def test_an_old_nccl_says_which_version_can_suspend(comm):
    with pytest.raises(pynccl.Error, match=r"2\.29\.7"), comm.suspended():
        pass
    assert comm.all_reduce(1) == 2


@standin_only(sizes=(2,))
def test_a_destroyed_graphs_memory_is_held_until_nccl_has_dropped_its_registration(comm):
    def allocations():
        pynccl.empty_cache()
        return controls().usage().device_allocations

    with comm.split(0) as own:
        stream, small, nothing = pynccl.Stream(), pynccl.ones(1).wait(), pynccl.ones(0)
        x = pynccl.empty(1 << 20, "u1", registrable=True)
        with Graph(stream) as graph:
            own.send(x, 0, stream=stream) if own.rank else own.recv(x, 1, stream=stream)
        with graph.replays() as replay:
            replay()
            stream.wait()
        before = allocations()
        del x
        eventually(lambda: not own._state.engine.has_graphs())
        for _ in range(20):  # NCCL does not count these
            own.all_reduce(nothing, out=nothing)
        for _ in range(11):
            assert allocations() == before
            own.all_reduce(small, out=small).wait()
        own.all_reduce(small, out=small).wait()
        assert allocations() == before - 1
