"""The faults that one real GPU can show. Nothing here steers the stand-in.

Real NCCL takes seconds to start, and may or may not report a dead peer. So each test starts under a
long deadline, and accepts every error that is a right answer. Those of teardown, graphs and
memory are in tests/streams, and run on hardware too.
"""

import os
import signal
import warnings

import pytest
from faults import matrix, support
from faults.support import PATIENCE, on, raises_within, signal_soon, soon, within
from harness.worlds import ON_GPU, places

import pynccl

pytestmark = [pytest.mark.slow, pytest.mark.hardware]
two, three = (on(places("nccl", sizes=(size,))) for size in (2, 3))
DEADLINE = (2 if ON_GPU else 0.5) * PATIENCE
PROMPTLY = 10  # seconds, with the teardown that a failure brings


def connected(job, dtype="float32"):
    """A communicator on which NCCL has nothing left to connect for all-reduces of the array."""
    comm = job.init()
    x = pynccl.ones(1024, dtype)
    for _ in range(3):
        comm.all_reduce(x, "max", out=x).wait()
    job.meet()
    return comm, x


def set_deadline(comm, seconds):
    comm._state.timeout = comm._state.engine.timeout = seconds


def start_afresh(job, comm):
    """The GPU still works, and so does a new communicator."""
    job.meet()
    with within(PROMPTLY):
        comm.abort()
    with job.init() as fresh:
        assert fresh.all_reduce(pynccl.ones(3)).tolist() == [job.size] * 3


def groups(comm, x, count, length):
    rows = pynccl.zeros((length, len(x)), x.dtype)
    for _ in range(count):
        with pynccl.group():
            for row in rows:
                comm.all_reduce(row, "max", out=row)
    rows.wait()


WAITS = {
    "a running kernel": lambda comm, x: comm.all_reduce(x, "max").numpy(),
    "a first connection": lambda comm, x: comm.recv(x, 1).wait(),
    "a full queue": lambda comm, x: [comm.all_reduce(x, "max", out=x) for _ in range(2000)],
    "NCCL's work FIFO": lambda comm, x: groups(comm, x, 300, 100),
    "a long group of bools": lambda comm, x: groups(comm, x.view(bool), 1, 1500),
}


@two
@pytest.mark.parametrize("wait", WAITS)
def test_the_deadline_ends_a_wait_for_an_absent_peer(job, wait):
    comm, x = connected(job)
    set_deadline(comm, DEADLINE)
    if job.rank == 0:
        with raises_within(PROMPTLY, pynccl.CommTimeoutError, "on rank 0"):
            WAITS[wait](comm, x)
    job.meet()
    job.expect_status(0)  # and the process can exit


@two
def test_the_gpu_works_after_a_deadline(job):
    comm, x = connected(job)
    set_deadline(comm, DEADLINE)
    if job.rank == 0:
        result = comm.all_reduce(x, "max")
        for _ in range(2):  # the aborted kernel's garbage never reads as a result
            with raises_within(PROMPTLY, pynccl.CommTimeoutError):
                result.numpy()
    start_afresh(job, comm)


@two
@pytest.mark.parametrize("wait", ["a running kernel", "a first connection", "NCCL's work FIFO"])
def test_ctrl_c_ends_a_wait_for_an_absent_peer(job, wait):
    comm, x = connected(job)
    if job.rank == 0:
        signal_soon(signal.SIGINT)
        with raises_within(PROMPTLY, KeyboardInterrupt):
            WAITS[wait](comm, x)
    job.meet()
    with within(PROMPTLY), warnings.catch_warnings(action="ignore"):  # NCCL may be left behind
        comm.abort()
    job.expect_status(0)


@two
def test_another_thread_aborts_a_running_kernel(job):
    comm, x = connected(job)
    if job.rank == 0:
        aborter = soon(comm.abort)
        with raises_within(PROMPTLY, pynccl.Error, "aborted"):
            comm.all_reduce(x, "max").numpy()
        aborter.join()
    start_afresh(job, comm)


@three
@pytest.mark.deadline(90)
def test_survivors_notice_a_killed_rank_and_shrink(job):
    comm, x = connected(job)
    set_deadline(comm, DEADLINE)
    job.lose_last_rank()
    with raises_within(PROMPTLY, (pynccl.PeerLostError, pynccl.CommTimeoutError)):
        comm.all_reduce(x, "max").numpy()
    job.meet_survivors()
    set_deadline(comm, 30 * PATIENCE)
    with comm.shrink([2]) as smaller:
        assert smaller.all_reduce(pynccl.ones(3)).tolist() == [2] * 3
    with within(PROMPTLY):
        comm.close()


@two
def test_a_registered_buffer_has_the_deadline_too(job):
    comm, _ = connected(job)
    x = pynccl.empty(1 << 18, "float32", registrable=True)
    x.fill(1)
    registration = comm.register(x)
    registration.__enter__()
    for _ in range(3):
        comm.all_reduce(x, "max", out=x).wait()
    set_deadline(comm, DEADLINE)
    if job.rank == 0:
        with raises_within(PROMPTLY, pynccl.CommTimeoutError):
            comm.all_reduce(x, "max", out=x).wait()
    job.meet()
    job.expect_status(0)


@three
@pytest.mark.gpu  # test_watch.py has these on the stand-in
@pytest.mark.parametrize("fault", matrix.FAULTS)
def test_ranks_notice_each_others_faults(job, fault):
    support.PATIENCE *= PROMPTLY / 2  # the call under test is often the one in which NCCL connects
    matrix.run(job, fault, across=False)


@two
def test_nccl_finds_no_fault_with_the_pointers_that_it_is_given(job):
    os.environ["NCCL_CHECK_POINTERS"] = "1"
    with job.init() as comm:
        x = pynccl.full(2, comm.rank + 1)
        gathered, reduced = comm.gather(x, root=1), comm.reduce(x, root=1)
        scattered = comm.scatter(x if comm.rank else None, root=1, out=pynccl.zeros((), int))
        assert scattered.item() == 2 and comm.broadcast(x).tolist() == [1, 1]
        assert not comm.rank or (gathered.tolist(), reduced.tolist()) == ([[1, 1], [2, 2]], [3, 3])
