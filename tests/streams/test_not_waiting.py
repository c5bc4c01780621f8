"""`group(wait=False)` returns at once, also where its launch has to wait, and keeps its place."""

import asyncio
import contextlib
import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
from faults.support import SHORT, gpus, host, mpi, on
from streams.support import (
    controls,
    delay,
    eventually,
    handle_of,
    held,
    holdable,
    on_gpus,
    peek,
    total,
    warm,
)

import pynccl
from pynccl import _glue
from pynccl._engines.gpus import Launcher
from pynccl._streams import pool

unconnected = on(gpus(), gpus(options={"config": {"blocking": 0}}))


def wait_for_rank_0(job):
    """Rank 1 makes no call before rank 0 has come back from its own."""
    if job.last:
        job.meet()


def let_rank_1_go(job):
    if not job.last:
        job.meet()


@on(gpus(), gpus(options={"config": {"blocking": 0}}), gpus(library="wheel"))
def test_the_event_loop_runs_while_nccl_connects(job):
    async def main():
        wait_for_rank_0(job)
        with pynccl.group(wait=False) as first:
            comm.all_reduce(x, out=x)
        with pynccl.group(wait=False) as second:
            gathered = comm.all_gather(np.full(2, comm.rank))
        if not job.last:
            waiting = asyncio.ensure_future(second)
            await asyncio.sleep(0.1)
            assert not (waiting.done() or first.done() or x.done() or comm.stream.done())
        let_rank_1_go(job)
        await second
        assert first.done() and gathered.tolist() == [[0, 0], [1, 1]]

    with job.init() as comm:
        x = pynccl.full(1 << 16, comm.rank + 1).wait()
        asyncio.run(main())
        assert (x == 3).all()


@unconnected
@pytest.mark.parametrize("then", ["read", "call", "other", "event", "close"])
def test_what_follows_a_deferred_launch_comes_after_it(job, then):
    comm, x = job.init(), pynccl.full(4, job.last + 1).wait()
    second, out = comm.split(0), np.zeros(4, int)
    wait_for_rank_0(job)
    with pynccl.group(wait=False):
        comm.all_reduce(x, out=x)
        comm.all_reduce(np.ones(4, int), out=out)
    let_rank_1_go(job)
    if then in ("call", "other"):
        assert (second if then == "other" else comm).all_reduce(out).tolist() == [4] * 4
    elif then == "event":
        comm.stream.record().wait()
        assert x.done()
    elif then == "close":
        comm.close()
        assert out.tolist() == [2] * 4
    assert x.tolist() == [3] * 4
    second.close(), comm.close()
    eventually(lambda: not _glue.deferred)


@unconnected
@pytest.mark.parametrize("end", ["wait", "close"])
def test_a_deferred_launch_keeps_the_deadline_and_its_failure_is_raised(job, end):
    comm, x = job.init(), pynccl.ones(4).wait()
    comm._state.timeout = comm._state.engine.timeout = SHORT
    if not job.last:
        with pynccl.group(wait=False) as work:
            comm.recv(x, 1)  # NCCL may connect collectives in init, but never transfers
        eventually(lambda: comm._state.failure)
        with pytest.raises(pynccl.CommTimeoutError):
            work.wait() if end == "wait" else comm.close()
        with pytest.raises(pynccl.CommTimeoutError):
            x.numpy()
    job.meet()
    comm.abort()


@on(gpus(options={"check": True}), mpi(check=True))
@pytest.mark.parametrize("differ", [False, True], ids=["alike", "different"])
def test_a_checked_group_does_not_wait_for_the_other_ranks(job, differ):
    comm, x, peer = job.init(), np.arange(4.0) + job.rank, 1 - job.rank
    wait_for_rank_0(job)
    with pynccl.group(wait=False) as first:
        both = comm.all_reduce({"x": x, "column": np.ones((3, 2))[:, 0]})
        theirs = comm.send_recv(x, dest=peer, source=peer)
    with pynccl.group(wait=False) as second:
        largest = comm.all_reduce(x, "min" if differ and job.last else "max")
    assert job.last or not (first.done() or second.done())
    let_rank_1_go(job)
    with pytest.raises(pynccl.MismatchError) if differ else contextlib.nullcontext():
        second.wait()
        assert largest.tolist() == [1, 2, 3, 4] and theirs.tolist() == [peer + n for n in range(4)]
        assert both["x"].tolist() == [1, 3, 5, 7] and both["column"].tolist() == [2] * 3
    job.meet()
    comm.abort()


