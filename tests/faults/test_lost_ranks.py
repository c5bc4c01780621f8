"""A rank dies, raises or leaves early, and one that is only slow is not taken for it."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from faults.support import (
    PATIENCE,
    SHORT,
    all_reduce,
    either_kind,
    eventually,
    gpus,
    host,
    mpi,
    non_blocking,
    on,
    ones,
    raises_at_deadline,
    raises_within,
    soon,
    warm_up,
    within,
)

import pynccl

ENDS = {
    "killed": "was killed or crashed",
    "raises": "raised an exception or aborted",
    "raises in with": "raised an exception or aborted",
    "aborts": "raised an exception or aborted",
    "exits": "closed its communicator or exited",
    "closes": "closed its communicator or exited",
}


def leave(job, comm, how):
    if how == "killed":
        job.die()
    job.expect_status(int(how.startswith("raises")))
    if how == "raises":
        raise KeyError("on purpose")
    if how == "raises in with":
        with comm:
            raise KeyError("on purpose")
    if how != "exits":
        comm.abort() if how == "aborts" else comm.close()
        job.board.read("noticed")  # its process lives on
    sys.exit()


@on(host())
@either_kind
@pytest.mark.parametrize("how", ENDS)
def test_host_names_the_rank_and_how_it_left(job, kind, how):
    comm, x = job.init(), ones(kind)
    warm_up(comm, x)
    job.meet()
    if job.last:
        leave(job, comm, how)
    with raises_within(2, pynccl.PeerLostError, rf"rank 2 \(pid \d+\) {ENDS[how]}") as caught:
        all_reduce(comm, x)
    job.board.post("noticed")
    assert caught.value.ranks == [2]
    assert str(caught.value).startswith("call 4, all_reduce(count=8, op=sum, shape=(8,)")
    assert f"on rank {job.rank}:" in str(caught.value)
    with within(2):
        comm.close()


CALLS = {
    "large all_reduce": lambda comm: comm.all_reduce(np.ones(1 << 18)),
    "reduce": lambda comm: comm.reduce(1.0, root=2),
    "broadcast": lambda comm: comm.broadcast(1.0),
    "all_gather": lambda comm: comm.all_gather(1.0),
    "reduce_scatter": lambda comm: comm.reduce_scatter(np.ones(3)),
    "all_to_all": lambda comm: comm.all_to_all(np.ones(3)),
    "all_gather_v": lambda comm: comm.all_gather_v(np.ones(comm.rank)),
    "scan": lambda comm: comm.scan(1),
    "send": lambda comm: comm.send(np.ones(3), 2),
    "recv": lambda comm: comm.recv(np.ones(3), 2),
    "barrier": lambda comm: comm.barrier(),
    "all_gather_object": lambda comm: comm.all_gather_object("text"),
    "split": lambda comm: comm.split(0),
}


@on(host())
@pytest.mark.parametrize("call", CALLS)
def test_every_call_notices_a_rank_killed_while_it_waits(job, call):
    comm = job.init()
    if job.last:
        time.sleep(0.1)  # the others are asleep by then
        job.die()
    with raises_within(2, pynccl.PeerLostError, call.split()[-1]) as caught:
        CALLS[call](comm)
    assert caught.value.ranks == [2]


@on(host(4))
def test_the_loss_is_blamed_on_the_dead_rank_along_a_chain(job):
    comm = job.init()
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError, "rank 3 .* was killed") as caught:
        comm.recv(np.empty(1), job.rank + 1)
    assert caught.value.ranks == [3]


@on(host(4))
def test_all_dead_ranks_are_listed(job):
    comm = job.init()
    pids = comm.all_gather(os.getpid())
    job.meet()
    if job.rank % 2:
        job.die()
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids[1::2]))
    with pytest.raises(pynccl.PeerLostError, match="ranks 1, 3 are gone") as caught:
        comm.barrier()
    assert caught.value.ranks == [1, 3]


@on(host(2))
def test_a_forked_child_does_not_keep_its_dead_parent_alive(job):
    comm = job.init()
    if job.last and not os.fork():
        deadline = time.monotonic() + 10 * PATIENCE
        while job.board.folder.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(0)
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError, "was killed"):
        comm.barrier()


@on(host())
def test_ranks_that_do_not_need_the_dead_one_carry_on(job):
    comm = job.init()
    job.lose_last_rank()
    time.sleep(0.2 * job.rank)
    other = 1 - job.rank
    assert comm.send_recv(job.rank, dest=other, source=other) == other


@on(host())
def test_a_rank_may_do_its_part_and_leave(job):
    comm = job.init()
    if job.rank == 0:
        comm.send(np.arange(5), 1)
        comm.close()
    elif job.rank == 1:
        first, second = np.empty(5, int), np.empty(5, int)
        with pynccl.group():
            comm.recv(first, 0)
            comm.recv(second, 2)
        assert first.tolist() == second.tolist() == [0, 1, 2, 3, 4]
    else:
        time.sleep(0.3)
        comm.send(np.arange(5), 1)


@on(host())
@pytest.mark.parametrize("stopped", ["before the call", "while it waits"])
def test_a_stopped_rank_is_neither_lost_nor_deadlocked(job, stopped):
    comm = job.init()
    victim = int(comm.all_gather(os.getpid())[2])
    if job.last and stopped == "before the call":
        job.board.read("stopped")
    if job.rank == 0:
        time.sleep(0.2)  # long enough for the others to have told everybody that they are stuck
        os.kill(victim, signal.SIGSTOP)
        job.board.post("stopped")
    elif job.rank == 1:
        job.board.read("stopped")
        soon(os.kill, victim, signal.SIGCONT, seconds=0.5)
    for _ in range(2):
        assert comm.all_reduce(1) == 3


@on(gpus(), non_blocking())
@either_kind
@pytest.mark.parametrize("path", ["first", "repeat", "group"])
def test_unwatched_silence_meets_the_deadline(job, kind, path):
    comm, x = job.init(timeout=SHORT, watch=False), ones(kind)
    warm_up(comm, x, path)
    job.lose_last_rank()
    with raises_at_deadline(r"all_reduce\(count=8.* on rank 0: timed out(?s:.*)NCCL does not say"):
        all_reduce(comm, x, path)
    with within(2):
        comm.close()
    # Only a blocking communicator has to be abandoned, and only if a thread is stuck in it.
    stuck = path == "first" and not job.place.options
    eventually(lambda: job.gpu.usage().communicators == stuck)


@on(gpus(nccl_version=21803), gpus(nccl_version=22803), non_blocking(nccl_version=21803))
def test_an_nccl_that_cannot_revoke_is_aborted(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError):
        (result := comm.all_reduce(x)).numpy()
    eventually(lambda: job.gpu.usage().communicators == 0)
    with pytest.raises(pynccl.PeerLostError):
        result.numpy()  # its event has fired by now, over garbage
    assert x.numpy().tolist() == [1] * 8


@on(gpus(remote_errors=True), non_blocking(remote_errors=True))
@either_kind
@pytest.mark.parametrize("path", ["repeat", "group"])
@pytest.mark.parametrize("watch", [True, False])
def test_an_error_from_the_network_surfaces_at_once(job, kind, path, watch):
    comm, x = job.init(watch=watch), ones(kind)
    warm_up(comm, x, path)
    job.lose_last_rank()
    said = "rank 1 .* was killed" if watch else "NCCL does not say which"
    with raises_within(2, pynccl.PeerLostError, said) as caught:
        all_reduce(comm, x, path)
    assert caught.value.ranks == [1] * watch
    with within(2):
        comm.close()
    assert job.gpu.usage().communicators == 0


@on(gpus(remote_errors=True), non_blocking(remote_errors=True))
def test_an_error_from_the_network_also_ends_the_wait_for_a_check(job):
    comm, x = job.init(watch=False, check=True), ones("array")
    warm_up(comm, x)
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError, "NCCL does not say which"):
        all_reduce(comm, x)


@on(host(2), gpus(), non_blocking())
def test_close_returns_after_a_peer_died(job):
    comm = job.init()
    comm.barrier()
    job.lose_last_rank()
    time.sleep(0.1)
    with within(2):
        comm.close()


@on(mpi())
@either_kind
@pytest.mark.thorough
def test_unwatched_mpi_meets_the_deadline_when_a_rank_has_closed_early(job, kind):
    comm, x = job.init(timeout=SHORT, watch=False), ones(kind)
    warm_up(comm, x)
    if not job.last:
        with raises_at_deadline("call 4, all_reduce(?s:.*)MPI does not say who is missing"):
            all_reduce(comm, x)
        with pytest.raises(pynccl.CommTimeoutError, match="call 4"):
            comm.barrier()
    with within(2):
        comm.close()


@on(gpus(remote_errors=True))
def test_a_rank_that_closes_early_is_named_also_when_the_network_reports_it(job):
    comm, x = job.init(), ones("numpy")
    warm_up(comm, x)
    if job.last:
        comm.close()
    job.meet()
    if not job.last:
        with raises_within(2, pynccl.PeerLostError, "rank 1 .*closed") as caught:
            all_reduce(comm, x)
        assert caught.value.ranks == [1]
