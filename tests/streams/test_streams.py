"""Streams, events, priority and overlap."""

import threading
import time

import numpy as np
import pytest
from harness.worlds import ON_GPU
from streams.support import (
    alone,
    controls,
    cuda,
    delay,
    eventually,
    handle_of,
    held,
    holdable,
    in_threads,
    raw_stream,
    standin_only,
    total,
    warm,
)

import pynccl
from pynccl._glue import BUDGET, LAUNCH_COST, current_scope

RING = BUDGET // LAUNCH_COST  # the single launches that a queue holds

on_gpu = pytest.mark.worlds("nccl", sizes=(1,))


def driver_priority(stream):
    return cuda("cuStreamGetPriority", handle_of(stream))


@on_gpu
def test_priority_reaches_the_driver_with_its_sign_and_range(comm):
    least, most = cuda("cuCtxGetStreamPriorityRange")
    assert comm.device.priority_range == (least, most) and most < least
    wanted = {"high": most, "low": least, 0: 0, -1: -1, np.int8(-2): -2, -99: most, 2**70: least}
    for priority, expected in wanted.items():
        stream = pynccl.Stream(priority=priority)
        assert stream.priority == driver_priority(stream) == expected
        assert cuda("cuStreamGetFlags", handle_of(stream)) == 1  # apart from the default stream


@on_gpu
@pytest.mark.parametrize("high", [False, True])
def test_high_priority_applies_to_the_stream_of_a_communicator_and_its_children(comm, high):
    with pynccl.init(high_priority=high) as parent, parent.split(0) as child:
        expected = comm.device.priority_range[1] if high else 0
        assert driver_priority(parent.stream) == driver_priority(child.stream) == expected


@pytest.mark.worlds("host", sizes=(1,))
def test_priority_is_accepted_and_means_nothing_on_the_cpu(comm):
    stream = pynccl.Stream(priority="high")
    assert (stream.priority, stream.device.priority_range) == (0, (0, 0))
    assert repr(stream) == "Stream('cpu', priority=0)"
    with pytest.raises(TypeError, match="on the CPU"):
        stream.__cuda_stream__()
    with pytest.raises(TypeError, match=r"pass a pynccl\.Stream"):
        comm.all_reduce(1, stream=0)


@pytest.mark.parametrize(
    ("priority", "error"), [("urgent", ValueError), (0.5, TypeError), (True, TypeError)]
)
def test_a_bad_priority_is_refused(priority, error):
    with pytest.raises(error, match=f"priority is {priority!r}"):
        pynccl.Stream("cpu", priority=priority)


@standin_only(sizes=(1,))
def test_a_call_runs_on_the_named_stream_else_the_current_one_else_the_communicators(comm):
    x, outer, inner = pynccl.ones(4), pynccl.Stream(), pynccl.Stream()

    def used(**options):
        comm.all_reduce(x, out=x, **options)
        return controls().last_nccl_call().stream

    for _ in range(3):
        assert used() == comm.stream._queue.stream
        with outer:
            assert used(stream=inner) == inner._queue.stream
            with pytest.raises(ZeroDivisionError), inner:
                assert used() == inner._queue.stream
                raise ZeroDivisionError
            assert used() == outer._queue.stream
            with pynccl.Stream("cuda:1"), pynccl.Stream("cpu"):  # each device has its own
                assert used() == outer._queue.stream


@holdable(sizes=(1,))
def test_the_current_stream_belongs_to_the_thread(comm):
    inside, leave = threading.Event(), threading.Event()
    x = pynccl.ones(4)
    warm(comm, x)

    def visitor():
        with held(pynccl.Stream()) as stream, stream:
            inside.set()
            leave.wait()

    def resident():
        try:
            with pynccl.Stream() as own:
                inside.wait()
                assert comm.all_reduce(x).tolist() == [1] * 4  # not behind the visitor's hold
                assert current_scope().queues == (own._queue,)
        finally:
            leave.set()

    in_threads(visitor, resident)


