"""Long groups, late peers, and arguments that change after they were checked."""

import contextlib
import gc
import math
import resource
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from faults.support import gpus, host, mpi, on
from harness.worlds import ON_GPU
from streams.support import (
    alone,
    controls,
    delay,
    held,
    holdable,
    meet,
    standin_only,
    still_pending,
    total,
    warm,
)

import pynccl
from pynccl._streams import pool as pools

MIB = 1 << 20


# Results of a group


@pytest.mark.worlds(sizes=(1,))
@pytest.mark.parametrize("dtype", ["f4", "c8", "i4"])
def test_a_result_that_is_read_inside_its_group_never_shows_earlier_values(comm, dtype):
    for step in range(1, 4):
        with pynccl.group():
            result = comm.all_reduce(np.full(4, step, dtype))
            for use in (pynccl.asarray, np.sum, lambda x: comm.all_reduce([x]), comm.all_reduce):
                with pytest.raises(ValueError, match="before the group is left"):
                    use(result)
            seen = np.array(result)  # NumPy allows no guard here
        assert np.isnan(seen).all() if dtype != "i4" else not seen.any()
        assert result.tolist() == [step] * 4


@alone
def test_after_its_group_a_result_is_a_plain_one(comm):
    with pynccl.group():
        array, scalar = comm.all_reduce(np.ones(3)), comm.all_reduce(2.567)
    assert type(array) is np.ndarray
    assert (round(scalar, 1), math.trunc(scalar), {scalar: 1}[2.567]) == (2.6, 2, 1)


def python_calls(function):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.worlds("host", sizes=(1,))
@pytest.mark.parametrize("shape", ["columns", "views beside a large array", "sends"])
def test_the_work_of_a_group_grows_as_its_length(comm, shape):
    def run(length):
        matrix, large = np.ones((4, length)), np.ones(1 << 16)
        with pynccl.group():
            comm.all_reduce(large, out=large)
            for index, column in enumerate(matrix.T):
                if shape == "columns":
                    comm.all_reduce(column, out=column)
                elif shape == "sends":
                    comm.send(matrix[0, index : index + 1], 0)
                    comm.recv(matrix[1, index : index + 1], 0)
                else:
                    comm.all_reduce(large.view()[:0])
                    comm.all_reduce(matrix[0, index : index + 1])

    run(10)
    assert python_calls(lambda: run(600)) < 15 * python_calls(lambda: run(60))


# Late peers


@standin_only(sizes=(2,))
def test_a_group_longer_than_the_launch_queue_keeps_its_deadline(comm):
    meet(comm)  # so that NCCL has connected for it
    second, flags = comm.split(0), [pynccl.zeros(4, bool) for _ in range(1500)]

    def step():
        with pynccl.group():
            for each in flags:
                second.all_reduce(each, out=each)
        flags[-1].wait()

    step()
    second._state.timeout = 0.5  # only now, because connecting may take longer
    if comm.rank == 0:
        with pytest.raises(pynccl.CommTimeoutError):
            step()
    meet(comm)
    second.abort()


@standin_only(sizes=(1,))
def test_uploads_behind_a_late_call_hold_a_bounded_amount_of_pinned_memory(comm):
    batch, x = np.ones(MIB, "u1"), pynccl.zeros(MIB, "u1")
    warm(comm, x)
    before, most = controls().usage().pinned_bytes, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "BACKLOG_BYTES", 4 * MIB)
        delay(comm.stream, 150)
        for _ in range(30):
            comm.all_reduce(x, out=x)
            x[...] = batch
            most = max(most, controls().usage().pinned_bytes - before)
    assert x.item(0) == 1 and most <= 7 * MIB


@standin_only(sizes=(2,))
def test_the_buffers_of_a_first_call_that_timed_out_are_freed_once_the_peer_comes(comm):
    meet(comm)
    second, x = comm.split(0), pynccl.ones(MIB, "u1").wait()
    allocation = x._buffer.allocation
    if comm.rank == 0:
        second._state.timeout = second._state.engine.timeout = 0.3
        with pytest.raises(pynccl.CommTimeoutError):
            second.all_reduce(x, out=x)
    meet(comm)
    if comm.rank == 1:
        with contextlib.suppress(pynccl.PeerLostError):
            second.all_reduce(x, out=x).wait()
    second.abort()
    del x
    pool = pools.pool_of(comm._state.runtime)
    while not (allocation in pool.dropped() and allocation.free_for(None)):
        gc.collect()
        time.sleep(0.01)


