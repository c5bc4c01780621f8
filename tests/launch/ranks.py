"""Functions for spawn's rank processes, which import this module and should find it light."""

import atexit
import os
import signal
import sys
import threading
import time


def count(comm):
    return int(comm.all_reduce(1))


def scale(comm, x):
    return comm.all_reduce(x) + comm.rank


def one_fails(comm, folder):
    """Rank 0 is blocked in a collective when rank 1 raises, and rank 2 never makes another."""
    (folder / str(os.getpid())).touch()
    comm.barrier()
    if comm.rank == 1:
        time.sleep(0.05)
        raise KeyError("the cause")
    while comm.rank == 2:
        time.sleep(0.01)
    comm.barrier()


def one_is_killed(comm):
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    comm.barrier()


def exits(comm):
    sys.exit(4)


def saves_after_returning(comm, path):
    threading.Timer(0.6, path.write_text, ["saved"]).start()


def fails_while_exiting(comm):
    atexit.register(os._exit, 5)


def never_exits(comm):
    threading.Thread(target=threading.Event().wait).start()


def returns_a_lock(comm):
    return threading.Lock()


class Awkward(Exception):
    """Pickles, but cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raises_awkwardly(comm):
    raise Awkward(1, 2)
