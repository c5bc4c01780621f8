"""The rank processes of `pynccl run` and `spawn`: started, watched, and never left behind."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import Error
from . import notices

# The watchdog reads process group ids until its pipe closes. That happens however the launcher
# ends, by SIGKILL too, and the watchdog then kills the ranks and whatever they have started.
_WATCHDOG = 'while read -r group; do all="$all -$group"; done; kill -s KILL -- $all'


class RankProcesses:
    """Each rank leads a session of its own, so a signal reaches it once, through us.

    A rank that has exited is not reaped before `close`. Its id therefore cannot pass to an
    unrelated process while we may still send signals to it.
    """

    def __init__(self, size: int, environment: Mapping[str, str]) -> None:
        allow_descriptors(3 * size)
        self.size = size
        self.key = os.urandom(16).hex()
        self.exit_codes: dict[int, int] = {}  # negative for a signal; in the order seen
        self._environment = {
            # Otherwise NumPy's BLAS starts a thread for every core in every rank.
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size)),
            **environment,
            "PYNCCL_JOB": self.key,
            "PYNCCL_SIZE": str(size),
        }
        self._processes: list[subprocess.Popen[bytes]] = []
        self._markers: list[socket.socket] = []
        watchdog_end, self._watchdog_pipe = os.pipe()
        try:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
                stdin=watchdog_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            os.close(watchdog_end)

    def start(
        self, command: Sequence[str], *, may_fork: bool, **streams: Any
    ) -> subprocess.Popen[bytes]:
        """Start the next rank.

        With `may_fork` the child tells the watchdog about itself before it runs `command`, which
        leaves no moment in which it could be orphaned. That is unsafe in a process with threads
        or CUDA; there the command must wait for our message before it does anything.
        """
        rank = len(self._processes)
        try:
            process = subprocess.Popen(
                command,
                env={**self._environment, "PYNCCL_RANK": str(rank)},
                start_new_session=True,
                preexec_fn=(lambda: self._register(os.getpid())) if may_fork else None,
                **streams,
            )
        except OSError as error:
            raise Error(
                f"cannot start rank {rank} of {self.size}: {error}. "
                "Start fewer ranks, or raise the limits that `ulimit -a` shows."
            ) from error
        self._processes.append(process)
        if not may_fork:
            self._register(process.pid)
        return process

    def _register(self, pid: int) -> None:
        os.write(self._watchdog_pipe, b"%d\n" % pid)

    def running(self) -> list[int]:
        return [rank for rank in range(len(self._processes)) if rank not in self.exit_codes]

    def poll(self) -> list[int]:
        """The ranks that have exited since the last call."""
        exited = []
        for rank in self.running():
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            try:
                status = os.waitid(os.P_PID, self._processes[rank].pid, flags)
            except ChildProcessError:  # this program ignores SIGCHLD, so the code is lost
                self.exit_codes[rank] = 0
            else:
                if status is None:
                    continue
                sign = 1 if status.si_code == os.CLD_EXITED else -1
                self.exit_codes[rank] = sign * status.si_status
            self._markers.append(notices.mark_departed(self.key, rank))
            exited.append(rank)
        return exited

    def signal(self, number: int) -> None:
        """Send a signal to every rank and to the processes that it has started."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        """Kill whatever is left."""
        self.signal(signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.wait()
        os.close(self._watchdog_pipe)
        for marker in self._markers:
            marker.close()
        for process in self._processes:
            process.wait()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = str(-code)
    return f"was killed by signal {name}"


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files, often 1024, if `count` more would come near it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 512
    if soft != resource.RLIM_INFINITY and soft < wanted:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