@unconnected
def test_a_group_on_several_streams_keeps_its_place_on_each(job):
    with job.init() as comm:
        streams, xs = [pynccl.Stream() for _ in range(2)], [pynccl.empty(4) for _ in range(2)]
        wait_for_rank_0(job)
        for step in range(1, 200):  # more than the streams have room for
            with pynccl.group(wait=False) as work:
                for stream, x in zip(streams, xs, strict=True):
                    comm.all_reduce(np.full(4, float(step)), out=x, stream=stream)
        assert job.last or not any(stream.done() for stream in streams)
        let_rank_1_go(job)
        streams[1].wait()
        assert work.done() and [x.tolist() for x in xs] == [[2 * step] * 4] * 2


@unconnected
def test_events_and_arithmetic_behind_a_deferred_launch_return_at_once_too(job):
    with job.init() as comm:
        x, other = pynccl.full(4, job.rank + 1.0).wait(), pynccl.Stream()
        wait_for_rank_0(job)
        with pynccl.group(wait=False) as work:
            comm.all_reduce(x, out=x)
        other.wait_for(event := comm.stream.record())
        x *= 2
        copy = x.copy()
        assert job.last or not (event.done() or other.done() or copy.done())
        assert pynccl.ones(4).tolist() == [1] * 4  # which is behind nothing
        let_rank_1_go(job)
        other.wait()
        assert work.done() and copy.tolist() == [6] * 4


@unconnected
def test_an_event_is_not_held_up_by_a_later_launch_on_another_stream(job):
    with job.init() as comm, comm.split(0) as other:
        x, y = pynccl.ones(4).wait(), pynccl.zeros(4).wait()
        if job.last:
            job.meet()
            comm.recv(y, 0).wait()
            job.meet()
            other.send(y, 0)
        else:
            with pynccl.group(wait=False):
                comm.send(x, 1)
            with pynccl.group(wait=False):
                other.recv(y, 1)
            event = comm.stream.record()
            job.meet()
            event.wait()
            job.meet()
        assert y.tolist() == [1] * 4


@unconnected
def test_an_event_behind_a_launch_that_is_stuck_raises_its_failure(job):
    comm, x, other = job.init(), pynccl.ones(4).wait(), pynccl.Stream()
    comm._state.timeout = comm._state.engine.timeout = SHORT
    if not job.last:
        with pynccl.group(wait=False):
            comm.recv(x, 1)
        other.wait_for(event := comm.stream.record())
        copy = x.copy()
        eventually(lambda: not _glue.deferred)
        for wait in (event.wait, other.wait, copy.wait):
            with pytest.raises(pynccl.CommTimeoutError):
                wait()
    job.meet()
    comm.abort()


@on(gpus())
def test_wait_for_holds_although_the_launch_before_it_has_failed(job):
    comm, x, first, second = job.init(), pynccl.ones(4).wait(), pynccl.Stream(), pynccl.Stream()
    if not job.last:
        with held(first):
            event = first.record()
            with pynccl.group(wait=False):
                comm.recv(x, 1, stream=second)
            second.wait_for(event)
            comm.abort()
            eventually(lambda: not _glue.deferred)
            later = second.record()
            time.sleep(0.1)
            assert not later.done()
        later.wait()
    job.meet()
    comm.abort()


@on(host(1))
def test_wait_for_holds_although_its_stream_was_full_until_the_deadline(job):
    os.environ["PYNCCL_TIMEOUT"] = "0.2"
    first, second = pynccl.Stream("cpu"), pynccl.Stream("cpu")
    with held(first):
        with held(second):
            for _ in range(256):
                second.record()
            second.wait_for(first.record())
            eventually(lambda: not _glue.deferred)
        with pytest.raises(pynccl.CommTimeoutError):
            second.wait()


@on(host(1))
def test_a_forked_child_does_not_wait_for_its_parents_deferred_fill(job):
    stream, x = pynccl.Stream("cpu"), pynccl.ones(4, device="cpu").wait()
    with held(stream), pynccl.Stream("cpu") as other:
        for _ in range(257):
            event = stream.record()
        other.wait_for(event)
        x.fill(2)
        if not (child := os.fork()):
            try:
                x.numpy()
            except pynccl.Error as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert x.tolist() == [2] * 4


@on(gpus())
def test_more_groups_on_other_libraries_arrays_than_their_stream_has_room_for(job):
    with job.init() as comm:
        xs = [pynccl.ones(4).wait() for _ in range(300)]
        views = [seen_through(x, "interface") for x in xs]
        wait_for_rank_0(job)
        for view in views:
            with pynccl.group(wait=False) as work:
                comm.all_reduce(view, out=view)
        let_rank_1_go(job)
        work.wait()
        assert all(x.tolist() == [2] * 4 for x in xs)


