"""An aborted NCCL kernel hands its peers garbage and no error. None of it may reach the program."""

import functools
import itertools
import os
import signal
import time
import warnings
from unittest import mock

import pytest
from faults import giving_up
from faults.support import (
    SHORT,
    eventually,
    gpus,
    on,
    ones,
    raises_at_deadline,
    raises_within,
    soon,
    warm_up,
)
from harness.jobs import run_function
from launch.hosts import two_hosts
from streams.producers import foreign
from streams.support import Graph, cuda, held

import pynccl
from pynccl._watch import halts, relay

# 6 gives every case on every kind of connection, which takes about two hours.
ROUNDS = int(os.environ.get("PYNCCL_TEST_ROUNDS", 0))
wheel = functools.partial(gpus, 3, library="wheel")


def both(size):
    return gpus(size) + gpus(size, library="wheel")


def matrix(half, *shares):
    """Deals half of the cases out to the shares: a place, and the rank that is far, if any.

    With ROUNDS, every share gets all the cases.
    """
    cases, dealt = giving_up.sample(2, ROUNDS or 1), []
    for index, (places, far) in enumerate(shares):
        mine = cases if ROUNDS else cases[half::2][index :: len(shares)]
        for place, run in itertools.product(places, giving_up.runs(mine)):
            dealt.append(pytest.param(place, far, run, id=f"{place}-{far}-{'-'.join(run[0])}"))
    return pytest.mark.parametrize(("place", "far", "cases"), dealt)


@on(both(3))
@pytest.mark.parametrize("far", [None, 1])
def test_no_rank_gets_a_wrong_value_in_a_sample(job, far):
    by_way = {case.way: case for case in giving_up.sample(far or 0, 1)}
    cases = sorted(by_way.values(), key=lambda case: case.way == "killed peer")
    giving_up.run_all(job, cases[far or 0 :: 2], far=far)


@pytest.mark.slow
@pytest.mark.deadline(300)
@matrix(
    0,
    (wheel(), None),
    (wheel(peer_access=False), None),
    (wheel(sockets=True), None),
    (wheel(nccl_version=22809), None),
    (wheel(), 2),  # peer access that spans machines, as NVLink can
    (gpus(3), 0),
)
def test_no_rank_gets_a_wrong_value(place, far, cases):
    run_function(place, functools.partial(giving_up.run_all, cases=cases, far=far))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair


@pytest.mark.slow
@pytest.mark.deadline(300)
@matrix(1, (wheel(), 0), (wheel(), 1), (wheel(peer_access=False), 1), (wheel(), 2))
def test_nor_on_two_machines(hosts, place, far, cases):
    run_function(place, functools.partial(giving_up.run_all, cases=cases, far=far, hosts=hosts))


def late_after_an_abort(job, comm):
    """Returns, on the last rank only, a function that makes the call which rank 0 has aborted."""
    warm_up(comm, ones("array"))
    job.meet()
    if job.rank == 0:
        comm.all_reduce(pynccl.full(8, 100, "f4"))
        time.sleep(0.05)
        comm.abort()
    job.meet()
    return job.last and (lambda: comm.all_reduce(pynccl.full(8, 200, "f4")).tolist())


@on(both(2))
def test_without_the_notice_the_library_does_hand_over_garbage(job):
    """So the other tests can fail."""
    if call := late_after_an_abort(job, job.init()):
        with mock.patch.object(halts, "first_bad_call", return_value=None):
            assert call() != [300] * 8
    job.meet()
    job.comm.abort()


@on(both(3))
def test_calls_that_had_ended_stay_good_and_the_other_ranks_go_on(job):
    comm, x = job.init(), pynccl.full(8, job.rank + 1, "f4")
    partner = 3 - job.rank
    warm_up(comm, ones("array"))
    comm.send_recv(x, dest=partner % 3, source=partner % 3).wait()
    comm.send(x, 0) if job.rank == 1 else job.rank or comm.recv(pynccl.empty_like(x), 1).wait()
    total = comm.all_reduce(x)  # only rank 0 looks at it before it aborts
    if job.rank == 0:
        total.wait()
        comm.recv(x, 1)
        comm.abort()
    job.meet()
    if job.rank:
        assert total.tolist() == [6] * 8
        assert comm.send_recv(x, dest=partner, source=partner).tolist() == [partner + 1] * 8
        job.meet((1, 2))
        with pytest.raises(pynccl.PeerLostError, match="rank 0"):
            comm.barrier()


