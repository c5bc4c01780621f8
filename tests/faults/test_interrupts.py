"""Ctrl-C, other signal handlers, and an abort from another thread."""

import signal
import sys
import warnings

import numpy as np
import pytest
from faults.support import (
    all_reduce,
    either_kind,
    eventually,
    gpus,
    host,
    mpi,
    non_blocking,
    on,
    on_wheel,
    ones,
    raises_within,
    signal_soon,
    soon,
    warm_up,
    within,
)
from standin import Fault

import pynccl

A_SECOND_LATER = 1.2  # the signal comes after 0.2 s


def interrupt_and_go_on(job, kind, path):
    comm, x = job.init(), ones(kind)
    warm_up(comm, x, path)
    if not job.last:
        signal_soon()
        with raises_within(A_SECOND_LATER, KeyboardInterrupt):
            all_reduce(comm, x, path)
        with within(2):
            comm.abort()
    job.meet()


@on(host(2), gpus(), non_blocking())
@either_kind
@pytest.mark.parametrize("path", ["first", "repeat"])
def test_ctrl_c_ends_a_collective(job, kind, path):
    interrupt_and_go_on(job, kind, path)


@on(mpi())
@either_kind
def test_ctrl_c_ends_a_collective_on_mpi(job, kind):
    interrupt_and_go_on(job, kind, "repeat")


def flood(comm):
    x = ones("array")
    for _ in range(2000):
        comm.all_reduce(x, out=x)


def close(comm):
    comm.all_reduce(ones("array"))
    comm.close()


BLOCKED = {
    "barrier": lambda comm: comm.barrier(),
    "send": lambda comm: comm.send(np.ones(3), 1),
    "split": lambda comm: comm.split(0),
    "shrink": lambda comm: comm.shrink([2]),
    "a full queue": flood,
    "close": close,
}


@on(host(), gpus(3))
@pytest.mark.parametrize("call", BLOCKED)
def test_ctrl_c_ends_any_wait(job, call):
    comm = job.init()
    warm_up(comm, ones("array"))
    if job.rank == 0:
        signal_soon()
        with raises_within(A_SECOND_LATER, KeyboardInterrupt):
            BLOCKED[call](comm)
        comm.abort()
    job.meet()


@on(host(2), gpus(), non_blocking())
def test_ctrl_c_ends_init(job):
    options = job.init_options()
    if not job.last:
        signal_soon()
        with raises_within(A_SECOND_LATER, KeyboardInterrupt):
            pynccl.init(**options)
    job.meet()


@on(host(2))
def test_an_interrupted_call_fails_the_communicator_and_tells_the_others(job):
    comm = job.init()
    if not job.last:
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            comm.barrier()
        with pytest.raises(pynccl.Error, match=r"call 1, barrier.*it was interrupted"):
            comm.barrier()
    job.meet()
    if job.last:
        with raises_within(2, pynccl.PeerLostError, "rank 0 gave up, because it was interrupted"):
            comm.barrier()  # rank 0 has done its part of this one
            comm.barrier()


@on(host(2), gpus())
def test_an_interrupted_read_can_be_repeated(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    if job.last:
        job.meet()
    result = comm.all_reduce(x)
    if not job.last:
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            result.numpy()
        job.meet()
    assert result.tolist() == [2] * 8


@on(host(2), gpus())
def test_a_handler_that_returns_does_not_disturb_the_call(job):
    comm = job.init()
    signal.signal(signal.SIGUSR1, lambda *_: job.board.post("handled", comm.history()))
    if job.last:
        assert job.board.read("handled")[-1].state == "pending"
    else:
        signal_soon(signal.SIGUSR1)
    assert comm.all_reduce(1) == 2


@on(host(2), gpus())
@pytest.mark.parametrize("path", ["first", "repeat"])
@pytest.mark.parametrize("method", ["close", "abort"])
def test_a_handler_may_end_the_communicator_and_exit(job, path, method):
    if job.on_gpu and method == "close":  # for a first call that blocks, or an error to end a wait
        job.gpu.need_standin_nccl()
    comm, x = job.init(), ones("numpy")
    warm_up(comm, x, path)
    if job.last:
        job.board.read("handled")
        return

    on_stream = job.on_gpu and path == "repeat"  # then close() waits for it, as for any work

    def handler(*_):
        try:
            getattr(comm, method)()
        except pynccl.Error as error:
            assert ("a rank was lost" if on_stream else "closed while the call was") in str(error)
        job.board.post("handled")
        job.expect_status(3)
        sys.exit(3)

    signal.signal(signal.SIGTERM, handler)
    signal_soon(signal.SIGTERM)
    if on_stream and method == "close":
        soon(job.gpu.set_async_error, seconds=0.4)
    all_reduce(comm, x)


@on(host(2), gpus())
def test_a_call_raises_once_a_handler_has_aborted_it(job):
    comm = job.init()
    if not job.last:
        signal.signal(signal.SIGTERM, lambda *_: comm.abort())
        signal_soon(signal.SIGTERM)
        with raises_within(2, pynccl.Error, "it was aborted"):
            comm.all_reduce(1.0)
    job.meet()


@on(host(2), gpus())
def test_a_handler_cannot_start_a_call_within_a_call(job):
    comm = job.init()

    def handler(*_):
        with pytest.raises(pynccl.Error, match=r"call 1, send_recv.* is still in progress"):
            comm.barrier()
        job.board.post("handled")

    signal.signal(signal.SIGTERM, handler)
    job.board.read("handled") if job.last else signal_soon(signal.SIGTERM)
    peer = 1 - job.rank  # NCCL blocks in the first transfer, to connect
    assert comm.send_recv(job.rank, dest=peer, source=peer) == peer


@on(host(2))
def test_nor_can_it_do_so_on_the_hot_path(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    comm.barrier()
    if not job.last:
        signal.signal(signal.SIGTERM, lambda *_: comm.all_reduce(x, out=x))
        signal_soon(signal.SIGTERM)
        with raises_within(2, pynccl.Error):
            comm.barrier()
    job.meet()


@on(host(2), gpus(), non_blocking())
@pytest.mark.parametrize(("kind", "path"), [("numpy", "first"), ("array", "repeat")])
def test_another_thread_can_abort_a_blocked_call(job, kind, path):
    warnings.simplefilter("error")
    if on_wheel():  # its abort waits for the other rank's
        warnings.filterwarnings("ignore", ".*NCCL had not freed the communicator")
    comm, x = job.init(), ones(kind)
    warm_up(comm, x, path)
    if not job.last:
        with within(2):
            aborter = soon(lambda: job.board.post("aborted", comm.abort()))
            with pytest.raises(pynccl.Error, match="it was aborted"):
                all_reduce(comm, x, path)
            aborter.join()
        assert job.board.has("aborted")
    job.meet()


@on(host(), gpus(3))
def test_another_thread_can_abort_a_shrink(job):
    comm = job.init()
    if job.rank == 0:
        soon(comm.abort)
        with raises_within(2, pynccl.Error, "it was aborted"):
            comm.shrink([2])
    job.meet()


@on(gpus(1))
def test_ctrl_c_ends_a_close_that_is_stuck_in_nccl(job):
    comm = job.init()
    job.gpu.plan(Fault("ncclCommDestroy", stall_ms=None))
    signal_soon()
    with raises_within(A_SECOND_LATER, KeyboardInterrupt):
        comm.close()
    job.gpu.clear_faults()
    eventually(lambda: job.gpu.usage().communicators == 0)