@unconnected
@pytest.mark.parametrize("kind", ["dlpack", "interface", "exported"])
def test_another_librarys_array_holds_up_no_group_on_a_stream_of_ours(job, kind):
    with job.init() as comm:
        x, stream = pynccl.full(4, job.rank + 1.0).wait(), pynccl.Stream()
        theirs = seen_through(x, kind)
        wait_for_rank_0(job)
        with pynccl.group(wait=False) as work:  # the interface alone makes its stream wait
            comm.all_reduce(theirs, out=theirs, stream=None if kind == "interface" else stream)
        let_rank_1_go(job)
        work.wait()
        assert x.tolist() == [3] * 4


def seen_through(x, kind):
    if kind == "dlpack":
        return SimpleNamespace(
            __dlpack__=lambda stream, **options: x.__dlpack__(stream=-1, **options),
            __dlpack_device__=x.__dlpack_device__,
        )
    view = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    return x if kind == "exported" else view


@unconnected
@pytest.mark.parametrize("way", ["stream", "second stream", "array"])
def test_a_launch_that_another_library_relies_on_is_never_deferred(job, way):
    with job.init() as comm:
        x, stream = pynccl.full(4, job.rank + 1, "i4").wait(), pynccl.Stream()
        handle = x.__cuda_array_interface__["stream"] if way == "array" else handle_of(stream)
        time.sleep(0.1 * job.last)
        with pynccl.group(wait=False):
            if way == "second stream":
                comm.all_reduce(pynccl.ones(4))
            comm.all_reduce(x, out=x, stream=None if way == "array" else stream)
        assert peek(x._buffer.address, 4, handle).tolist() == [3] * 4


@on(gpus())
def test_a_script_may_end_while_its_send_is_still_deferred(job):
    comm = job.init()
    if job.last:
        job.meet()
        time.sleep(0.1)
        assert comm.recv(np.zeros(3), 0).tolist() == [7] * 3
    else:
        with pynccl.group(wait=False):
            comm.send(np.full(3, 7.0), 1)
        job.meet()


@holdable(sizes=(2,))
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_groups_on_one_numpy_array_are_ordered_and_none_waits(comm, step):
    x, works = np.full(8, comm.rank + 1.0)[::step], []
    with comm.split(0) as own:  # whose stream no other library knows
        with held(own.stream):
            for _ in range(3):
                with pynccl.group(wait=False) as work:
                    own.all_reduce(x, out=x)
                works.append(work)
            assert not any(work.done() for work in works)
        works[-1].wait()
    assert (x == total(comm) * comm.size**2).all()
    assert not _glue.pending_writes.find(*_glue.bounds(x))


@on(gpus(), host(2))
def test_a_full_stream_holds_up_no_group(job):
    with job.init() as comm:
        xs, works = np.arange(600.0).reshape(-1, 1), []
        comm.all_reduce(np.ones(1))
        wait_for_rank_0(job)
        for x in xs:
            with pynccl.group(wait=False) as work:
                comm.all_reduce(x, out=x)
            works.append(work)
        let_rank_1_go(job)
        for work in works:
            work.wait()
        assert xs.ravel().tolist() == list(range(0, 1200, 2))


@holdable(sizes=(1,))
def test_groups_that_nobody_waits_for_do_not_pile_up(comm):
    for _ in range(20):
        with pynccl.group(wait=False):
            comm.all_reduce(np.ones(4))
        comm.stream.wait()
    assert len(comm._state.unfinished) == 1


@pytest.mark.worlds("standin", sizes=(1,))
def test_uploads_behind_a_late_call_hold_a_bounded_amount_of_pinned_memory(comm):
    x, batch, most = pynccl.empty(1 << 16, "u1"), np.ones(1 << 16, "u1"), 0
    warm(comm, x)
    before = controls().usage().pinned_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "BACKLOG_BYTES", 32 * x.nbytes)
        for step in range(480):
            if step % 120 == 0:
                delay(comm.stream, 50)
            x[...] = batch
            comm.all_reduce(x, out=x)
            most = max(most, controls().usage().pinned_bytes - before)
    assert most <= 35 * x.nbytes and x.wait().item(0) == 1


@on(gpus())
def test_so_do_uploads_behind_a_deferred_launch(job):
    with job.init() as comm, pytest.MonkeyPatch.context() as patch:
        x, batch = pynccl.empty(1 << 16, "u1"), np.ones(1 << 16, "u1")
        before = controls().usage().pinned_bytes
        patch.setattr(pool, "BACKLOG_BYTES", 32 * x.nbytes)
        time.sleep(0.3 * job.last)
        with pynccl.group(wait=False):
            comm.all_reduce(x, out=x)
        for _ in range(120):
            x[...] = batch
        assert controls().usage().pinned_bytes - before <= 35 * x.nbytes and x.item(0) == 1