@on(host(2), gpus(), mpi())  # new processes, in which no earlier test's memory is being freed
@pytest.mark.parametrize("name", ["broadcast_object", "all_gather_v"])
def test_a_call_that_had_no_memory_for_its_result_can_be_made_again(job, name):
    comm = job.init()
    x, limits = np.ones(0 if comm.rank else 40 * MIB, "u1"), resource.getrlimit(resource.RLIMIT_AS)
    call = getattr(comm, name)
    call(x[:4096])
    if comm.rank:
        gc.collect()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 20 * MIB, limits[1]))
        try:
            ballast = []
            with contextlib.suppress(MemoryError):  # takes what malloc still has in hand
                while True:
                    ballast.append(np.empty(30 * MIB, "u1"))
            with pytest.raises(MemoryError):
                call(x)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        with pytest.raises(pynccl.Error, match="make that same call again"):
            comm.barrier()
    result = call(x)
    assert (result if name == "broadcast_object" else result[0]).sum() == 40 * MIB
    comm.close()


# Plans that are kept


@standin_only(sizes=(2,))
def test_a_prepared_call_connects_again_after_register_however_many_plans_came_between(comm):
    x, many = pynccl.ones(1024, "f4"), pynccl.empty(1100, "u1")
    prepared = comm.prepare("all_reduce", x, "max", out=x)
    prepared()
    for count in range(1100):
        comm.prepare("all_reduce", many[:count], out=many[:count])
    worker = comm._state.engine._worker
    with comm.register(x), pytest.MonkeyPatch.context() as patch:
        run, jobs = worker.run, []
        patch.setattr(worker, "run", lambda *arguments: (jobs.append(1), run(*arguments)))
        prepared().wait()
        assert jobs == [1]


@alone
@pytest.mark.parametrize("change", ["dtype", "shape", "flags"])
def test_a_prepared_or_recorded_call_refuses_an_array_that_has_changed(comm, change):
    x, out = np.ones(4, "f4"), np.zeros(4, "f4")
    prepared = comm.prepare("all_reduce", x, out=out)
    prepared()
    with pytest.raises(ValueError, match="have changed since"), pynccl.group():
        comm.all_reduce(x, out=out)
        if change == "flags":
            out.flags.writeable = False
        else:
            setattr(x, change, "i4" if change == "dtype" else (2, 2))
    with pytest.raises(ValueError, match="have changed since the call was prepared"):
        prepared()


@alone
def test_arguments_that_are_equal_and_mean_different_things_get_different_plans(comm):
    signs = [np.signbit(comm.all_reduce(1.0, pynccl.premul_sum(each))) for each in (0.0, -0.0)]
    assert signs == [False, True]
    comm.broadcast(1.0, root=0)
    for root in (False, 0.0):
        with pytest.raises(TypeError, match="pass a rank"):
            comm.broadcast(1.0, root=root)


@alone
def test_lists_that_are_nested_without_end_are_refused(comm):
    deep, circular = [1], []
    for _ in range(5000):
        deep = [deep]
    circular.append(circular)
    for value in (deep, circular):
        for use in (comm.all_reduce, pynccl.asarray):
            with pytest.raises(ValueError, match="nested more than 64 deep"):
                use(value)


# Two orderings that nothing else would miss


@pytest.mark.worlds("nccl", sizes=(1,))
def test_memory_that_is_reused_on_its_stream_is_still_in_use_for_the_others(comm):
    shape, result = 777, pynccl.zeros(777, "i4").wait()
    old, source = pynccl.full(shape, 5, "i4").wait(), pynccl.full(shape, 9, "i4").wait()
    address, alive = old._buffer.address, weakref.ref(old)
    with held(pynccl.Stream()) as slow:
        with slow:
            result[...] = old
        del old
        assert alive() is None
        # The pool may hand it out for work on the same stream. That work may then never come.
        with slow, pytest.raises(KeyError), pynccl.group():
            new = comm.all_reduce(source)
            raise KeyError
        assert new._buffer.address == address
        with pynccl.Stream() as quick:
            new.fill(-1)
        assert still_pending(quick.record()._task)
    assert result.tolist() == [5] * shape


@holdable(sizes=(2,))
def test_a_communicator_that_moves_to_another_stream_makes_it_wait(comm):
    """NCCL orders its own kernels, but not pynccl's steps, which here share scratch memory."""
    first, second = (pynccl.full(4, value << comm.rank, "i2") for value in (1, 4))
    warm(comm, first, op="xor")
    scaled = pynccl.full(4, comm.rank + 1.0)
    with pynccl.deterministic():
        warm(comm, scaled, op=pynccl.premul_sum(2))
    with held(pynccl.Stream()) as slow:
        comm.all_reduce(first, "xor", out=first, stream=slow)
        with pynccl.Stream() as quick, pynccl.deterministic():
            comm.all_reduce(scaled, pynccl.premul_sum(2), out=scaled)
            if comm.backend == "nccl" and not ON_GPU:
                with controls().counting() as calls:
                    comm.all_reduce(second, "xor", out=second, stream=pynccl.Stream())
                assert calls["cuStreamWaitEvent"] == 1
        assert still_pending(quick.record()._task)
    assert (first.tolist(), scaled.tolist()) == ([3] * 4, [2 * total(comm)] * 4)
