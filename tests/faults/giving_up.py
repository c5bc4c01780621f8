"""One rank gives up with a call in flight. No rank may then get a value other than the right one.

A case is the body of every rank of a job of three. Rank 0 makes a call and gives up. Rank 2 is the
reason: it has not come yet, is killed, or makes another call. Rank 1 makes the call before rank 0
and looks only afterwards ("early"), waits in it all along, or makes it once rank 0 is gone.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest

import pynccl
from pynccl._engines import nccl

SIZE = 3
COUNTS = {
    "small": 2,
    "large": 1 << 17,
}  # in each row: NCCL's LL protocol, and Simple in several steps


def ring(comm, x):
    return comm.send_recv(x, dest=(comm.rank + 1) % SIZE, source=(comm.rank - 1) % SIZE)


def chain(comm, x, *order):
    """Sends and recvs that pass the first rank's array along, each waiting on the stream alone."""
    place = order.index(comm.rank)
    x = comm.recv(pynccl.zeros_like(x), order[place - 1]) if place else x
    if place + 1 < SIZE:
        comm.send(x, order[place + 1])
    return x


def two_in_a_group(comm, x):
    with pynccl.group():
        comm.broadcast(x, root=1)
        return comm.all_reduce(x)


# Each call, and the result of a rank from the inputs of all.
CALLS = {
    "all_reduce": (lambda c, x: c.all_reduce(x), lambda xs, r: sum(xs)),
    "reduce": (lambda c, x: c.reduce(x, root=2), lambda xs, r: sum(xs) if r == 2 else None),
    "reduce_scatter": (lambda c, x: c.reduce_scatter(x), lambda xs, r: sum(xs)[r]),
    "broadcast": (lambda c, x: c.broadcast(x, root=2), lambda xs, r: xs[2]),
    "broadcast from it": (lambda c, x: c.broadcast(x, root=0), lambda xs, r: xs[0]),
    "all_gather": (lambda c, x: c.all_gather(x), lambda xs, r: xs),
    "gather": (lambda c, x: c.gather(x, root=2), lambda xs, r: xs if r == 2 else None),
    "scatter": (lambda c, x: c.scatter(x, root=0), lambda xs, r: xs[0][r]),
    "all_to_all": (lambda c, x: c.all_to_all(x), lambda xs, r: [x[r] for x in xs]),
    "scan": (lambda c, x: c.scan(x), lambda xs, r: sum(xs[: r + 1])),
    "send_recv": (ring, lambda xs, r: xs[r - 1]),
    "send": (lambda c, x: chain(c, x, 0, 2, 1), lambda xs, r: xs[0]),
    "recv": (lambda c, x: chain(c, x, 2, 0, 1), lambda xs, r: xs[2]),
    "group": (two_in_a_group, lambda xs, r: sum(xs)),
}

# What the errors of the other ranks must say, since they keep the first cause.
WAYS = {
    "deadline": "timed out",
    "abort": "rank 0 .*raised an exception or aborted",
    "Ctrl-C": "rank 0 .*KeyboardInterrupt",
    "exception": "rank 0 .*raised an exception or aborted",
    "killed peer": "rank 2 .*was killed",
    "mismatch": "differ|circle",
}


class Case(NamedTuple):
    way: str
    call: str
    count: str
    timing: str  # of rank 1


def sample(seed, rounds):
    """Each call meets each way `rounds` times. In 6 rounds, that is at every count and timing."""
    rng, cases = random.Random(seed), []
    variants = list(itertools.product(COUNTS, ("early", "waiting", "late")))
    for way, call in itertools.product(WAYS, CALLS):
        cases += [Case(way, call, *variant) for variant in rng.sample(variants, rounds)]
    rng.shuffle(cases)
    return cases


def inputs(count, turn):
    """They differ in every turn, so that what an earlier call left behind is never right."""
    rows = np.arange(SIZE * count, dtype="f4").reshape(SIZE, count) % 251
    return [rows + 1000 * turn + 100 * rank for rank in range(SIZE)]


def check(case, rank, result, turn):
    expected = CALLS[case.call][1](inputs(COUNTS[case.count], turn), rank)
    if expected is not None:
        assert np.array_equal(np.ravel(result), np.ravel(expected)), f"{case}: a wrong value"


def runs(cases):
    """The cases in lists that one job can run, since it ends when a rank is killed."""
    found = [[]]
    for case in cases:
        found[-1].append(case)
        if case.way == "killed peer":
            found.append([])
    return [each for each in found if each]


def run_all(job, cases, *, far=None, hosts=None):
    """`far` is a rank on a second machine: one of two `hosts`, or else only by its name."""
    if far is not None:
        hosts[job.rank == far].enter() if hosts else job.move_to(int(job.rank == far))
    # NVIDIA's abort stops the kernels at once, but returns only when the other ranks abort too.
    nccl.ABORT_SECONDS = 0.25
    for number, case in enumerate(cases):
        print(case, flush=True) if job.rank == 0 else None
        run(job, case, number)


def run(job, case, number):
    comm = job.init()
    call = CALLS[case.call][0]

    def launch(turn):
        x = inputs(COUNTS[case.count], turn)[job.rank]
        return call(comm, pynccl.asarray(x, device=comm.device))

    check(case, job.rank, launch(1), 1)  # NCCL connects
    comm.barrier()
    job.meet()
    gone, launched = f"gone-{number}", f"launched-{number}"
    if job.rank == 0:
        if case.timing != "late":
            job.board.read(f"{launched}-1")
        give_up(job, comm, case, launch, launched)
        job.board.post(gone)
    elif job.last and case.way == "killed peer":
        job.board.read(f"{launched}-0")
        job.die()
    else:
        with outcome(job, case):
            if job.last and case.way == "mismatch":
                job.board.read(f"{launched}-0")
                comm.all_reduce(np.ones(5, "i8"), "max")
                pytest.fail(f"{case}: a call that no other rank made has returned")
            if job.last or case.timing == "late":
                job.board.read(gone)
            try:
                result = launch(2)
            finally:
                job.board.post(f"{launched}-{job.rank}")
            if case.timing == "early":
                job.board.read(gone)
            check(case, job.rank, result, 2)
            comm.barrier()
    job.meet(range(SIZE - (case.way == "killed peer")))
    comm.abort()


@contextlib.contextmanager
def outcome(job, case):
    """A rank may get its result, but its barrier needs the rank that gave up."""
    with pytest.raises(pynccl.Error, match=WAYS[case.way]) as caught:
        yield
    if case.way == "killed peer":
        assert caught.value.ranks == [2], caught.value


def give_up(job, comm, case, launch, launched):
    def start():
        result = launch(2)
        job.board.post(f"{launched}-0")
        return result

    if case.way == "abort":
        start()
        time.sleep(0.02)  # for its kernel to start
        comm.abort()
    elif case.way == "exception":
        with contextlib.suppress(ZeroDivisionError), comm:
            start()
            raise ZeroDivisionError
    elif case.way == "Ctrl-C":
        start()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            comm.barrier()  # a blocking call, behind the one in flight
    else:
        if case.way == "deadline":
            comm._state.timeout = 0.2
        with outcome(job, case):
            check(case, 0, start(), 2)
            comm.barrier()
    comm._state.await_halt()
    comm._state.engine.await_halt()  # by now its kernels have sent whatever they send
