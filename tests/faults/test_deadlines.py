"""Every wait ends at the deadline, with a message that says where, and none ends before it."""

import contextlib
import threading
import time
import warnings

import numpy as np
import pytest
from faults.support import (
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
    warm_up,
    within,
    without_sites,
)
from standin import Fault

import pynccl


@on(host(4))
@either_kind
@pytest.mark.parametrize("path", ["first", "repeat"])
def test_host_says_who_has_not_arrived_and_what_they_last_called(job, kind, path):
    comm, x = job.init(timeout=SHORT), ones(kind, 6).reshape(2, 3)
    calls = 1 if path == "first" else 4
    for _ in range(calls - 1):
        all_reduce(comm, x)
    comm.broadcast(np.int8(7), root=1)
    if job.rank < 2:
        with raises_at_deadline() as caught:
            all_reduce(comm, x)
        call = "all_reduce(count=6, op=sum, shape=(2, 3), dtype=float32)"
        last = "broadcast(count=1, root=1, shape=(), dtype=int8)"
        lines = without_sites(caught.value).splitlines()
        assert isinstance(caught.value, TimeoutError)
        assert lines[0].startswith(f"call {calls + 1}, {call}, on rank {job.rank}: timed out after")
        assert lines[1:4] == [
            "Not arrived: ranks 2, 3. Last call:",
            f"  ranks 2, 3: {last}",
            "Latest calls:",
        ]
        assert lines[-3:-1] == [f"  {calls}: {last} done", f"  {calls + 1}: {call} pending"]
    job.meet()


@on(host(2))
@either_kind
def test_a_rank_that_comes_too_late_is_told_that_the_other_gave_up(job, kind):
    comm = job.init(timeout=SHORT)
    if not job.last:
        with raises_at_deadline():
            all_reduce(comm, ones(kind, 1 << 16))
    job.meet()
    if job.last:
        with raises_within(2, pynccl.PeerLostError, "rank 0 (gave up|.* met its deadline)"):
            all_reduce(comm, ones(kind, 1 << 16))


@on(host(2), gpus(), non_blocking(), mpi())
def test_the_deadline_is_for_one_call_and_not_for_the_queue(job):
    comm, x = job.init(timeout=SHORT), ones("array")
    warm_up(comm, x)
    results = []
    for _ in range(4):
        time.sleep(0.3 * SHORT * job.last)
        results.append(comm.all_reduce(x))
    assert results[-1].tolist() == [2] * 8


def prepared_call(comm):
    x = ones("array")
    call = comm.prepare("all_reduce", x, out=x)
    for _ in range(2000):  # more than a launch queue holds
        call()


def started_group(comm):
    with pynccl.group(wait=False) as work:
        comm.all_reduce(np.ones(8, "float32"))
    work.wait()


def other_stream(comm):
    stream = pynccl.Stream()
    comm.all_reduce(ones("array"), stream=stream)
    stream.wait()


def event(comm):
    comm.all_reduce(ones("array"))
    comm.stream.record().wait()


def close(comm):
    comm.all_reduce(ones("array"))
    comm.close()


WAITS = {
    "a full queue": prepared_call,
    "work": started_group,
    "stream": other_stream,
    "event": event,
    "close": close,
    "recv": lambda comm: comm.recv(np.ones(1), 1),
    "split": lambda comm: comm.split(0),
}


@on(host(2), gpus())
@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_has_the_deadline(job, wait):
    comm = job.init(timeout=SHORT)
    warm_up(comm, ones("array"))
    if not job.last:
        with raises_at_deadline("on rank 0"):
            WAITS[wait](comm)
    job.meet()


@on(host(2), gpus())
def test_a_timeout_given_to_wait_leaves_the_work_running(job):
    comm = job.init()
    warm_up(comm, ones("numpy"), "group")
    if job.last:
        job.meet()
    with pynccl.group(wait=False) as work:
        result = comm.all_reduce(ones("numpy"))
    if not job.last:
        with raises_within(1, pynccl.CommTimeoutError, "it goes on"):
            work.wait(0.05)
        job.meet()
    work.wait()
    assert result.tolist() == [2] * 8


