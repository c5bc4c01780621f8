"""Starting the ranks of one test, and judging how they ended. They talk through a folder."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from faults.support import Board

_nurseries = {}


def _nursery(environment):
    """The driver must be on the library path when a process starts, so GPUs have their own."""
    libraries = environment.get("LD_LIBRARY_PATH")
    key = libraries is not None
    if key not in _nurseries:
        _nurseries[key] = subprocess.Popen(
            [sys.executable, "-u", "-m", "faults.nursery"],
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            bufsize=0,
        )
    return _nurseries[key]


def stop_nurseries():
    while _nurseries:
        _nurseries.popitem()[1].communicate()


class Job:
    def __init__(self, place, path, name, arguments):
        self.place = place
        self.board = Board(Path(tempfile.mkdtemp(prefix="pynccl-test-")))
        environment = place.environment()
        self.board.post("order", (place, environment, str(path), name, arguments))
        (self.board.folder / "output").touch()
        if place.backend != "mpi":
            self.process = _nursery(environment)
            pickle.dump(self.board.folder, self.process.stdin)
            return
        with open(self.board.folder / "output", "a") as output:
            self.process = subprocess.Popen(
                [*place.launcher(), "-u", "-m", "faults.nursery", self.board.folder],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _running(self):
        return self.process.poll() is None and not self.board.has("statuses")

    def finish(self):
        try:
            while self._running():
                time.sleep(0.002)
            problems = self._problems()
        finally:
            self.discard()
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    def _problems(self):
        board, ranks = self.board, range(self.place.size)
        if self.place.backend == "mpi":  # a job that has given up on MPI ends with MPI_Abort
            return [f"rank {rank} failed" for rank in ranks if not board.has(f"passed-{rank}")]
        if not board.has("statuses"):
            return ["the process that starts ranks has ended"]
        problems = []
        for rank, status in enumerate(board.read("statuses")):
            if not board.has(f"status-{rank}"):
                problems.append(f"rank {rank} ended with status {status} before the test did")
            elif status != (expected := board.read(f"status-{rank}")):
                problems.append(f"rank {rank} ended with status {status}, not {expected}")
        return problems

    def discard(self):
        self.board.post("cancelled")
        if self.place.backend == "mpi":
            self.process.terminate()
        while self._running():
            time.sleep(0.002)
        print((self.board.folder / "output").read_text(errors="replace"), end="")
        shutil.rmtree(self.board.folder, ignore_errors=True)
