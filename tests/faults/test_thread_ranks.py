"""Ranks as threads of one process, where ThreadSanitizer can see all of them at once."""

import concurrent.futures
import contextlib
import random
import threading
import time

import numpy as np
import pytest
from faults.support import PATIENCE, SHORT, either_kind, host, ones, registrable

import pynccl

pytestmark = pytest.mark.skipif(not host(), reason="the host backend was not chosen")


def on_threads(function, size, timeout=30 * PATIENCE):
    """Unlike `spawn`, this leaves the other ranks alone when one fails."""
    identity = pynccl.unique_id("host")

    def rank(number):
        with pynccl.init(rank=number, size=size, unique_id=identity, timeout=timeout) as comm:
            return function(comm)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


def every_call(comm, kind, count):
    rank, size = comm.rank, comm.size
    rows = np.arange(size * size * count).reshape(size, size, count)
    x = rows[rank] if kind == "numpy" else pynccl.asarray(rows[rank], device="cpu")
    root, left = size - 1, (rank - 1) % size
    pairs = [
        (comm.all_reduce(x), rows.sum(0)),
        (comm.reduce(x, "max", root=root), rows.max(0) if rank == root else None),
        (comm.reduce_scatter(x), rows.sum(0)[rank]),
        (comm.broadcast(x, root=root), rows[root]),
        (comm.all_gather(x), rows),
        (comm.gather(x, root=root), rows if rank == root else None),
        (comm.scatter(x, root=root), rows[root, rank]),
        (comm.all_to_all(x), rows[:, rank]),
        (comm.scan(x), rows.cumsum(0)[rank]),
        (comm.all_gather_v(x[:rank])[0], np.concatenate([rows[r, :r] for r in range(size)])),
        (comm.send_recv(x, dest=(rank + 1) % size, source=left), rows[left]),
    ]
    for found, expected in pairs:
        assert np.array_equal(found, expected)


@either_kind
@pytest.mark.parametrize("size", [2, 5])
def test_every_call_at_every_length(kind, size):
    def work(comm):
        for count in (0, 1, 1, 1, 300, 120_000 // size):
            every_call(comm, kind, count)

    on_threads(work, size)


@pytest.mark.parametrize("size", [2, 3])
def test_windows_are_made_read_and_freed_while_other_ranks_do_the_same(size):
    def work(comm):
        left, right, count = (comm.rank - 1) % size, (comm.rank + 1) % size, size << 16
        for step in range(6):
            x = registrable(count)
            with comm.register(x, symmetric=True):
                x.fill(step + comm.rank)
                assert (comm.send_recv(x, dest=right, source=left) == step + left).all()
                assert comm.all_gather(x)[:, -1].tolist() == list(range(step, step + size))
                assert (comm.all_reduce(x, "max", out=x) == step + size - 1).all()
                x.fill(-1)

    on_threads(work, size)


def test_ranks_that_fall_asleep_are_woken():
    def work(comm):
        pauses = random.Random(comm.rank)
        for step in range(100):
            time.sleep(pauses.choice([0, 0, 1e-4, 3e-4, 1e-3]))
            assert comm.all_reduce(step) == 4 * step
            other = comm.rank ^ 1
            assert comm.send_recv(step + comm.rank, dest=other, source=other) == step + other

    on_threads(work, 4)


def test_many_transfers_share_a_senders_slots():
    def work(comm):
        peers = list(range(comm.size)) * 3
        outs = [np.empty(20_000, int) for _ in peers]
        with pynccl.group():
            for turn, (peer, out) in enumerate(zip(peers, outs, strict=True)):
                comm.send(np.full(20_000, 100 * comm.rank + turn // comm.size), peer)
                comm.recv(out, peer)
        for turn, (peer, out) in enumerate(zip(peers, outs, strict=True)):
            assert (out == 100 * peer + turn // comm.size).all()

    on_threads(work, 6)


def test_two_communicators_on_many_streams():
    def work(comm):
        with comm.split(0, -comm.rank) as other:
            x = pynccl.ones(30_000, "int64", device="cpu")
            for _ in range(10):
                with pynccl.Stream("cpu"):
                    y = comm.all_reduce(x)
                    pynccl.Event(timing=True).record()
                with pynccl.Stream("cpu"):
                    other.all_reduce(y.copy(), "max", out=x)
            assert (x.numpy() == 3**10).all()

    on_threads(work, 3)


@either_kind
@pytest.mark.parametrize("seed", range(6))
def test_an_abort_at_a_random_moment_stops_everybody(kind, seed):
    choices = random.Random(seed)
    victim, moment = choices.randrange(3), choices.uniform(0, 0.03)

    def work(comm):
        aborter = threading.Timer(moment, comm.abort if comm.rank == victim else comm.history)
        aborter.start()
        # The victim may be between two calls, and then its communicator is simply closed.
        expected = (pynccl.Error, ValueError) if comm.rank == victim else pynccl.PeerLostError
        with pytest.raises(expected, match=r"aborted|closed"):
            while True:
                every_call(comm, kind, 3000)
        aborter.join()
        if comm.rank != victim:
            with comm.shrink([victim]) as survivors:
                every_call(survivors, kind, 10)

    on_threads(work, 3)


@either_kind
@pytest.mark.parametrize("fault", ["mismatch", "transfer", "deadlock"])
def test_a_failure_reaches_every_thread(kind, fault):
    def work(comm):
        x = ones(kind, 1 + comm.rank)
        with pytest.raises(pynccl.MismatchError):
            if fault == "mismatch":
                comm.all_reduce(x)
            elif fault == "transfer":
                comm.send_recv(x, dest=(comm.rank + 1) % 3, source=(comm.rank - 1) % 3)
            else:
                comm.send(x, (comm.rank + 1) % 3)
            comm.barrier()

    on_threads(work, 3)


def test_a_deadline_stops_a_stream_while_others_look_on():
    over = threading.Event()

    def work(comm):
        if comm.rank:
            while not over.wait(0.01):
                comm.history()
            return
        with contextlib.ExitStack() as stack, pytest.raises(pynccl.CommTimeoutError):
            stack.callback(over.set)
            comm.all_reduce(ones("array")).wait()

    on_threads(work, 2, timeout=SHORT)
