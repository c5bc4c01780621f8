"""`check=True` makes a launch call by call, with a wait for the other ranks before each."""

import contextlib
import random
import signal
import time

import numpy as np
import pytest
from faults.support import SHORT, eventually, gpus, mpi, on

import pynccl

checked = on(gpus(options={"check": True}), mpi(check=True))


@on(gpus(1, options={"check": True}), mpi(1, check=True))
def test_a_signal_handler_may_abort_at_any_point(job):
    rng, x = random.Random(0), np.ones(4)
    with job.init() as comm:
        for _ in range(40):
            doomed = comm.split(0)
            signal.signal(signal.SIGALRM, lambda *_, doomed=doomed: doomed.abort())
            with pytest.raises((pynccl.Error, ValueError), match=r"aborted|closed"):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.002, 0.004))
                while True:
                    doomed.all_reduce(x, out=x)


@checked
def test_each_call_of_a_group_has_the_whole_deadline(job):
    xs = np.ones((4, 2))
    with job.init(timeout=SHORT) as comm:
        with contextlib.nullcontext() if job.last else pynccl.group():
            for x in xs:
                time.sleep(0.35 * SHORT * job.last)
                comm.all_reduce(x, out=x)
        assert (xs == 2).all()


@checked
def test_a_mismatch_leaves_the_call_before_it_good(job):
    comm, x = job.init(), pynccl.ones(4).wait()
    comm.all_reduce(x, out=x, stream=pynccl.Stream())
    with pytest.raises(pynccl.MismatchError):
        comm.all_reduce(np.ones(4), "min" if job.last else "max")
    assert x.tolist() == [2] * 4
    job.meet()
    comm.abort()


@on(gpus(), mpi())
def test_a_group_may_have_calls_of_an_unchecked_communicator_too(job):
    x, y = np.ones(4), np.full(4, float(job.rank))
    with job.init() as plain, job.init(check=True) as comm:
        with contextlib.nullcontext() if job.last else pynccl.group():
            comm.all_reduce(x, out=x)
            plain.send(y, 0) if job.last else plain.recv(y, 1)
        assert (x.tolist(), y.tolist()) == ([2] * 4, [1] * 4)


@checked
def test_ranks_on_two_machines_may_group_their_calls_unequally(job):
    job.move_to(job.rank)
    mine, peer = random.Random(job.rank), 1 - job.rank
    with job.init() as comm:
        for step in range(12):
            x = np.full((3, 2), step + job.rank)[:, 0]
            way = pynccl.group(wait=step % 2 == 0) if mine.random() < 0.6 else None
            with way or contextlib.nullcontext():
                tree = comm.all_reduce({"x": x, "ones": np.ones(2)})
                gathered = comm.all_gather(pynccl.asarray(x))
                theirs = comm.send_recv(x, dest=peer, source=peer)
            assert tree["x"].tolist() == [2 * step + 1] * 3 and theirs.tolist() == [step + peer] * 3
            assert gathered.tolist() == [[step] * 3, [step + 1] * 3]


@on(gpus(options={"check": True}))
def test_closing_frees_the_pinned_memory_of_the_checks(job):
    with job.init() as comm:
        comm.all_reduce(pynccl.ones(4)).wait()
    eventually(lambda: job.gpu.usage().communicators == 0)
    pynccl.empty_cache()
    assert job.gpu.usage().pinned_bytes == 0
