"""What the fault tests share: the places where they run, and a rank's view of its job."""

import contextlib
import functools
import itertools
import os
import re
import signal
import socket
import threading
import time

import numpy as np
import pytest
from harness.board import Board as Board
from harness.worlds import PATIENCE, places

import pynccl
from pynccl._engines.nccl import ABORT_SECONDS

SHORT = 1.0 * PATIENCE  # a deadline that a test waits for; init has to meet it too


def host(size=3, **options):
    return places("host", sizes=(size,), options=options)


def gpus(size=2, *, options=None, **standin):
    return places("standin", sizes=(size,), options=options, **standin)


def non_blocking(size=2, **standin):
    return gpus(size, options={"config": {"blocking": 0}}, **standin)


def mpi(size=2, **options):
    return places("mpi", sizes=(size,), options=options)


def on(*lists):
    return pytest.mark.parametrize("job", list(itertools.chain(*lists)), ids=str)


either_kind = pytest.mark.parametrize("kind", ["numpy", "array"])


def ones(kind, count=8, dtype="float32"):
    return np.ones(count, dtype) if kind == "numpy" else pynccl.ones(count, dtype)


def all_reduce(comm, x, path="repeat"):
    """An all-reduce that is waited for, alone or in a group."""
    out = np.empty_like(x) if isinstance(x, np.ndarray) else pynccl.empty_like(x)
    with pynccl.group() if path == "group" else contextlib.nullcontext():
        comm.all_reduce(x, out=out)
    return np.asarray(out)


def warm_up(comm, x, path="repeat"):
    """On the path "first", the call under test is the one in which NCCL connects."""
    for _ in range(0 if path == "first" else 3):
        assert all_reduce(comm, x, path).tolist() == [comm.size] * len(x)


def on_wheel():
    """Whether this rank runs NVIDIA's own libnccl."""
    return os.getenv("STANDIN_LIBRARY") == "wheel"


@contextlib.contextmanager
def within(seconds):
    """The real ncclCommAbort waits for the machine's other ranks, until pynccl leaves it behind."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds * PATIENCE + ABORT_SECONDS * on_wheel()


@contextlib.contextmanager
def raises_within(seconds, error, match=None):
    with within(seconds), pytest.raises(error, match=match) as caught:
        yield caught


@contextlib.contextmanager
def raises_at_deadline(match=None):
    began = time.monotonic()
    with raises_within(SHORT / PATIENCE + 2, pynccl.CommTimeoutError, match) as caught:
        yield caught
    assert time.monotonic() - began > 0.9 * SHORT


def soon(function, *args, seconds=0.2):
    timer = threading.Timer(seconds * PATIENCE, function, args)
    timer.start()
    return timer


def signal_soon(number=signal.SIGINT):
    soon(os.kill, os.getpid(), number)


def without_sites(error):
    return re.sub(r" at \w+\.py:\d+", "", str(error))


def eventually(condition):
    deadline = time.monotonic() + 10 * PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def segments():
    """This process's descriptors of the host engine's shared memory."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:pynccl"):
                found.append(int(name))
    return found


def registrable(count, dtype="int64"):
    """A NumPy view of new memory that the host engine can register."""
    return np.from_dlpack(pynccl.empty(count, dtype, device="cpu", registrable=True))


class Rank:
    def __init__(self, board, place, rank):
        self.board, self.place, self.rank, self.size = board, place, rank, place.size
        self.on_gpu = place.backend in ("nccl", "standin")
        self.backend = "nccl" if self.on_gpu else place.backend
        self.last = rank == place.size - 1  # by habit, the one that misbehaves
        self._meetings, self._ids = itertools.count(), itertools.count()

    @functools.cached_property
    def gpu(self):
        import standin

        return standin.Controls()

    def meet(self, ranks=None):
        """A barrier of all ranks, or of `ranks`."""
        name = f"meeting-{next(self._meetings)}"
        self.board.post(f"{name}-{self.rank}")
        for other in ranks or range(self.size):
            self.board.read(f"{name}-{other}", pause=0.001 * self.size)

    def meet_survivors(self):
        self.meet(range(self.size - 1))

    def init_options(self):
        """All ranks call this. They return together, so that a short deadline will do for init."""
        options = dict(self.place.options)
        if self.backend == "mpi":
            import mpi4py.MPI  # noqa: F401
        else:
            name = f"id-{next(self._ids)}"
            if self.on_gpu:
                pynccl.empty(1, device=self.rank % pynccl.device_count())
            if self.rank == 0:
                self.board.post(name, pynccl.unique_id(self.backend))
            identity = self.board.read(name, pause=0.001 * self.size)
            options |= {"rank": self.rank, "size": self.size, "unique_id": identity}
        self.meet()
        return options

    def init(self, *, watch=True, **options):
        """Without the `watch`, a rank knows only what the library tells it."""
        os.environ["PYNCCL_WATCH"] = str(int(watch))
        self.comm = pynccl.init(**self.init_options() | {"timeout": 30 * PATIENCE} | options)
        self.meet()
        return self.comm

    def move_to(self, machine):
        """Make init take this rank to be on another machine, which it reaches over loopback."""
        socket.gethostname = lambda: f"node{machine}"

    def expect_status(self, status):
        """From here on, the test passes on this rank if its process ends so."""
        self.board.post(f"status-{self.rank}", status)

    def die(self):
        self.expect_status(-signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def lose_last_rank(self):
        self.meet()
        if self.last:
            self.die()

    def output(self):
        return (self.board.folder / "output").read_text()
