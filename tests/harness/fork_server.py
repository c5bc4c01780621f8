"""The process that ranks are forked from, so that Python starts and imports only once.

For each request it forks a supervisor, which forks the ranks and reports how each one ends. The
server never runs a test's code or touches a GPU, so all ranks begin alike.

With a folder as its argument, this program is instead one rank under an MPI launcher.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from harness.board import Board


def import_what_ranks_need():
    import pynccl

    for name in pynccl.__all__:  # the package imports its parts on first use
        getattr(pynccl, name)
    modules = ["ml_dtypes", "numpy.random", "numpy.testing", "harness.jobs", "harness.pools"]
    if "STANDIN_DEVICES" in os.environ:
        modules.append("standin.toolkit")
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # a collection in a child would copy every page


def serve():
    """Returns a connection to pytest in each supervisor, and exits when its input ends."""
    import_what_ranks_need()
    with socket.socket(fileno=os.dup(0)) as requests, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            connection = Connection(descriptors[0])
            if not os.fork():
                return connection
            connection.close()
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    os._exit(0)


def supervise(connection, size):
    """Returns a rank's number in that rank's process, and does not return in this one."""
    alive = {}
    for rank in range(size):
        if not (pid := os.fork()):
            connection.close()
            return rank
        alive[pid] = rank

    def kill_when_told():
        connection.poll(None)  # a message, or pytest has ended
        for pid in list(alive):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_told, daemon=True).start()
    while alive:
        pid, status = os.wait()
        rank = alive.pop(pid)
        with contextlib.suppress(ConnectionError):
            connection.send((rank, os.waitstatus_to_exitcode(status)))
    os._exit(0)


def become_forked_rank():
    connection = serve()
    folder, size, environment = connection.recv()
    os.environ.clear()
    os.environ.update(environment)
    with open(folder / "output", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    program = Board(folder).read("program")  # with its imports, once for all ranks
    return program, folder, supervise(connection, size)


def main():
    if len(sys.argv) > 1:
        folder = Path(sys.argv[1])
        rank = int(os.getenv("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
        program = Board(folder).read("program")
        gc.freeze()
    else:
        program, folder, rank = become_forked_rank()
    faulthandler.enable()
    program(Board(folder), rank)


if __name__ == "__main__":
    main()
