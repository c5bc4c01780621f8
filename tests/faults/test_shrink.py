"""The survivors carry on."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from faults.support import (
    SHORT,
    all_reduce,
    eventually,
    gpus,
    host,
    non_blocking,
    on,
    ones,
    raises_at_deadline,
    raises_within,
    warm_up,
)
from harness.worlds import ROOT
from standin import Fault

import pynccl

pytestmark = pytest.mark.thorough


def fail(job, path="repeat", *, watch=True):
    """A communicator that has lost its last rank, and knows it."""
    silent = job.on_gpu and not dict(job.place.gpu).get("remote_errors") and not watch
    comm, x = job.init(watch=watch, **{"timeout": SHORT} if silent else {}), ones("array")
    warm_up(comm, x, path)
    job.lose_last_rank()
    with pytest.raises(pynccl.CommTimeoutError if silent else pynccl.PeerLostError):
        all_reduce(comm, x)
    job.meet_survivors()
    return comm


def carry_on(job, comm):
    smaller = comm.shrink([job.size - 1])
    comm.close()
    assert (smaller.rank, smaller.size) == (job.rank, job.size - 1)
    assert smaller.all_gather(job.rank).tolist() == list(range(job.size - 1))
    warm_up(smaller, ones("array"))
    smaller.close()


@on(
    host(),
    gpus(3),
    gpus(3, remote_errors=True),
    non_blocking(3),
    non_blocking(3, remote_errors=True),
    gpus(3, nccl_version=21803),
    gpus(3, nccl_version=22803, remote_errors=True),
)
@pytest.mark.parametrize("watch", [True, False])
def test_survivors_shrink_after_a_failure(job, watch):
    carry_on(job, fail(job, watch=watch))
    eventually(lambda: not job.on_gpu or job.gpu.usage().communicators == 0)


@on(gpus(3), non_blocking(3))
def test_survivors_shrink_after_a_stall_in_the_first_connection(job):
    carry_on(job, fail(job, "first"))


@on(host(), gpus(3, remote_errors=True))
def test_only_some_survivors_may_have_noticed(job):
    comm = job.init()
    warm_up(comm, ones("numpy"))
    job.lose_last_rank()
    if job.rank == 0:
        with pytest.raises(pynccl.PeerLostError):
            comm.all_reduce(ones("numpy"))
    carry_on(job, comm)


@on(host())
def test_a_survivor_that_waits_for_one_that_is_shrinking_is_told_of_the_loss(job):
    comm = job.init()
    twin = comm.split(0)
    job.lose_last_rank()
    with raises_within(2, pynccl.PeerLostError, "rank 2 .* was killed"):
        comm.recv(np.empty(1), 0) if job.rank else twin.barrier()
    carry_on(job, comm)


@on(host(), gpus(3, remote_errors=True))
def test_shrinking_settles_a_failure_that_nobody_waited_for(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    job.lose_last_rank()
    spoilt = comm.all_reduce(x)
    with comm.shrink([2]) as smaller:
        comm.close()
        with pytest.raises(pynccl.PeerLostError):
            smaller.all_reduce(spoilt).numpy()


@on(host(4), gpus(4, remote_errors=True))
def test_a_job_can_lose_its_ranks_one_by_one(job):
    comm = job.init()
    while comm.size > 1:
        assert comm.all_gather(job.rank).tolist() == list(range(4 - comm.size, 4))
        if comm.rank == 0:
            job.die()
        with pytest.raises(pynccl.PeerLostError):
            comm.all_gather(job.rank)
        with comm:
            comm = comm.shrink([0])
    assert comm.all_reduce(5) == 5


@pytest.mark.worlds("host", "nccl", sizes=(4,))
def test_relatives_of_one_job_do_not_meet_by_mistake(comm):
    with comm.split(comm.rank % 2) as pair:
        for _ in range(2):
            if pair.rank == 1:
                with pair.shrink([0]) as alone:
                    assert alone.all_gather(comm.rank).tolist() == [comm.rank]
    for excluded in (1, 1, 3):
        if comm.rank != excluded:
            with comm.shrink([excluded]) as rest:
                assert set(rest.all_gather(comm.rank).tolist()) == {0, 1, 2, 3} - {excluded}


@on(gpus(3, options={"config": {"cgaClusterSize": 2}, "deterministic": True}))
def test_the_new_communicator_keeps_the_settings(job):
    comm = job.init()
    job.lose_last_rank()
    smaller = comm.shrink([2])
    assert job.gpu.calls()["ncclCommInitRankConfig"] == 2
    assert job.gpu.last_config()["cgaClusterSize"] == "2"
    assert smaller.device == comm.device
    assert smaller._state.deterministic


@on(gpus(3, devices=3))
def test_ranks_that_nccl_takes_for_separate_machines_still_meet(job):
    os.environ["NCCL_HOSTID"] = f"pretend{job.rank}"
    carry_on(job, fail(job))
    assert job.gpu.calls()["ncclCommShrink"] == 0


@on(gpus(3))
def test_every_survivor_learns_why_there_is_no_new_id(job):
    comm = job.init()
    job.lose_last_rank()
    job.gpu.plan(Fault("ncclGetUniqueId", code=2))
    with raises_within(2, pynccl.Error, "rank 0 could not make a unique id. ncclGetUniqueId"):
        comm.shrink([2])


@on(host(4))
def test_a_second_loss_is_reported_by_shrink_which_can_then_be_repeated(job):
    comm = job.init()
    if job.rank == 0:
        job.die()
    with pytest.raises(pynccl.PeerLostError):
        comm.barrier()
    if job.rank == 2:
        time.sleep(0.1)
        job.die()
    with raises_within(2, pynccl.PeerLostError, f"shrink on rank {job.rank}: rank 2 left") as lost:
        comm.shrink([0])
    with comm.shrink([0, *lost.value.ranks]) as rest:
        assert rest.all_gather(job.rank).tolist() == [1, 3]


@on(host())
def test_a_rank_that_dies_half_way_through_a_split_is_noticed(job):
    comm = job.init()
    if job.last:
        comm._state.engine.split = lambda *_: job.die()
    with raises_within(2, pynccl.PeerLostError, f"split on rank {job.rank}: rank 2 left") as lost:
        comm.split(0, -job.rank)
    assert lost.value.ranks == [2]
    job.meet_survivors()  # or the first to exit would be gone too


@on(host(), gpus(3))
def test_shrink_names_a_survivor_that_does_not_come(job):
    comm = job.init(timeout=SHORT)
    if job.rank == 1:
        with raises_at_deadline(r"shrink on rank 1: .*Missing: rank 2"):
            comm.shrink([0])
    job.meet()


@on(gpus(3), non_blocking(3))
def test_across_machines_nccl_shrinks(job):
    job.move_to(job.rank)
    carry_on(job, fail(job))
    assert job.gpu.calls()["ncclCommShrink"] == 1


@pytest.mark.parametrize(
    ("job", "path", "obstacle"),
    [
        (place, path, obstacle)
        for places, path, obstacle in [
            (gpus(3, remote_errors=True), "repeat", "cannot use the communicator again"),
            (gpus(3, remote_errors=True, nccl_version=21803), "repeat", "2.27 or later"),
            (gpus(3, remote_errors=True, nccl_version=22803), "repeat", "2.28.7 or later"),
            (gpus(3), "first", "stuck inside NCCL"),
        ]
        for place in places
    ],
    ids=str,
)
def test_across_machines_it_says_when_nccl_cannot(job, path, obstacle):
    job.gpu.need_standin_nccl()  # NVIDIA's has connected its rings during init
    job.move_to(job.rank)
    comm = fail(job, path)
    with raises_within(2, pynccl.Error, f"several machines.*{obstacle}.*call init again"):
        comm.shrink([2])


@pytest.mark.worlds("mpi", sizes=(2,))
def test_mpi_says_that_it_cannot_shrink(comm):
    with pytest.raises(pynccl.Error, match="the mpi backend cannot shrink"):
        comm.shrink([1 - comm.rank])
    assert comm.all_reduce(1) == 2


@pytest.mark.worlds("host", sizes=(2,))
def test_a_bad_exclusion_list_changes_nothing(comm):
    for exclude in ([], [comm.rank], [2], [-1], 1, ["1"], [0.5]):
        with pytest.raises((TypeError, ValueError), match=f"shrink on rank {comm.rank}: "):
            comm.shrink(exclude)
    assert comm.all_reduce(np.ones(1)) == 2


@pytest.mark.parametrize("place", host(4) + gpus(4, remote_errors=True), ids=str)
@pytest.mark.slow
def test_the_example_loses_a_rank_and_finishes(place):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "shrink.py"],
        env=os.environ | place.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "3 ranks carry on" in done.stdout
    assert done.stdout.endswith("the slope is 3.000\n")
