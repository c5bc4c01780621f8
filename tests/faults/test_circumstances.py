"""A job that is suspended, has no deadline, or runs out of file descriptors."""

import contextlib
import math
import os
import resource
import signal
import time
from pathlib import Path

import pytest
from faults.support import (
    SHORT,
    all_reduce,
    either_kind,
    eventually,
    gpus,
    host,
    on,
    ones,
    raises_at_deadline,
    raises_within,
    warm_up,
)

import pynccl
from pynccl._devices.device import runtime_of
from pynccl._engines.host import HostEngine


def suspend(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T")
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)


@on(host(2), gpus())
@pytest.mark.parametrize(
    ("kind", "path"), [("numpy", "repeat"), ("array", "repeat"), ("array", "first")]
)
def test_time_spent_suspended_does_not_count_towards_the_timeout(job, kind, path):
    comm, x = job.init(timeout=1.5 * SHORT), ones(kind)
    warm_up(comm, x, path)
    if job.last:
        waiter = job.board.read("pid")
        time.sleep(0.1)
        suspend(waiter, 1.6 * SHORT)
        time.sleep(0.15)  # for it to look at its clock
    else:
        job.board.post("pid", os.getpid())
    assert all_reduce(comm, x).tolist() == [2] * 8


@on(host(2))
@either_kind
def test_the_timeout_runs_on_after_a_suspension(job, kind):
    comm = job.init(timeout=SHORT)
    if job.last:
        suspend(job.board.read("pid"), 0.4)
    else:
        job.board.post("pid", os.getpid())
        with raises_at_deadline():
            all_reduce(comm, ones(kind))
    job.meet()


@on(host(2))
def test_the_engine_without_a_deadline_waits_and_still_notices_a_death(job):
    engine = HostEngine(runtime_of(pynccl.Device("cpu")), job.rank, 2, math.inf)
    identifier = bytes(job.init_options()["unique_id"])
    time.sleep(0.2 * job.last)
    engine.join(identifier, "init")
    time.sleep(0.2 * job.last)
    assert engine.share(bytes([7 + job.rank])) == b"\7"
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError):
        engine.share(b"x")


@contextlib.contextmanager
def descriptors_left(count):
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(1))
    for _ in range(count):
        os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@on(host(3))
@pytest.mark.parametrize(
    ("left", "starved", "first"),
    [(0, "all", 0), (1, "all", 0), (2, "all", 0), (3, "all", 0), (0, 1, 0), (1, 1, 0), (3, 1, 1)],
)
def test_split_without_file_descriptors_fails_at_once_on_every_rank(job, left, starved, first):
    """The `first` rank to arrive makes the shared memory, which takes more descriptors."""
    comm, join = job.init(), HostEngine.join

    def join_late(*arguments):
        time.sleep(0.3 * (job.rank != first))
        return join(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostEngine, "join", join_late)
        with (
            descriptors_left(left if starved in ("all", job.rank) else 30),
            raises_within(5, pynccl.Error, f"split on rank {job.rank}: .*Too many open files"),
        ):
            comm.split(0)
    with comm.split(0) as child:
        assert all_reduce(child, ones("numpy")).tolist() == [3] * 8