@on(both(3))
@pytest.mark.parametrize("machines", [1, 3])
@pytest.mark.parametrize("onward", ["the same", "another"])
@pytest.mark.thorough
def test_a_rank_that_is_not_looking_passes_no_garbage_on(job, machines, onward):
    """Rank 1 has queued a recv from rank 0, and a send of its result to rank 2."""
    job.move_to(job.rank % machines)
    comm, x = job.init(), pynccl.zeros(8, "f4")
    other = comm if onward == "the same" else comm.split(0 if job.rank else None)

    def pass_on():
        if job.rank == 1:
            other.send(comm.recv(x, 0), other.size - 1)
        elif job.rank == 2:
            other.recv(x, other.size - 2)

    comm.send(x, 1) if job.rank == 0 else pass_on()
    x.wait()
    comm.barrier()
    if job.rank == 0:
        with held(comm.stream):  # so that its kernel starts only once it has been aborted
            comm.send(x, 1)
            job.meet()
            aborting = soon(comm.abort, seconds=0)
            eventually(lambda: comm._state.failure and comm._state.halting.ask_to_halt())
            time.sleep(0.1)
        aborting.join()
    else:
        pass_on()
        job.meet()
    if job.last:
        with raises_within(5, pynccl.Error, "rank 0 .*aborted"):
            x.numpy()
    job.meet()
    for each in filter(None, (other, comm)):
        each.abort()


@on(both(3))
def test_nor_does_one_whose_own_kernel_works_on_the_result(job):
    comm = job.init()
    first, second = comm.split(None if job.last else 0), comm.split(0 if job.rank else None)
    with foreign("Versioned", 1) as x, foreign("Versioned", 1) as y:
        y.stream, own = x.stream, y.stream
        for turn in range(2):
            if first and not (turn and job.rank == 0):
                first.all_reduce(x, out=x, stream=x.stream)
            if second:
                cuda("cuMemcpyAsync", y.address, x.address, 16, x.stream)
                total = second.all_reduce(y, stream=x.stream)
            x.read() if turn == 0 else job.meet()
        if job.rank == 1:
            first.abort()
        elif job.last:
            with pytest.raises(pynccl.Error, match="aborted"):
                total.wait()
        job.meet()
        for each in filter(None, (first, second)):
            each.abort()
        y.stream = own


@on(gpus(3))
def test_a_stopped_rank_delays_the_halt_until_the_abort_and_then_no_call_is_trusted(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    pids = comm.all_gather(os.getpid()).tolist()
    result = None if job.last else comm.all_reduce(x)
    job.meet()
    if job.rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        comm._state.timeout = 0.2
        with pytest.raises(pynccl.CommTimeoutError):
            result.wait()
        assert not job.gpu.calls()["ncclCommRevoke"]
        comm.abort()
        assert job.gpu.usage().communicators == 0
        os.kill(pids[1], signal.SIGCONT)
    job.meet()
    if job.rank:
        with pytest.raises(pynccl.Error, match="rank 0"):
            result.wait() if job.rank == 1 else comm.send_recv(x, dest=2, source=2).wait()


@on(gpus())
@pytest.mark.parametrize("end", ["abort", "exit"])
def test_where_ranks_cannot_be_told_a_kernel_stays_until_the_program_aborts(job, end):
    comm, x = job.init(timeout=SHORT, watch=False), ones("array")
    warm_up(comm, x)
    if not job.last:
        with raises_at_deadline():
            comm.all_reduce(x).wait()
        time.sleep(0.1)
        comm.abort() if end == "abort" else comm._state.leave(crashed=True)
        assert job.gpu.usage().communicators == (end == "exit")
    job.meet()


@on(both(3))
@pytest.mark.thorough
def test_the_ranks_of_a_machine_are_told_where_other_machines_cannot_be_reached(job):
    job.move_to(int(job.rank == 1))
    blocked = mock.patch.object(relay.Relay, "ask", side_effect=OSError("blocked"))
    with blocked, warnings.catch_warnings(action="ignore"):
        comm = job.init()
    if call := late_after_an_abort(job, comm):
        with pytest.raises(pynccl.PeerLostError, match=r"rank 0 .*aborted"):
            call()
    job.meet()
    comm.abort()


@on(both(2))
def test_what_a_graph_writes_raises_once_another_rank_has_aborted_a_replay(job):
    comm, x, stream = job.init(), ones("array"), pynccl.Stream()
    warm_up(comm, x)
    with Graph(stream) as graph:
        comm.all_reduce(x, out=x, stream=stream)
    job.meet()
    with graph.replays() as replay:
        if job.rank == 0:
            replay()
            comm.abort()
            stream.wait()
        job.meet()
        if job.last:
            replay()
            with pytest.raises(pynccl.PeerLostError, match="rank 0"):
                x.numpy()
    comm.abort()


@on(gpus(options={"config": {"splitShare": 1}}))
def test_a_halt_waits_for_those_that_use_the_results_of_a_communicator_that_shares_it(job):
    """Halting `first` stops the kernel of `second`, whose result `unwatched` would send on."""
    first, x = job.init(), ones("array")
    second, unwatched = first.split(0), job.init(watch=False)
    for comm in (second, unwatched):
        warm_up(comm, x)
    job.meet()
    if job.rank == 0:
        unwatched.all_reduce(second.all_reduce(x))
        first._state.fail(pynccl.Error("it has failed."))
        eventually(first._state.halting._is_over)
        assert first._state.halting.is_held()
        time.sleep(0.1)
        calls = job.gpu.calls()
        assert not calls["ncclCommRevoke"] and not calls["ncclCommAbort"]
    job.meet()
    for comm in (first, second, unwatched):
        comm.abort()
