"""What can be read, called and learnt after a failure."""

import pickle
import time

import numpy as np
import pytest
from faults.support import (
    eventually,
    gpus,
    host,
    non_blocking,
    on,
    ones,
    raises_within,
    soon,
    warm_up,
)
from standin import Fault

import pynccl

TALKATIVE = host(2) + gpus(remote_errors=True) + non_blocking(remote_errors=True)


@on(TALKATIVE)
def test_no_way_of_reading_gives_a_spoilt_result(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    good = comm.all_reduce(x)
    comm.stream.wait()
    if job.last:
        job.board.read("launched")
        job.die()
    bad = comm.all_reduce(x, out=ones("array"))
    view, copy = bad[2:4], bad.copy()
    job.board.post("launched")
    readers = [
        bad.numpy,
        bad.tolist,
        bad.wait,
        view.numpy,
        copy.numpy,
        lambda: bad[0].item(),
        lambda: np.asarray(bad),
        lambda: bad + 1,
        lambda: bad.__dlpack__(),
    ]
    for read in readers:
        with raises_within(2, pynccl.PeerLostError, "call 5, all_reduce"):
            read()
    comm.close()
    with pytest.raises(pynccl.PeerLostError):
        bad.numpy()
    assert good.tolist() == [2] * 8
    assert x.tolist() == [1] * 8
    bad.fill(5)
    assert bad.tolist() == [5] * 8


@on(TALKATIVE)
def test_later_calls_raise_the_first_cause(job):
    comm = job.init()
    warm_up(comm, ones("numpy"))
    job.lose_last_rank()
    with pytest.raises(pynccl.PeerLostError) as first:
        comm.all_reduce(ones("numpy"))
    for call in (comm.barrier, lambda: comm.split(0), lambda: comm.all_reduce(ones("numpy"))):
        with pytest.raises(pynccl.PeerLostError) as later:
            call()
        assert str(later.value) == str(first.value)
        assert "stays failed" in later.value.__notes__[0]
    assert [record.state for record in comm.history()] == ["done"] * 3 + ["failed"]
    copy = pickle.loads(pickle.dumps(first.value))
    assert (str(copy), copy.ranks) == (str(first.value), first.value.ranks)
    for end in (comm.close, comm.abort, comm.close):
        end()
    with pytest.raises(ValueError, match="the communicator is closed"):
        comm.barrier()


@on(TALKATIVE)
@pytest.mark.parametrize("then", ["repeat", "another call", "close"])
def test_a_failure_that_nobody_waited_for_is_raised_later(job, then):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    job.lose_last_rank()
    with raises_within(3, pynccl.PeerLostError, "call 4, all_reduce"):
        comm.all_reduce(x, out=x)
        # Asking the engine tells the communicator nothing.
        eventually(comm._state.engine.failure)
        if then == "repeat":
            comm.all_reduce(x, out=x)
        elif then == "another call":
            comm.all_gather(x)
        else:
            comm.close()
    comm.close()


@on(host(2), gpus(remote_errors=True))
def test_a_failure_that_nobody_waited_for_spoils_the_exit_status(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    job.lose_last_rank()
    comm.all_reduce(x)
    job.expect_status(1)


@on(host(2), gpus(), non_blocking())
def test_results_in_flight_raise_after_an_abort(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    if not job.last:
        results = [comm.all_reduce(x) for _ in range(3)]
        with pynccl.group(wait=False) as work:
            comm.all_reduce(ones("numpy"))
        comm.abort()
        for wait in [work.wait, *(result.numpy for result in results)]:
            with raises_within(2, pynccl.Error, r"call 4, .* it was aborted"):
                wait()
    job.meet()


@on(host(4), gpus(4, remote_errors=True))
def test_a_failure_leaves_other_communicators_alone(job):
    world = job.init()
    pair = world.split(job.rank // 2)
    assert pair.all_reduce(1) == 2
    job.lose_last_rank()
    if job.rank == 2:
        with pytest.raises(pynccl.PeerLostError):
            pair.all_reduce(1)
    with pytest.raises(pynccl.PeerLostError):
        world.all_gather(1)
    if job.rank < 2:
        assert pair.all_reduce(1) == 2


@on(gpus(options={"config": {"splitShare": 1}}))
def test_communicators_that_share_an_abort_flag_fail_together(job):
    world = job.init()
    world.split(0).close()
    assert world.all_reduce(1) == 2
    world.split(0).abort()
    with pytest.raises(pynccl.Error, match=r"shares resources \(splitShare\)"):
        world.all_reduce(1)


@on(gpus(1), non_blocking(1))
@pytest.mark.parametrize("path", ["first", "repeat"])
def test_a_launch_that_nccl_refuses_fails_the_communicator(job, path):
    comm, x, out = job.init(), ones("array"), ones("array")
    warm_up(comm, x, path)
    job.gpu.plan(Fault("ncclAllReduce", code=2))
    with pytest.raises(pynccl.NcclError, match=r"all_reduce.* rank 0:.*ncclAllReduce") as caught:
        comm.all_reduce(x, out=out)
    assert caught.value.code == 2
    for use in (out.numpy, comm.barrier):
        with pytest.raises(pynccl.NcclError):
            use()


@on(non_blocking(1))
def test_nobody_asks_for_errors_while_a_non_blocking_launch_is_being_set_up(job):
    comm = job.init()
    job.gpu.plan(Fault("ncclAllReduce", stall_ms=None))

    def watch():
        eventually(job.gpu.stalled_threads)
        with job.gpu.counting() as calls:
            time.sleep(0.2)
        job.board.post("asked", calls["ncclCommGetAsyncError"])
        job.gpu.clear_faults()

    soon(watch, seconds=0)
    assert comm.all_reduce(1.0) == 1
    assert job.board.read("asked") == 0


@pytest.mark.worlds(sizes=(2,))
def test_history_lists_the_latest_calls(comm):
    with comm.split(0) as fresh:
        assert fresh.history() == []
        fresh.all_reduce(np.ones((2, 3), "float32"), "max")
        fresh.all_gather_v(np.ones(comm.rank))
        fresh.send_recv(1, dest=1 - comm.rank, source=1 - comm.rank)
        fresh.barrier()
        records = fresh.history()
        assert records[0] == (1, "all_reduce", (2, 3), np.float32, "max", "done")
        assert [record[:2] for record in records[1:]] == [
            (2, "all_gather_v"),
            (3, "send_recv"),
            (4, "barrier"),
        ]
        x = np.ones(1)
        for _ in range(100):
            fresh.all_reduce(x, out=x)
        assert [record.sequence for record in fresh.history()] == list(range(41, 105))
    assert fresh.history()[-1].state == "done"


@on(gpus(1))
def test_history_does_not_keep_streams_alive(job):
    comm, x = job.init(), ones("array")
    for _ in range(400):
        with pynccl.Stream():
            comm.all_reduce(x, out=x).wait()
    assert job.gpu.usage().streams < 150


@pytest.mark.worlds("host", sizes=(1,))
def test_history_survives_the_end_of_its_ring(comm):
    with comm.split(0) as fresh:
        x = ones("array")
        for _ in range(2500):
            fresh.all_reduce(x, out=x)
        fresh.barrier()
        assert [record.sequence for record in fresh.history()] == list(range(2438, 2502))
        assert {record.state for record in fresh.history()} == {"done"}


@on(host(), gpus(3))
@pytest.mark.parametrize("copied", [False, True])
def test_what_a_failed_call_left_is_never_a_result_on_another_communicator(job, copied):
    world, x = job.init(), ones("array")
    doomed, other = (world.split(None if job.rank == absent else 0) for absent in (2, 1))
    for comm in filter(None, (doomed, other)):
        warm_up(comm, x)
    if job.rank == 1:
        job.board.read("queued")
        job.die()
    with pytest.raises(pynccl.Error, match=r"rank 0|was killed|aborted"):
        if job.rank == 0:
            x = doomed.all_reduce(x).copy() if copied else doomed.all_reduce(x)
        result = other.all_reduce(x)
        if job.rank == 0:
            job.board.post("queued")
        result.numpy()
