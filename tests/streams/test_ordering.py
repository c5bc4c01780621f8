"""Arrays order themselves across streams. Holds make each race certain instead of likely."""

import contextlib
import functools
import sys
import threading

import numpy as np
import pytest
from streams.support import (
    delay,
    eventually,
    held,
    holdable,
    in_threads,
    spoil_when_freed,
    still_pending,
    total,
    unordered,
    warm,
)

import pynccl

forms = pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "alone"])


def reducer(comm, x, grouped):
    """An all-reduce for arrays like `x`, in a group of its own or in none."""
    warm(comm, x)

    def in_group(x, **options):
        with pynccl.group():
            return comm.all_reduce(x, **options)

    return in_group if grouped else comm.all_reduce


@holdable(sizes=(2,))
@forms
def test_a_read_waits_for_a_write_on_another_stream(comm, grouped):
    x, out = pynccl.zeros(8, "i4"), pynccl.zeros(8, "i4").wait()
    all_reduce = reducer(comm, x, grouped)
    all_reduce(x, out=out)
    with held(pynccl.Stream()) as slow:
        with slow:
            x[2:].fill(comm.rank + 1)
        all_reduce(x, out=out)
        assert not out.done()
    assert out.tolist() == [0, 0] + [total(comm)] * 6


@holdable(sizes=(2,))
@forms
def test_a_write_waits_for_the_reads_on_every_other_stream(comm, grouped):
    x = pynccl.full(8, comm.rank + 1, "i4")
    all_reduce = reducer(comm, x, grouped)
    all_reduce(x.copy(), out=x)
    copies = []
    for ms in (30, 1):
        with pynccl.Stream() as stream:
            delay(stream, ms)
            copies.append(x[4:].copy())
    all_reduce(x, out=x)
    assert [copy.tolist() for copy in copies] == [[total(comm)] * 4] * 2
    assert x.tolist() == [total(comm) * comm.size] * 8


@holdable(sizes=(2,))
@forms
def test_a_fill_waits_for_the_collectives_that_read_and_write_the_array(comm, grouped):
    x, out, other = (pynccl.full(8, comm.rank + 1, "i4") for _ in range(3))
    all_reduce = reducer(comm, x, grouped)
    with held(comm.stream):
        all_reduce(x, out=out)
        all_reduce(other, out=other)
        x.reshape(2, 4)[1].fill(-1)
        other.view("u1")[:4].fill(0)
        assert not x.done()
    assert out.tolist() == [total(comm)] * 8
    assert x.tolist() == [comm.rank + 1] * 4 + [-1] * 4
    assert other.tolist() == [0] + [total(comm)] * 7


@holdable(sizes=(1,))
def test_reads_do_not_wait_for_each_other(comm):
    x = pynccl.arange(4).wait()
    with held(pynccl.Stream()) as slow:
        with slow:
            late = x.copy()
        assert x.copy().tolist() == x.tolist() == [0, 1, 2, 3]
    assert late.tolist() == [0, 1, 2, 3]


@holdable(sizes=(1,))
def test_work_is_not_stuck_behind_a_fill_that_waits_for_something_else(comm):
    x, y, quick = pynccl.ones(4), pynccl.ones(4), pynccl.Stream()
    warm(comm, x)
    with held(comm.stream):
        comm.all_reduce(x, out=x)
        x.fill(2)
        with held(quick):
            with quick:
                y.fill(3)
            y[:2].fill(4)
        assert y.tolist() == [4, 4, 3, 3]
        assert pynccl.full(2, 5).tolist() == [5, 5]
    assert x.tolist() == [2] * 4


@holdable(sizes=(2,))
@pytest.mark.parametrize("slow_half", [0, 1])
def test_two_communicators_write_to_two_views_in_one_group(comm, slow_half):
    x = pynccl.full((2, 4), comm.rank + 1, "i4")
    with comm.split(0) as second:
        comms = comm, second
        for each in comms:
            warm(each, x[0])
        delay(comms[slow_half].stream, 30)
        with pynccl.group():
            for each, half in zip(comms, x, strict=True):
                each.all_reduce(half, out=half)
        assert (x.copy().numpy() == total(comm)).all()


