"""What a communicator tells its tracer, and the tracer that prints it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..._glue import Task
from ..._streams.task import wait
from ..sites import where_from
from ..state import CommState
from .steps import steps_of, titled


class Tracer:
    def __init__(self, state: CommState) -> None:
        self.rank, self.names = state.names.job_ranks[state.rank], state.names

    def begin(self, task: Task) -> Callable[[], None]:
        """The task's steps are about to be issued. Call the result when they have been."""
        return lambda: None

    def waited(self, began: float) -> None:
        """A blocking call has waited for its stream since then."""

    def summary(self) -> Any:
        """The communicator is closing. What this returns is collected from all ranks."""

    def report(self, summaries: dict[int, Any] | None) -> None:
        """One rank is given them."""

    def flush(self) -> None:
        """The communicator has closed."""


class Printer(Tracer):
    """Prints to standard error."""

    def _print(self, lines: Sequence[str]) -> None:
        sys.stderr.write("".join(f"[pynccl {self.rank}] {line}\n" for line in lines))

    def begin(self, task: Task) -> Callable[[], None]:
        queue, titles = task.queue, {call: title for title, call in titled(task)}
        where = "this thread" if task.here else f"stream {queue.number} of {queue.runtime.name}"
        of = f" of {self.names.title}" if self.names.title else ""
        lines = [
            f"{title}{of}: {call.plan.signature}{where_from(call.site)} on {where}: "
            + call.plan.steps.route
            for title, call in titled(task)
        ]
        ahead = {other.queue for other in task.waits} - {None, queue}
        lines += [f"    wait for stream {number}" for number in sorted(q.number for q in ahead)]
        several = len(set(titles.values())) > 1
        for call, text in steps_of(task):
            lines.append(
                f"    {text}" + (f" ({titles[call]})" if several and call in titles else "")
            )
        self._print(lines)
        return lambda: None

    def waited(self, began: float) -> None:
        self._print([f"    wait on the host: {1e3 * (time.monotonic() - began):.3f} ms"])


class TimingTracer(Tracer):
    """Times each launch on its stream, and hands it to `add` once it is over."""

    THREAD = 0  # the track of waits and of calls that run on the caller's thread

    def __init__(self, state: CommState) -> None:
        super().__init__(state)
        self._runtime, home = state.runtime, state.queue
        self._open: list[tuple[Any, int, Task, int, int]] = []
        # A stamp ties the device's clock to ours. Of a few tries, the quickest is the truest.
        tries = []
        for _ in range(3):
            before, stamp = time.monotonic(), self._runtime.stamp(home.stream)
            wait(home.mark())
            tries.append((time.monotonic() - before, before, stamp))
        (_, self._origin_time, self._origin), *others = sorted(tries)
        for *_, stamp in others:
            self._runtime.destroy_stamp(stamp)

    def describe(self, task: Task) -> Any:
        raise NotImplementedError

    def add(self, description: Any, track: int, began: float, seconds: float) -> None:
        raise NotImplementedError

    def begin(self, task: Task) -> Callable[[], None]:
        description, began = self.describe(task), time.monotonic()
        if task.here or task.capturing:
            return lambda: self.add(description, self.THREAD, began, time.monotonic() - began)
        self.settle()
        queue = task.queue
        start = self._runtime.stamp(queue.stream)

        def end() -> None:
            stop = self._runtime.stamp(queue.stream)
            self._open.append((description, queue.number + 1, queue.mark(), start, stop))

        return end

    def settle(self, seconds: float = 0.0) -> None:
        """Add the launches that are over by then."""
        runtime, deadline = self._runtime, time.monotonic() + seconds
        while self._open:
            oldest = self._open[0]
            if not (wait(oldest[2], deadline) if seconds else oldest[2].poll()):
                return
            try:
                self._open.remove(oldest)
            except ValueError:  # another thread was faster
                continue
            description, track, _, start, stop = oldest
            began = self._origin_time + runtime.elapsed_ms(self._origin, start) / 1e3
            self.add(description, track, began, runtime.elapsed_ms(start, stop) / 1e3)
            runtime.destroy_stamp(start)
            runtime.destroy_stamp(stop)