@pytest.mark.worlds("host", sizes=(2, 3))
def test_two_communicators_overlap(comm):
    """On a GPU they start in order, so test_two_communicators.py has another form of this."""
    slow, quick = (pynccl.full(64, comm.rank + 1, "f4") for _ in range(2))
    with comm.split(0) as second:
        warm(comm, slow), warm(second, quick)
        if comm.rank == 0:  # the others are inside the first collective, waiting for this rank
            with held(comm.stream):
                comm.all_reduce(slow, out=slow)
                second.all_reduce(quick, out=quick).wait()
                second.barrier()
        else:
            comm.all_reduce(slow, out=slow)
            second.all_reduce(quick, out=quick).wait()
            assert not slow.done()
            second.barrier()
        assert slow.tolist() == quick.tolist() == [total(comm)] * 64


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))
def test_a_collective_goes_on_while_the_caller_is_outside_pynccl(comm):
    x = pynccl.full(1 << 16, comm.rank + 1, "f4")
    warm(comm, x)
    out = np.zeros(x.shape, x.dtype) if comm.device.kind == "cpu" else pynccl.zeros_like(x)
    with held(comm.stream), pynccl.group(wait=False) as work:
        comm.all_reduce(x, out=out)
    if comm.device.kind == "cpu":
        eventually(lambda: (out == total(comm)).all())
    else:
        eventually(lambda: not cuda("cuStreamSynchronize", comm.stream._queue.stream))
        assert work.done()
    work.wait()


WAITS = {
    "numpy": lambda comm, x: x.numpy(),
    "wait": lambda comm, x: x.wait(),
    "stream": lambda comm, x: comm.stream.wait(),
    "blocking call": lambda comm, x: comm.all_reduce(np.ones(4)),
    "barrier": lambda comm, x: comm.barrier(),
    "a full queue": lambda comm, x: [comm.all_reduce(x, out=x) for _ in range(RING + 1)],
}


@holdable(sizes=(1,))
@pytest.mark.parametrize("wait", WAITS)
def test_a_waiting_thread_lets_the_others_run(comm, wait):
    x = pynccl.ones(4)
    warm(comm, x)
    waiter = threading.Thread(target=WAITS[wait], args=(comm, x))
    with held(comm.stream):  # only this thread can end the wait
        comm.all_reduce(x, out=x)
        waiter.start()
        waiter.join(0.03)
        assert waiter.is_alive()
    waiter.join()


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))
def test_a_thread_that_waits_for_a_peer_inside_the_engine_lets_the_others_run(comm):
    with comm.split(0) as second:
        for _ in range(4):  # the first connects
            if comm.rank:
                second.barrier()
                comm.all_reduce(np.ones(5))
            else:
                in_threads(
                    lambda: comm.all_reduce(np.ones(5)),
                    lambda: (time.sleep(0.01), second.barrier()),
                )


@holdable(sizes=(1,))
def test_the_work_in_flight_on_a_stream_is_capped(comm):
    x, queued = pynccl.empty(1 << 12, "f8"), []

    def flood():
        with stream:
            for number in range(2 * RING):
                x.fill(number + 0.1)  # each takes many launches
                queued.append(number)

    with held(pynccl.Stream()) as stream:
        (thread := threading.Thread(target=flood)).start()
        eventually(lambda: stream._queue.load > BUDGET * 0.9)
        thread.join(0.02)
        assert stream._queue.load <= BUDGET and len(queued) < RING // 8
    thread.join()
    assert (x == 2 * RING - 1 + 0.1).all()


@holdable(sizes=(1,))
@pytest.mark.parametrize("by", ["event", "stream"])
def test_wait_for_orders_one_stream_after_another_and_returns_at_once(comm, by):
    first, second = pynccl.Stream(), pynccl.Stream()
    with held(first):
        event = first.record()
        second.wait_for(event if by == "event" else first)
        later = second.record()
        time.sleep(0.01)
        assert not (event.done() or later.done() or first.done() or second.done())
    later.wait()
    assert event.done() and later.done() and first.done() and second.done()