@holdable(sizes=(1,))
def test_two_threads_write_to_two_views_at_the_same_moment(comm):
    x, ones = pynccl.zeros((2, 4), "i4").wait(), pynccl.ones(4, "i4").wait()
    warm(comm, ones)
    launching = threading.Event()

    class Pause:
        """As a tracer, it is called in the middle of a launch, before the first step."""

        def begin(self, task):
            launching.set()
            eventually(lambda: x._buffer.allocation.writers != (task,))  # the fill has begun too
            return lambda: None

    def fill():
        launching.wait()
        with pynccl.Stream():
            x[1].fill(2)

    with held(pynccl.Stream()) as slow:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comm._state, "tracer", Pause())
            in_threads(lambda: comm.all_reduce(ones, out=x[0], stream=slow), fill)
        copy = x.copy()
        assert all(map(still_pending, copy._buffer.allocation.writers))
    assert copy.tolist() == [[1] * 4, [2] * 4]


@pytest.mark.worlds("host", "nccl", sizes=(1,))
@pytest.mark.parametrize("shared", ["stream", "communicator", "nothing but the array"])
def test_threads_share_an_array(comm, shared):
    x, stream, rounds = pynccl.zeros((3, 4), "i4"), pynccl.Stream(), 100
    comms = [comm if shared == "communicator" else comm.split(0) for _ in x]

    def count(row):
        own = pynccl.zeros(4, "i4")
        with stream if shared == "stream" else contextlib.nullcontext():
            for number in range(1, rounds + 1):
                own.fill(number + row)
                comms[row].all_reduce(own, out=x[row])
                assert number % 20 or x[row].tolist() == [number + row] * 4

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        in_threads(*(functools.partial(count, row) for row in range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert x.numpy()[:, 0].tolist() == [rounds, rounds + 1, rounds + 2]
    for each in set(comms) - {comm}:
        each.close()


@holdable(sizes=(2,))
def test_one_communicator_runs_its_calls_in_order_across_streams(comm):
    first, second = (pynccl.full(4, comm.rank + 1, "i4") for _ in range(2))
    warm(comm, first)
    with held(pynccl.Stream()) as slow:
        comm.all_reduce(first, out=first, stream=slow)
        comm.all_reduce(second, out=second, stream=(quick := pynccl.Stream()))
        assert still_pending(quick.record()._task)
    assert first.tolist() == second.tolist() == [total(comm)] * 4


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))
def test_a_loop_on_a_high_priority_stream_is_read_with_no_wait(comm):
    stream = pynccl.Stream(priority="high")
    for step in range(20):
        x = pynccl.full(1 << 14, step + comm.rank + 1, "f4")
        with stream:
            comm.all_reduce(x, out=x)
        assert (x.numpy() == step * comm.size + total(comm)).all()


# The two classic races, each with pynccl's protection and without.


@holdable(sizes=(2,))
@pytest.mark.parametrize("protected", [True, False])
def test_the_high_priority_read_is_right_only_with_the_ordering(comm, protected):
    x, stream = pynccl.full(8, comm.rank + 1, "i4").wait(), pynccl.Stream(priority="high")
    warm(comm, x)
    with contextlib.ExitStack() as stack:
        if protected:
            delay(stream, 30)
        else:
            stack.enter_context(held(stream))
        comm.all_reduce(x, out=x, stream=stream)
        seen = (x if protected else unordered(x)).tolist()
    assert seen == [total(comm) if protected else comm.rank + 1] * 8


@holdable(sizes=(2,))
@pytest.mark.parametrize("protected", [True, False])
def test_a_dropped_buffer_is_sent_only_if_it_is_kept_alive(comm, protected):
    peer, received = 1 - comm.rank, pynccl.zeros(200, "i4")
    comm.send_recv(received.copy(), dest=peer, source=peer, out=received).wait()
    x = pynccl.arange(200, dtype="i4").wait()
    freed = spoil_when_freed(x)
    with held(comm.stream):
        comm.send_recv(x if protected else unordered(x), dest=peer, source=peer, out=received)
        del x
        eventually(lambda: protected or freed())
        others = [pynccl.full(200, -1, "i4").wait() for _ in range(20)]
    assert np.array_equal(received, np.arange(200)) == protected
    assert all((other == -1).all() for other in others)


@pytest.mark.worlds("host", sizes=(2,))
def test_copies_back_and_forth_behind_a_pending_call_take_no_exponential_time(comm):
    a, b = pynccl.ones((4, 8)), pynccl.ones((4, 8))
    with held(comm.stream):
        comm.all_reduce(a, out=a)
        for _ in range(50):
            a[0] = b[2]
            b[3] = a[1]
        total = comm.all_reduce(a)
    assert total.numpy()[:, 0].tolist() == [2, 4, 4, 4]
