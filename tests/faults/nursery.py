"""Forks the ranks of one job after another, so that the imports are paid for once.

With a folder as its argument, it is instead one rank of that job, under an MPI launcher.
"""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import time
from pathlib import Path

from faults.support import PATIENCE, Board, Rank
from harness.rank import load

import pynccl


def supervise(board, size):
    """Returns a rank's number in that rank's process, and does not return in this one."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    nursery, alive, statuses = os.getppid(), {}, [None] * size
    for rank in range(size):
        if not (pid := os.fork()):
            return rank
        alive[pid] = rank
    give_up = float("inf")
    while alive:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            rank = alive.pop(pid)
            statuses[rank] = os.waitstatus_to_exitcode(status)
            if not board.has(f"status-{rank}"):
                give_up = min(give_up, time.monotonic() + PATIENCE)
            continue
        if board.has("cancelled") or time.monotonic() > give_up or os.getppid() != nursery:
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    board.post("statuses", statuses)
    os._exit(0)


def serve():
    """Returns the board and the rank in each rank's process, and exits when its input ends."""
    for name in pynccl.__all__:  # the package imports its parts on first use
        getattr(pynccl, name)
    if "STANDIN_DEVICES" in os.environ:
        importlib.import_module("cuda.bindings.driver")
        importlib.import_module("standin")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            board = Board(pickle.load(sys.stdin.buffer))
            place, environment, path, *_ = board.read("order")
            load(path)
            gc.freeze()  # a collection in a child would copy every page
            if not os.fork():
                os.environ.update(environment)
                output = os.open(board.folder / "output", os.O_WRONLY | os.O_APPEND)
                os.dup2(output, 1)
                os.dup2(output, 2)
                return board, supervise(board, place.size)
    sys.exit()


def main():
    if len(sys.argv) > 1:
        board, number = Board(Path(sys.argv[1])), int(os.environ["OMPI_COMM_WORLD_RANK"])
    else:
        board, number = serve()
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    place, _, path, name, arguments = board.read("order")
    rank = Rank(board, place, number)
    getattr(load(path), name)(rank, **arguments)
    if place.backend == "mpi":
        board.post(f"passed-{number}")
        for other in range(place.size):  # the first to leave may end them all
            board.read(f"passed-{other}")
    elif not board.has(f"status-{number}"):  # else the test is about a real exit
        atexit._run_exitfuncs()
        assert "STANDIN_DEVICES" not in os.environ or rank.gpu.take_violations() == []
        rank.expect_status(0)
        os._exit(0)


if __name__ == "__main__":
    main()
