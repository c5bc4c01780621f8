"""A call that has run before can still block inside NCCL. A late peer must not cost it Ctrl-C."""

import contextlib
import os
import signal
import time
from unittest import mock

import pytest
from faults.support import gpus, on, raises_within, signal_soon
from streams.support import Graph, cuda, delay, eventually, standin_only

import pynccl
from pynccl._devices.device import set_default_device
from pynccl._engines.worker import Worker

on_two = pytest.mark.worlds("nccl", sizes=(2,))


class InterruptionError(Exception):
    pass


def interrupt(call, seconds):
    """Make the call again and again, until a signal handler raises."""

    def handler(number, frame):
        raise InterruptionError

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(InterruptionError):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while True:
                call()
    finally:
        signal.signal(signal.SIGALRM, before)


def assert_interruptible(comm, second, call, seconds=0.15):
    """Rank 1 comes to the call on `second` only after rank 0 has got out of its own."""
    member = second._state
    with pynccl.init(backend="host") as beside:  # its calls cannot queue behind NCCL's
        set_default_device(comm.device)
        if comm.rank == 0:
            interrupt(call, seconds)
        # If a worker of rank 0 is still inside NCCL, rank 1 catches up, which lets it go.
        issued = beside.broadcast_object(member.engine._worker.stuck and member.issued)
        with contextlib.suppress(pynccl.PeerLostError):  # once that is out, it says so
            while comm.rank == 1 and member.issued < issued:
                call()
        second.abort()
    eventually(lambda: not member.engine._worker.stuck and member.runtime.poll())


def reducer(comm, x):
    return lambda: comm.all_reduce(x, out=x)


def warmed(comm, call):
    for _ in range(2):
        call()
    comm.stream.wait()
    return call


def grouped(comm, x, stream=None):
    """A function that makes a group, with a call for each row."""
    calls = [comm.prepare("all_reduce", row, "max", out=row, stream=stream) for row in x]

    def launch():
        with pynccl.group():
            for call in calls:
                call()

    return launch


@on_two
@pytest.mark.parametrize("symmetric", [False, True], ids=["buffer", "window"])
def test_a_repeat_on_registered_memory(comm, symmetric):
    second, x = comm.split(0), pynccl.empty(1024, "i4", registrable=True)
    second.register(x, symmetric=symmetric)
    assert_interruptible(comm, second, warmed(second, reducer(second, x)))


@on_two
def test_the_same_call_on_a_window_and_then_on_plain_memory(comm):
    second, x = comm.split(0), pynccl.empty(1024, "f4", registrable=True)
    second.register(x, symmetric=True)
    warmed(second, reducer(second, x))
    assert_interruptible(comm, second, reducer(second, pynccl.ones(1024, "f4")))


@on_two
def test_large_groups_that_move_from_stream_to_stream(comm):
    second, x = comm.split(0), pynccl.ones((1000, 1))
    launch = warmed(second, grouped(second, x))

    def on_a_new_stream():
        with pynccl.Stream():
            launch()

    assert_interruptible(comm, second, on_a_new_stream)


@standin_only(sizes=(2,))
def test_a_late_rank_that_is_slow_to_catch_up_still_lets_the_stuck_one_go(comm):
    second, x = comm.split(0), pynccl.ones(8)
    reduce = warmed(second, reducer(second, x))

    def reduce_and_connect():
        if comm.rank == 1:
            delay(second.stream, 500)  # long enough for it to see that rank 0 has given up
            reduce().wait()
            second.recv(x, 0)
        else:
            reduce()
            second.send(x, 1)

    assert_interruptible(comm, second, reduce_and_connect)


@on_two
@pytest.mark.thorough
def test_one_group_that_is_more_than_the_work_fifo_holds(comm):
    second = comm.split(0)
    launch = warmed(second, grouped(second, pynccl.ones((10_000, 1))))
    assert_interruptible(comm, second, launch, seconds=0.4)


@on_two
def test_the_calls_after_a_graph_is_destroyed(comm):
    second, x = comm.split(0), pynccl.ones((100, 1)).wait()
    call, launch = warmed(second, reducer(second, x)), grouped(second, x, second.stream)
    with Graph(second.stream) as graph:
        launch()
    warmed(second, call)
    cuda("cuGraphDestroy", graph.graph)
    time.sleep(0.05)  # CUDA tells of it on a thread of its own
    assert_interruptible(comm, second, call)


@standin_only(sizes=(2,))
@pytest.mark.parametrize(
    "variables", [{"NCCL_CHECK_MODE": "DEBUG_GLOBAL"}, {"CUDA_LAUNCH_BLOCKING": "1"}], ids=str
)
def test_any_call_under_a_debugging_variable(comm, variables):
    with mock.patch.dict(os.environ, variables):
        second = comm.split(0)
    assert_interruptible(comm, second, warmed(second, reducer(second, pynccl.ones(8))))


@pytest.mark.worlds("nccl", sizes=(2,), nccl_version=22105)
def test_any_reduction_on_the_versions_that_compare_registrations_each_time(comm):
    second = comm.split(0)
    assert_interruptible(comm, second, warmed(second, reducer(second, pynccl.ones(8))))


@standin_only(sizes=(2,))
def test_other_calls_beside_a_registration_stay_on_the_callers_thread(comm):
    x, registered = pynccl.ones(8), pynccl.empty(1024, "f4", registrable=True)
    with comm.register(registered):
        call = warmed(comm, reducer(comm, x))
        with mock.patch.object(Worker, "run", side_effect=AssertionError):
            call().wait()


@on_two
def test_checking_pointers_refuses_no_call(comm):
    with mock.patch.dict(os.environ, NCCL_CHECK_POINTERS="1"), comm.split(0) as second:
        for count in (2, 0):
            x = pynccl.full((2, count), comm.rank + 1)
            found = [second.gather(x), second.scatter(x), second.reduce(x), second.broadcast(x)]
            found += [second.all_to_all(x), second.all_gather(x), second.all_reduce(x)]
            sums = [None if each is None else each.numpy().sum() / (count or 1) for each in found]
            on_root = [6, 1, 6] if comm.rank == 0 else [None, 1, None]
            assert sums == [each and each * bool(count) for each in [*on_root, 2, 3, 6, 6]]


@pytest.mark.slow
@on(gpus(3))
def test_a_rank_that_stays_stuck_is_found_to_be_lost_before_the_deadline(job):
    comm, x, y = job.init(), pynccl.ones(4).wait(), pynccl.ones(4).wait()
    for _ in range(2 * (not job.last)):
        comm.send_recv(x, dest=1 - job.rank, source=1 - job.rank).wait()
    if job.rank == 0:
        signal_soon()
        with pytest.raises(KeyboardInterrupt), pynccl.group():
            comm.recv(y, 2)  # it has to connect, and rank 2 never comes
            comm.send(x, 1)
        comm.abort()
    elif job.rank == 1:
        with raises_within(8, pynccl.PeerLostError):
            comm.recv(x, 0).wait()
    job.meet()
    comm.abort()