@holdable(sizes=(1,))
def test_a_new_result_can_be_passed_on_before_it_is_there(comm):
    with comm.split(0) as own, held(own.stream):
        with pynccl.group(wait=False):
            first = own.all_reduce(np.full(4, 7.0))
        with pynccl.group(wait=False):
            second = own.all_gather(first)
    assert second.tolist() == [[7] * 4]


@on_gpus(sizes=(1,))
def test_a_barrier_finishes_a_group_behind_one_that_waits_elsewhere(comm):
    outs = np.zeros((3, 4))
    with comm.split(0) as other:
        for hold in (contextlib.nullcontext(), held(other.stream)):  # first NCCL connects
            with hold:
                with pynccl.group(wait=False):
                    comm.all_reduce(np.ones(4), out=outs[0])
                    other.all_reduce(np.ones(4), out=outs[1])
                with pynccl.group(wait=False):
                    comm.all_reduce(np.ones(4), out=outs[2])
                comm.barrier()
                assert outs[2].all()
            other.barrier()
            outs[2] = 0


@pytest.mark.worlds("host", sizes=(1,))
@pytest.mark.parametrize("reads", [False, True])
def test_a_failed_group_concerns_only_calls_that_read_its_result(comm, reads):
    doomed, x, y = comm.split(0), np.ones(4), np.zeros(4)
    with held(doomed.stream):
        with pynccl.group(wait=False):
            doomed.all_reduce(x, out=y)
        doomed._state.fail(pynccl.Error("it was aborted."))
    with pytest.raises(pynccl.Error) if reads else contextlib.nullcontext():
        with pynccl.group(wait=False) as work:
            comm.all_reduce(y if reads else x, out=y)
        work.wait()
    assert comm.all_reduce(x).tolist() == [1] * 4
    doomed.abort()


@pytest.mark.worlds("host", sizes=(2,))
def test_a_deferred_launch_does_not_hold_up_another_communicators(comm):
    with comm.split(0) as other:
        pairs = [(comm, np.zeros(2)), (other, np.zeros(2))]
        if comm.rank == 0:
            works = []
            for each, u in pairs:
                for transfer in (each.recv, each.send):
                    with pynccl.group(wait=False) as work:
                        transfer(u, 1)
                    works.append(work)
            for work in works:
                work.wait(50)
        else:
            for each, u in reversed(pairs):
                each.send(u + 5, 0)
                assert each.recv(u, 0).tolist() == [5, 5]


@pytest.mark.worlds("host", sizes=(1,))
def test_ctrl_c_just_after_a_launch_was_deferred_stops_the_communicator(comm):
    def start(launcher, real=Launcher.start):
        real(launcher)
        time.sleep(0.01)
        raise KeyboardInterrupt

    second, x = comm.split(0), np.ones(4)
    with held(comm.stream), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "start", start)
        with pynccl.group(wait=False):
            comm.all_reduce(x, out=x)
        with pytest.raises(KeyboardInterrupt), pynccl.group(wait=False):
            second.all_reduce(x, out=x)
    with pytest.raises(pynccl.Error, match="interrupted"):
        second.barrier()
    second.abort()
    comm.barrier()


@on(gpus(), gpus(options={"check": True}), mpi(check=True))
def test_random_work_around_deferred_launches_gives_numpys_values(job):
    shared, own = random.Random(0), random.Random(job.rank + 1)
    with job.init() as first, first.split(0) as second:
        streams = [pynccl.Stream() for _ in range(3)]
        xs, model = [pynccl.full(4, i) for i in range(5)], [np.full(4, i) for i in range(5)]
        for step in range(300):
            move, (i, j) = shared.randrange(7), shared.sample(range(5), 2)
            comm, (stream, other) = shared.choice([first, second]), own.sample(streams, 2)
            time.sleep(0.02 * (own.random() < 0.01))
            with stream:
                if move < 2:
                    with pynccl.group(wait=False):
                        comm.all_reduce(xs[i], out=xs[i])
                        comm.all_reduce(xs[j], "max", out=xs[j], stream=other)
                    model[i] = 2 * model[i]
                elif move == 2:
                    xs[i] += xs[j]
                    model[i] = model[i] + model[j]
                elif move == 3:
                    xs[i], model[i] = xs[j].copy(), model[j]
                elif move == 4:
                    xs[i][...] = model[i] = np.arange(4) + step
                elif move == 5:
                    stream.wait_for(other)
                elif step % 8 == 0:
                    assert xs[i].tolist() == model[i].tolist()
        assert [x.tolist() for x in xs] == [each.tolist() for each in model]
