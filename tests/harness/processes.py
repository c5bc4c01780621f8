"""Starting the rank processes of any test, reading their output and ending them.

Ranks are forked from a server, except MPI's, which need their launcher. Those are also the ranks
that differ in their addresses and in the seed of `hash`, as the ranks of a real job do.
"""

import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.board import Board

PROGRAM = ["-u", "-m", "harness.fork_server"]

_servers = {}


def start(place, program, environment=None):
    """Has each rank of `place` call `program(board, rank)`."""
    kind = MpiRanks if place.backend == "mpi" else ForkedRanks
    return kind(place, program, environment or os.environ | place.environment())


def _server(environment):
    """The loader reads its variables when a process starts, so each setting needs its own."""
    if environment.get("STANDIN_LIBRARY") == "standin":
        # This NCCL is opened by its path, so all its versions can share a server.
        own = os.path.dirname(environment["PYNCCL_NCCL_LIBRARY"])
        folders = [each for each in environment["LD_LIBRARY_PATH"].split(os.pathsep) if each != own]
        environment = {**environment, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    key = environment.get("LD_LIBRARY_PATH"), environment.get("LD_PRELOAD")
    if key not in _servers or _servers[key][0].poll() is not None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen([sys.executable, *PROGRAM], env=environment, stdin=theirs)
        _servers[key] = process, ours
    return _servers[key][1]


def stop_servers():
    while _servers:
        process, requests = _servers.popitem()[1]
        requests.shutdown(socket.SHUT_WR)
        requests.close()
        process.wait()


class Ranks:
    def __init__(self, place, program):
        self.size = place.size
        self.board = Board(Path(tempfile.mkdtemp(prefix="pynccl-test-")))
        self.board.post("program", program)
        self.output = self.board.folder / "output"
        self.output.touch()
        self.shown = 0

    def show_output(self):
        """Prints what the ranks have written since the last time."""
        if self.output.stat().st_size > self.shown:
            with open(self.output, "rb") as file:
                file.seek(self.shown)
                print(file.read().decode(errors="replace"), end="")
                self.shown = file.tell()

    def stop(self):
        self.kill()
        self.show_output()
        shutil.rmtree(self.board.folder, ignore_errors=True)


class ForkedRanks(Ranks):
    def __init__(self, place, program, environment):
        super().__init__(place, program)
        self.statuses = {}  # of the ranks that have ended, in that order
        self.supervisor, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(_server(environment), [b"."], [theirs.fileno()])
        self.supervisor.send((self.board.folder, self.size, dict(environment)))

    def next_to_end(self, seconds=None):
        """The next rank that ends, or None if none is left or `seconds` have passed."""
        if len(self.statuses) == self.size or not self.supervisor.poll(seconds):
            return None
        try:
            rank, status = self.supervisor.recv()
        except (EOFError, ConnectionError):  # the supervisor has failed, and its output says why
            rank, status = min(set(range(self.size)) - set(self.statuses)), "unknown"
        self.statuses[rank] = status
        return rank

    def wait(self, seconds=None):
        """Whether all have ended. Gives up when none has for `seconds`."""
        while self.next_to_end(seconds) is not None:
            pass
        return len(self.statuses) == self.size

    def any_ended(self):
        self.wait(0)
        return bool(self.statuses)

    def kill(self):
        with self.supervisor:
            with contextlib.suppress(ConnectionError):
                self.supervisor.send("kill")
            self.wait()


class MpiRanks(Ranks):
    def __init__(self, place, program, environment):
        super().__init__(place, program)
        with open(self.output, "a") as output:
            self.launcher = subprocess.Popen(
                [*place.launcher(), *PROGRAM, self.board.folder],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def wait(self, seconds=None):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(seconds)
        return self.any_ended()

    def any_ended(self):
        return self.launcher.poll() is not None

    def kill(self):
        self.launcher.terminate()  # it takes its ranks with it
        if not self.wait(10):
            self.launcher.kill()
            self.wait()
