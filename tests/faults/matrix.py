"""The faults that ranks must notice in each other, on any backend and any number of machines.

Each is the body of every rank of a job of three. The last rank misbehaves. `seconds` is how soon
the others must know. With an argument, this file is one rank of such a job.
"""

import contextlib
import os
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from faults.support import Board, Rank, ones, raises_within, warm_up

import pynccl


def here():
    """The caller's site, as messages show it."""
    return f"{Path(__file__).name}:{sys._getframe(1).f_lineno}"


def rows(error):
    """The table of a message, as a line for each rank."""
    found = {}
    for names, text in re.findall(r"(?m)^  ranks? ([\d, -]+)[^:]*: +(.*)", str(error)):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", names):
            found |= dict.fromkeys(range(int(first), int(last or first) + 1), text)
    return found


def until_it_fails(comm):
    """A rank whose own part was over may learn of the fault only in a later call."""
    while True:
        comm.barrier()
        time.sleep(0.01)


DIFFERENT = {
    "count": lambda comm, odd: comm.all_reduce(np.ones(7 if odd else 8)),
    "an empty list's sum": lambda comm, odd: comm.all_reduce(sum([] if odd else [0.5, 1.0])),
    "rows": lambda comm, odd: comm.all_gather_v([0.5] if odd else [1, 2, 3]),
    "op": lambda comm, odd: comm.all_reduce(np.ones(8), "max" if odd else "sum"),
    "root": lambda comm, odd: comm.broadcast(np.ones(8), root=2 * odd),
    "kind": lambda comm, odd: (comm.broadcast if odd else comm.all_reduce)(np.ones(8)),
}


def differ(job, seconds, how):
    comm = job.init()
    with raises_within(seconds, pynccl.MismatchError, "different calls") as caught:
        result = DIFFERENT[how](comm, job.last)
        # Only a root has a right result without the others, and across machines it waits too.
        assert seconds == 2 and how == "root" and result.tolist() == [1] * 8
        until_it_fails(comm)
    if how != "rows":  # its size headers show it, and hold no site
        table = rows(caught.value)
        line = DIFFERENT[how].__code__.co_firstlineno
        assert table[2].endswith(f" at matrix.py:{line}"), caught.value
        assert table[2] not in (table[0], table[1])
    assert "check=True" not in str(caught.value)


def send_and_recv_differ(job, seconds):
    comm = job.init()
    with raises_within(seconds, pynccl.MismatchError):
        if job.rank == 0:
            comm.send(np.ones(4, "f4"), 2)
        elif job.last:
            comm.recv(np.ones(4, "i4"), 0)
            raise AssertionError("it was handed floats as integers")
        until_it_fails(comm)


def collective_meets_recv(job, seconds):
    comm = job.init()
    with raises_within(seconds, pynccl.MismatchError, "waiting for another") as caught:
        comm.recv(np.ones(1), 0) if job.last else comm.all_reduce(np.ones(1))
    table = rows(caught.value)
    assert "recv(count=1, from=0" in table[2] and "all_reduce(" in table[0]
    assert re.search(r"at matrix.py:\d+", table[2])


def leaves(job, seconds, how):
    comm, x = job.init(), ones("numpy")
    warm_up(comm, x)
    site, _ = here(), comm.all_reduce(x, "max")
    job.meet()
    if job.last:
        {"dies": job.die, "aborts": comm.abort, "closes": comm.close}[how]()
        return
    said = {"dies": "was killed", "aborts": "raised an exception or aborted", "closes": "closed"}
    with raises_within(
        seconds, pynccl.PeerLostError, rf"rank 2 (\(pid \d+\) )?{said[how]}"
    ) as caught:
        comm.all_reduce(x)
    assert caught.value.ranks == [2]
    if how != "dies" or seconds == 2:  # its memory is on its own machine
        assert re.search(f"its last call was all_reduce.*op=max.* at {site}", str(caught.value))


def is_late(job, seconds):
    os.environ["PYNCCL_WARN_AFTER"] = "0.3" if seconds == 2 else "2"
    comm = job.init(timeout=float("inf"))
    site, _ = here(), comm.all_reduce(1)
    for rank in (0, 1) if job.last else ():
        job.board.read(f"warned-{rank}")

    def note(message, *_, **__):
        shown.append(str(message))
        job.board.post(f"warned-{job.rank}")

    shown = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        assert comm.all_reduce(2) == 6  # and it is no error
    if not job.last:
        assert len(shown) == 1 and "Not arrived: rank" in shown[0]
        assert rows(shown[0])[2].endswith(f"at {site}")


def misses_the_deadline(job, seconds):
    comm = job.init(check=job.backend == "nccl")
    site, _ = here(), comm.all_reduce(1)
    comm._state.timeout = comm._state.engine.timeout = 1  # only now: a start may take longer
    if job.rank == 0:
        x = pynccl.ones(1)  # on a stream, where the waiter keeps the time
        with raises_within(seconds + 1, pynccl.CommTimeoutError, "ranks 1, 2") as caught:
            comm.all_reduce(x).wait()
        assert rows(caught.value)[2].endswith(f"at {site}")
        assert "check=True" not in str(caught.value)
    job.meet()


def wait_in_a_circle(job, seconds):
    """Ranks 1 and 2 take two communicators in opposite order, and rank 0 is only behind them."""
    comm = job.init(name="world")
    pair = comm.split(0 if job.rank else None, name="pair")
    with raises_within(seconds, pynccl.MismatchError, "circle") as caught:
        (pair if job.last else comm).all_reduce(1.0)
    table = rows(caught.value)
    assert re.search(r"all_reduce.* at matrix.py:\d+ on 'world', waits for rank 2", table[1])
    assert re.search(r"all_reduce.* at matrix.py:\d+ on 'pair', waits for rank 1", table[2])
    assert ("on rank 1 of 'pair' (rank 2 of the job)" in str(caught.value)) == job.last


def skips_a_halo_exchange(job, seconds):
    world = job.init()
    comm = world.split(0, key=-job.rank, name="ring")
    x, right, left = np.ones(4), (comm.rank + 1) % 3, (comm.rank - 1) % 3
    with raises_within(seconds, pynccl.MismatchError, "waiting for another") as caught:
        for step in range(4):
            if not (job.last and step == 2):
                comm.send_recv(x, dest=right, source=left)
            world.all_reduce(1.0)
    table = rows(caught.value)
    assert re.search(r"all_reduce.* at matrix.py:\d+", table[2])
    assert any("send_recv" in text and "'ring'" in text for text in table.values())


FAULTS = {
    **{f"differ in {how}": (differ, how) for how in DIFFERENT},
    **{how: (leaves, how) for how in ("dies", "aborts", "closes")},
    **{
        fault.__name__.replace("_", " "): (fault,)
        for fault in (
            *(send_and_recv_differ, collective_meets_recv, is_late, misses_the_deadline),
            *(wait_in_a_circle, skips_a_halo_exchange),
        )
    },
}


def run(job, fault, *, across):
    function, *arguments = FAULTS[fault]
    function(job, 10 if across else 2, *arguments)


def main(folder, fault):
    """One rank on a pretend machine, under a launcher or started by hand."""
    board = Board(Path(folder))
    number = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["MATRIX_RANK"])
    job = Rank(board, board.read("place"), number)
    run(job, fault, across=True)
    board.post(f"passed-{number}")
    for other in range(2 if fault == "dies" else 3):  # the first to leave may end them all
        with contextlib.suppress(KeyboardInterrupt):
            board.read(f"passed-{other}")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
