"""What NVIDIA's own libnccl does when things go wrong, and the stand-in NCCL does not."""

import os
import warnings

import numpy as np
import pytest
import standin
from faults.support import SHORT, eventually, gpus, on, ones, raises_within, warm_up
from streams.support import Graph

import pynccl

pytestmark = pytest.mark.slow
wheel = gpus(library="wheel")


@on(wheel, gpus(library="wheel", nccl_version=22809))
def test_calls_that_would_fill_the_launch_queue_meet_the_deadline(job):
    comm, x = job.init(), ones("array", 1024)
    warm_up(comm, x)
    comm._state.timeout = SHORT
    if not job.last:
        with raises_within(5, pynccl.CommTimeoutError):
            for _ in range(2000):
                comm.all_reduce(x, out=x)
    job.meet()
    comm.abort()


@on(wheel)
def test_a_second_graph_does_not_inherit_the_mapping_of_freed_memory(job):
    comm, stream = job.init(), pynccl.Stream()
    for value in (1, 2, 3):
        x = pynccl.empty(1 << 20, "i4", registrable=True)
        x.fill(value * job.last)
        x.wait()
        with Graph(stream) as graph:
            comm.send(x, 0, stream=stream) if job.last else comm.recv(x, 1, stream=stream)
        with graph.replays() as replay:
            replay()
            stream.wait()
        assert (x == value).all()
        del x
        eventually(lambda: not comm._state.engine.has_graphs())
        pynccl.empty_cache()
        job.meet()


@on(gpus(library="wheel", sockets=True))
def test_a_rank_that_closes_early_is_named_over_sockets(job):
    comm, x = job.init(), ones("numpy")
    warm_up(comm, x)
    if job.last:
        comm.close()
    job.meet()
    if not job.last:
        with raises_within(3, pynccl.PeerLostError, "rank 1 .*closed") as caught:
            comm.all_reduce(x)
        assert caught.value.ranks == [1]


@on(wheel)
def test_ranks_with_different_releases_are_told_that_they_must_be_equal(job):
    if job.last:
        older = standin.environment(library="wheel", nccl_version=22809)
        os.environ["PYNCCL_NCCL_LIBRARY"] = older["PYNCCL_NCCL_LIBRARY"]
    release = "2.28.9" if job.last else "2.32.7"
    with pytest.raises(pynccl.Error, match=f"same release of NCCL, and this one has {release}"):
        job.init(handshake=False, timeout=3 * SHORT)
    job.meet()


@on(wheel)
def test_aborting_one_of_two_hung_communicators_blames_the_other_and_no_rank(job):
    first = job.init()
    second = first.split(0)
    for comm in (first, second):
        warm_up(comm, ones("array"))
    if not job.last:
        for comm in (first, second):
            comm.all_reduce(pynccl.asarray(np.ones(8, "f4"), device=comm.device))
        with pytest.warns(RuntimeWarning, match="another communicator has calls in flight"):
            first.abort()
    job.meet()
    with warnings.catch_warnings(action="error"):  # NCCL's abort waits for the other rank's
        first.abort()
        second.abort()
