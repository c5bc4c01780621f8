"""A thread for library calls that can stall, so that the caller keeps its deadline and Ctrl-C."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from .._stopwatch import Stopwatch
from .base import Stalled

_POLL_SECONDS = 0.05


class Job:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.finished = threading.Event()
        self.error: BaseException | None = None


class Worker:
    """Runs jobs in order. It starts with its communicator, because none can start during exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._given_up: Job | None = None
        self.cancelled = False  # a job that polls should stop
        self._thread = threading.Thread(target=self._serve, name="pynccl-worker", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            self.cancelled = job is self._given_up
            try:
                job.function()
            except BaseException as error:
                job.error = error
            job.finished.set()
            del job

    @property
    def stuck(self) -> bool:
        """Whether a job that was given up on has still not returned."""
        return self._given_up is not None and not self._given_up.finished.wait(0.1)

    def submit(self, function: Callable[[], object]) -> Job:
        job = Job(function)
        self._jobs.put(job)
        return job

    def run(
        self,
        function: Callable[[], object],
        seconds: float,
        check: Callable[[], None] | None = None,
    ) -> None:
        """Run a job and raise what it raised, or `Stalled`, or whatever `check` raises."""
        job, stopwatch = self.submit(function), Stopwatch()
        try:
            while not job.finished.wait(_POLL_SECONDS):
                if check is not None:
                    check()
                if stopwatch.read() > seconds:
                    raise Stalled
        except BaseException:
            self._given_up, self.cancelled = job, True
            raise
        if job.error is not None:
            raise job.error

    def wait_for(self, other: Worker) -> None:
        """Run nothing more until the job that `other` gave up on has returned."""
        if other._given_up is not None:
            self._given_up = self.submit(other._given_up.finished.wait)

    def stop(self) -> None:
        """The thread ends once its jobs have."""
        self._jobs.put(None)
        if not self.stuck:
            self._thread.join(0.1)