@on(host(), gpus(), non_blocking())
def test_init_ends_when_a_rank_never_comes(job):
    options = job.init_options()
    if not job.last:
        detail = "NCCL was still waiting" if job.on_gpu else "Missing: rank 2"
        with raises_within(3, pynccl.CommTimeoutError, f"init on rank {job.rank}: .*{detail}"):
            pynccl.init(timeout=SHORT, **options)
        if job.place.options:
            eventually(lambda: job.gpu.usage().communicators == 0)
    job.meet()


@on(gpus(), non_blocking())
@pytest.mark.parametrize("function", ["ncclCommInitRankConfig", "ncclCommSplit", "ncclAllReduce"])
def test_a_stall_inside_nccl_meets_the_deadline_and_is_cleaned_up_if_it_ends(job, function):
    job.gpu.plan(Fault(function, stall_ms=None))
    with contextlib.ExitStack() as stack:
        with pytest.raises(pynccl.CommTimeoutError, match=f"on rank {job.rank}"), within(5):
            comm = stack.enter_context(job.init(timeout=SHORT))
            comm.split(0) if function == "ncclCommSplit" else comm.all_reduce(1.0)
        assert job.gpu.stalled_threads() == 1
    job.meet()
    job.gpu.clear_faults()
    eventually(lambda: threading.active_count() == 1)  # the workers have done all they were given
    assert job.gpu.usage().communicators == 0
    job.meet()


@on(gpus(), non_blocking())
@pytest.mark.parametrize("function", ["ncclCommRevoke", "ncclCommAbort", "ncclCommDestroy"])
def test_a_stall_in_teardown_is_left_behind(job, function):
    comm = job.init(timeout=SHORT)
    job.gpu.plan(Fault(function, stall_ms=None))
    if function == "ncclCommDestroy":  # it may only be waiting for the other ranks
        with within(4), warnings.catch_warnings(action="error"):
            comm.close()
    else:
        with within(4), pytest.warns(RuntimeWarning, match="left behind"):
            comm.abort()
    assert job.gpu.stalled_threads() == 1
    job.expect_status(0)  # and the process can exit


@on(gpus())
def test_a_result_raises_even_if_the_revocation_stalls(job):
    comm, x = job.init(timeout=SHORT, watch=False), ones("array")
    warm_up(comm, x)
    job.gpu.plan(Fault("ncclCommRevoke", stall_ms=None))
    job.lose_last_rank()
    with raises_within(6, pynccl.CommTimeoutError):
        all_reduce(comm, x)
    with within(4), warnings.catch_warnings(action="ignore"):
        comm.close()
    job.expect_status(0)


@on(gpus())
def test_a_revocation_that_fails_is_followed_by_an_abort(job):
    comm, x = job.init(timeout=SHORT), ones("array")
    warm_up(comm, x)
    job.gpu.plan(Fault("ncclCommRevoke", code=3))
    if not job.last:
        with raises_at_deadline():
            all_reduce(comm, x)
        eventually(lambda: job.gpu.usage().communicators == 0)
    job.meet()


@on(gpus(1))
@pytest.mark.parametrize(("method", "function"), [("close", "Destroy"), ("abort", "Abort")])
def test_a_teardown_that_fails_only_warns(job, method, function):
    comm = job.init()
    job.gpu.plan(Fault(f"ncclComm{function}", code=2))
    with pytest.warns(RuntimeWarning, match=f"could not free the communicator.*{function}"):
        getattr(comm, method)()


@on(host(2), gpus())
def test_a_call_that_is_queued_behind_another_communicator_does_not_time_out(job):
    first, x = job.init(timeout=SHORT), ones("array")
    second = first.split(0)
    warm_up(first, x), warm_up(second, x)
    for _ in range(4):
        time.sleep(0.4 * SHORT * job.last)
        first.all_reduce(x, "sum", out=x)
    assert second.all_reduce(x).tolist() == [32] * 8


@on(host(2), gpus())
def test_short_waits_add_up_to_the_deadline(job):
    comm = job.init(timeout=SHORT)
    warm_up(comm, ones("numpy"))
    if not job.last:
        with pynccl.group(wait=False) as work:
            comm.all_reduce(ones("numpy"))
        with raises_at_deadline("without progress"):
            while comm._state.failure is None:
                with contextlib.suppress(*[pynccl.CommTimeoutError] * comm._state.ready):
                    work.wait(0.1)
            work.wait()
    job.meet()