@holdable(sizes=(1,))
def test_every_stream_of_a_group_waits_for_it(comm):
    x, y, other = pynccl.ones(2), pynccl.ones(2), pynccl.Stream()
    with held(comm.stream):
        with pynccl.group():
            comm.all_reduce(x, out=x)
            comm.all_reduce(y, out=y, stream=other)
        assert not other.done()
    other.wait()
    assert x.done() and y.done()


@holdable(sizes=(1,))
def test_timing_events_measure_the_work_between_them(comm):
    stream = pynccl.Stream()
    with held(stream):
        start = pynccl.Event(timing=True).record(stream)
        delay(stream, 20)
        with stream:
            stop = pynccl.Event(timing=True).record()
    assert start.elapsed_ms(stop) >= 19 and stop.elapsed_ms(start) <= -19


@alone
def test_events_say_what_is_missing(comm):
    never = pynccl.Event()
    assert never.done() and never.wait() is None
    comm.stream.wait_for(never)
    with pytest.raises(ValueError, match="no current stream"):
        never.record()
    with pytest.raises(ValueError, match="timing=True"):
        comm.stream.record().elapsed_ms(comm.stream.record())
    with pytest.raises(TypeError, match="pass an Event"):
        never.elapsed_ms(3)


@alone
@pytest.mark.parametrize("method", ["record", "wait", "done"])
def test_a_stream_cannot_be_asked_about_calls_that_a_group_still_holds(comm, method):
    with pynccl.group():
        comm.all_reduce(pynccl.ones(2))
        with pytest.raises(ValueError, match=f"{method}: the open group"):
            getattr(comm.stream, method)()


@standin_only(sizes=(1,))
def test_streams_of_other_devices_are_refused_with_both_named(comm):
    other = pynccl.Stream("cuda:1")
    for stream in (other, handle_of(other)):
        with pytest.raises(ValueError, match=r"cuda:1.*cuda:0"):
            comm.all_reduce(pynccl.ones(2), stream=stream)
    with pytest.raises(ValueError, match=r"cuda:0.*cpu"):
        comm.stream.wait_for(pynccl.Stream("cpu"))
    with held(other):  # but one GPU can wait for another
        (stream := pynccl.Stream()).wait_for(other)
        assert not stream.done()
    stream.wait()


@pytest.mark.worlds("nccl", sizes=(1,))
def test_a_stream_is_not_done_while_another_librarys_work_is_on_it(comm):
    stream = pynccl.Stream()
    with controls().holding(handle_of(stream)):
        assert not stream.done()
    stream.wait()
    assert stream.done()


def foreign_streams(handle):
    from cuda.bindings import driver

    def having(name, value):
        return type("Foreign", (), {name: value})()

    return [
        handle,
        np.uint64(handle),
        driver.CUstream(handle),
        having("__cuda_stream__", lambda self: (0, handle)),
        having("__cuda_stream__", (0, handle)),  # an attribute, in the protocol's first form
        having("cuda_stream", handle),  # PyTorch
        having("ptr", handle),  # CuPy
    ]


@pytest.mark.worlds("nccl", sizes=(2,))
def test_every_spelling_of_a_foreign_stream_is_used(comm):
    with raw_stream() as made:
        for handle in (made, 0, 1, 2):
            for stream in foreign_streams(handle):
                x = pynccl.full(4, comm.rank + 1, "i4")
                assert comm.all_reduce(x, stream=stream).tolist() == [total(comm)] * 4
                if handle != 2 and not ON_GPU:
                    assert controls().last_nccl_call().stream == (handle or 1)
    assert comm.all_reduce(x).tolist() == [total(comm)] * 4  # the stream is gone now


@on_gpu
def test_what_is_no_stream_is_refused(comm):
    future = type("Future", (), {"__cuda_stream__": lambda self: (1, 0)})()
    for stream, error in [("x", TypeError), (True, TypeError), (-1, ValueError)]:
        with pytest.raises(error, match="all_reduce on rank 0: stream is"):
            comm.all_reduce(pynccl.ones(2), stream=stream)
    with pytest.raises(ValueError, match="version 1"):
        comm.all_reduce(pynccl.ones(2), stream=future)
