"""A thread for library calls that can stall, so that the caller keeps its deadline and Ctrl-C."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from .._stopwatch import Stall
from .base import Stalled

_POLL_SECONDS = 0.05


class Job:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.error: BaseException | None = None
        self.finished = False
        self._running = threading.Lock()  # an Event would double the cost of a short job
        self._running.acquire()

    def finish(self) -> None:
        self.finished = True
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Whether it finishes in that time. Of several waiters, one is woken at once."""
        if not self.finished:
            self._running.acquire(timeout=max(0.0, seconds))
        return self.finished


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
            job.finish()
            del job

    @property
    def stuck(self) -> bool:
        """Whether a job that was given up on has still not returned."""
        return self._given_up is not None and not self._given_up.wait(0.1)

    def submit(self, function: Callable[[], object]) -> Job:
        job = Job(function)
        self._jobs.put(job)
        return job

    def run(
        self,
        function: Callable[[], object],
        seconds: float,
        check: Callable[[], object] | None = None,
    ) -> None:
        """Run a job and raise what it raised, or `Stalled`, or whatever `check` raises.

        When `check` returns something new, the job has made progress, and its time begins anew.
        """
        job, stall = self.submit(function), Stall()
        try:
            while not job.wait(_POLL_SECONDS):
                if stall.seconds_in(check and check()) > seconds:
                    raise Stalled
        except BaseException:
            self._given_up, self.cancelled = job, True
            raise
        if job.error is not None:
            raise job.error

    def wait_for(self, other: Worker) -> None:
        """Run nothing more until the job that `other` gave up on has returned."""

        def wait() -> None:
            while job is not None and not job.wait(_POLL_SECONDS):
                pass

        if (job := other._given_up) is not None:
            self._given_up = self.submit(wait)

    def stop(self) -> None:
        """The thread ends once its jobs have."""
        self._jobs.put(None)
        if not self.stuck:
            self._thread.join(0.1)
