"""What must hold on two machines, whatever the calls and whatever the network does.

Each scenario is the body of every rank of a job of three. The last has a machine to itself.
With arguments, this file is one rank of such a job under mpiexec.
"""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from faults.matrix import rows
from faults.support import Board, Rank, raises_within

import pynccl
from pynccl._engines import nccl
from pynccl._watch import relay

SIZE = 3
WIDTHS = {"small": 2, "large": 1 << 16}  # of a row


def _usual(comm, x):
    return comm.all_reduce(x((6,)))


# The call of the odd rank, and that of the others. `x` makes an array with those leading axes.
COLLECTIVES = {
    "kind": (lambda c, x: c.broadcast(x((6,))), _usual),
    "dtype": (lambda c, x: c.all_reduce(x((6,), "i4")), _usual),
    "count": (lambda c, x: c.all_reduce(x((5,))), _usual),
    "nothing": (lambda c, x: c.all_reduce(x((0,))), _usual),
    "shape": (lambda c, x: c.all_reduce(x((2, 3))), lambda c, x: c.all_reduce(x((3, 2)))),
    "op": (lambda c, x: c.all_reduce(x((6,)), "prod"), _usual),
    "root": (lambda c, x: c.broadcast(x((6,)), root=2), lambda c, x: c.broadcast(x((6,)))),
    "ordered": (lambda c, x: c.scan(x((6,))), _usual),
    "counts": (
        lambda c, x: c.gather_v(x((2,)), recv_counts=[2, 2, 2], root=1)[0],
        lambda c, x: c.gather_v(x((2,)), recv_counts=[2, 2, 2], root=0)[0],
    ),
}
# What rank 0 sends to the last rank, which expects `x((2, 3))`.
TRANSFERS = {"sent dtype": ((2, 3), "i4"), "sent more": ((7,),), "sent less": ((1,),)}
TRANSFERS["sent shape"] = ((3, 2),)


class Case(NamedTuple):
    how: str
    width: str
    grouped: bool


CASES = list(itertools.starmap(Case, itertools.product(COLLECTIVES | TRANSFERS, WIDTHS, (0, 1))))


def _init(job, blocked):
    """With `blocked`, each watch listens where no other machine reaches it."""
    with contextlib.ExitStack() as stack:
        if blocked:
            stack.enter_context(mock.patch.object(relay, "own_address", return_value="127.0.0.1"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        comm = job.init()
    assert (comm._state.watcher.remote is None) == blocked
    return comm


def _differ(job, case, blocked, rng):
    comm, odd, on_device = _init(job, blocked), rng.choice([1, 2]), rng.random() < 0.5

    def x(shape, dtype="f4"):
        values = np.ones((*shape, WIDTHS[case.width]), dtype)
        return pynccl.asarray(values, device=comm.device) if on_device else values

    def make(call):
        with pynccl.group() if case.grouped else contextlib.nullcontext():
            if case.grouped:
                comm.all_gather(x((1,)))
            result = call()
        comm.stream.wait()
        return result

    if case.how in COLLECTIVES:
        own, usual = COLLECTIVES[case.how]
        if rng.random() < 0.5:  # so that only the odd call has to connect
            make(lambda: usual(comm, x))
        with raises_within(10, pynccl.MismatchError) as caught:
            make(lambda: (own if job.rank == odd else usual)(comm, x))
        if job.backend == "mpi" or not blocked:
            table = rows(caught.value)
            assert table[odd] != table[0] and "across.py" in table[odd], caught.value
    elif job.last:
        with raises_within(10, pynccl.MismatchError, "a send and its recv differ"):
            make(lambda: comm.recv(x((2, 3)), 0))
    else:  # a sender is handed nothing, so it need not hear of it
        on_device = True
        with contextlib.suppress(pynccl.MismatchError), pynccl.group(wait=False):
            if case.grouped:
                comm.all_gather(x((1,)))
            if job.rank == 0:
                comm.send(x(*TRANSFERS[case.how]), 2)
    job.meet()
    comm.abort()


def mismatches(job, blocked, cases=CASES):
    nccl.ABORT_SECONDS = 0.25  # NVIDIA's abort returns only when the other ranks abort too
    rng = random.Random(len(cases))
    for case in cases:
        print(case, flush=True) if job.rank == 0 else None
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            _differ(job, case, blocked, rng)


def equal_addresses(job):
    """The watches of both machines get the same address and port, so each would reach itself."""
    create = socket.create_server

    def on_a_fixed_port(address, **options):
        return create((address[0], 20000 + job.rank % 2), **options)

    with mock.patch.object(socket, "create_server", on_a_fixed_port):
        comm = _init(job, blocked=True)
    assert comm.all_reduce(1) == SIZE
    comm.close()


@contextlib.contextmanager
def firewall(job, rule):
    """On the last rank's machine, for all that comes in or goes out by the cable."""
    chains = "".join(
        f'chain {hook} {{ type filter hook {hook} priority 0; {side}ifname != "lo" {rule}; }}\n'
        for hook, side in (("input", "i"), ("output", "o"))
    )

    def lift():
        subprocess.run(["nft", "flush", "ruleset"], check=True)

    job.meet()
    if job.last:
        subprocess.run(
            ["nft", "-f", "-"], input=f"table inet t {{\n{chains}}}\n", text=True, check=True
        )
    job.meet()
    try:
        yield lambda seconds: job.last and threading.Timer(seconds, lift).start()
    finally:
        job.last and lift()


def bad_network(job):
    comm = job.init()

    def all_reduce(late=0.0, count=4):
        time.sleep(late * job.last)
        assert (comm.all_reduce(np.full(count, job.rank + 1.0)) == 6).all()

    def to_rank_0(late):
        time.sleep(late * (job.rank == 1))
        with pynccl.group():
            for peer in () if job.rank else (1, 2):
                comm.recv(np.zeros(1), peer)
            comm.send(np.ones(1), 0 if job.rank else None)

    all_reduce(), all_reduce(count=1 << 16), to_rank_0(0)
    with firewall(job, "numgen random mod 20 == 0 drop"):
        all_reduce(late=2), all_reduce(count=1 << 16)
    with firewall(job, "drop") as lift_after:
        lift_after(5)
        all_reduce()
    with firewall(job, "tcp flags & (syn | ack) == syn reject with tcp reset"):
        all_reduce(late=4)

    # The last rank does its part and closes while nothing gets through. Then its port refuses.
    if job.last:
        to_rank_0(0)
        time.sleep(0.2)
    meanwhile = threading.Thread(
        target=lambda: job.last or job.board.post(f"got-{job.rank}", to_rank_0(5))
    )
    meanwhile.start()
    with firewall(job, "drop") as lift_after:
        lift_after(2)
        job.last and comm.close()
        meanwhile.join()
        assert job.last or job.board.has(f"got-{job.rank}")
    job.meet()
    comm.close()


def cut_in_a_long_call(job):
    """All ranks have agreed on it, and then the network fails."""
    comm, x = job.init(), np.ones(1 << 23)
    comm.all_reduce(x[: 1 << 16])
    comm._state.timeout = comm._state.engine.timeout = 2
    with firewall(job, "meta length > 1000 drop"), raises_within(10, pynccl.Error, "timed out"):
        try:
            comm.all_reduce(x, out=x)
        finally:
            job.meet()


def checked_and_deferred(job):
    """With `check=True`, groups return before the last rank has made any call."""
    comm = job.init(check=True)
    ring = {"dest": (job.rank + 1) % SIZE, "source": (job.rank - 1) % SIZE}
    if job.last:
        job.board.read("returned-0"), job.board.read("returned-1")
    pending = []
    for step in range(4):
        x = np.full(3, step + job.rank)
        with pynccl.group(wait=False) as work:
            pending.append((work, comm.all_reduce(x), comm.send_recv(x, **ring)))
    job.board.post(f"returned-{job.rank}")
    for step, (work, total, passed_on) in enumerate(pending):
        work.wait()
        assert (total == SIZE * step + 3).all() and (passed_on == step + ring["source"]).all()
    with raises_within(10, pynccl.MismatchError):
        comm.all_reduce(np.ones(2 + job.last))
    job.meet()
    comm.abort()


def on_its_host(hosts, scenario, arguments, job):
    hosts[job.last].enter()
    scenario(job, *arguments)


def main(folder, scenario, *arguments):
    from mpi4py import MPI

    board = Board(Path(folder))
    job = Rank(board, board.read("place"), MPI.COMM_WORLD.rank)
    globals()[scenario](job, *map(int, arguments))
    board.post(f"passed-{job.rank}")
    for other in range(SIZE):  # the first to leave may end them all
        board.read(f"passed-{other}")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
