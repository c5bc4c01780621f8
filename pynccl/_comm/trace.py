"""PYNCCL_TRACE: print what each call became, or write a timeline that Perfetto opens."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._glue import Call, Task, mark
from .._plans.dtypes import Type
from .._plans.steps import Copy, Fill, Local, Native, Strided
from .._streams.queue import Queue
from .._streams.task import wait
from . import history
from .chores import StagedCall

_MOST_STEPS = 12  # shown of one call
_MOST_EVENTS = 200_000  # kept by one process
_OPENING = b'{"traceEvents":'
_NCCL_TYPES = {
    Type.BOOL: "ncclUint8",
    Type.FLOAT8_E4M3FN: "ncclFloat8e4m3",
    Type.FLOAT8_E5M2: "ncclFloat8e5m2",
}


def _native_text(step: Native, repeats: int) -> str:
    # The host engine has types and operations beyond NCCL's, which get no false prefix.
    kind = f"nccl{step.type.name.title()}" if step.type <= Type.BFLOAT16 else step.type.name.lower()
    parts = [_NCCL_TYPES.get(step.type, kind)]
    if step.scale is not None:
        parts.append(f"ncclPreMulSum {step.scale:g}")
    elif step.op is not None:
        parts.append(f"nccl{step.op.name.title()}" if step.op <= 4 else step.op.name.lower())
    word = "peer" if step.function in ("ncclSend", "ncclRecv") else "root"
    peer = "" if step.peer is None else f" {word}={step.peer}"
    truth = ", reading each byte as 0 or 1" if step.type is Type.BOOL else ""
    return f"{step.function}({', '.join(parts)}) count={step.elements * repeats}{peer}{truth}"


def _local_text(step: Local) -> str:
    if isinstance(step, Copy):
        return f"copy {step.nbytes} bytes from {step.source.buffer} to {step.target.buffer}"
    if isinstance(step, Strided):
        return f"strided copy of {step.nbytes} bytes in {len(step.boxes)} boxes"
    if isinstance(step, Fill):
        return "fill out with the identity"
    if step.rows == 1 and step.type is Type.BOOL:
        return "store every true byte as 1"
    kind = "prefixes" if step.prefixes else "fold"
    what = f"{step.type.name.lower()}, {step.op.name.lower()}"
    return f"{kind}({what}) of {step.rows} x {step.elements} elements, in rank order"


def _staging_text(call: Call, buffer: object, word: str) -> Iterator[str]:
    if isinstance(buffer, np.ndarray):
        if call.plan.runtime.is_gpu:
            way = f"{'to' if word == 'x' else 'from'} {call.plan.runtime.name}"
            yield f"stage {word}: {buffer.nbytes} bytes {way}, through pinned memory"
        elif not (buffer.flags.c_contiguous and buffer.flags.aligned and buffer.dtype.isnative):
            yield f"stage {word}: {buffer.nbytes} bytes through a contiguous copy"


def steps_of(call: Call) -> list[str]:
    """What a call became, in order."""
    call = call.original if isinstance(call, StagedCall) else call
    steps = list(_staging_text(call, call.source, "x"))
    if call.snapshot:
        steps.append("copy x, because the call overwrites it")
    planned: list[str] = []
    for each in call.plan.steps.rounds:
        planned += map(_local_text, each.before)
        planned += (_native_text(native, call.plan.repeats) for native in each.natives)
        planned += map(_local_text, each.after)
    if len(planned) > _MOST_STEPS:
        planned[_MOST_STEPS:] = [f"... and {len(planned) - _MOST_STEPS} more steps"]
    return [*steps, *planned, *_staging_text(call, call.target, "out")]


class Tracer:
    """Prints to standard error."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def _print(self, lines: Sequence[str]) -> None:
        sys.stderr.write("".join(f"[pynccl {self.rank}] {line}\n" for line in lines))

    def begin(self, task: Task) -> Callable[[], None]:
        """The task's steps are about to be issued. Call the result when they have been."""
        queue = task.queue
        where = "this thread" if task.here else f"stream {queue.number} of {queue.runtime.name}"
        ahead = {other.queue for other in task.waits} - {None, queue}
        waits = [f"    wait for stream {number}" for number in sorted(q.number for q in ahead)]
        lines = []
        for title, call in _titled(task):
            lines.append(f"{title}: {call.plan.signature} on {where}: {call.plan.steps.route}")
            lines += [*waits, *(f"    {step}" for step in steps_of(call))]
            waits = []
        self._print(lines)
        return lambda: None

    def waited(self, began: float) -> None:
        self._print([f"    wait on the host: {1e3 * (time.monotonic() - began):.3f} ms"])

    def flush(self) -> None:
        """A communicator has closed."""


def _titled(task: Task) -> list[tuple[str, Call]]:
    calls = [call for call in task.calls if not call.plan.leaf]
    if task.capturing:
        return [("captured", call) for call in calls]
    member, first = task.member, task.sequence - len(calls)
    later = history.numbered(member, member.issued - task.sequence)  # other threads' calls
    number = task.sequence - member.hidden + sum(s.internal or s.continues for _, _, s in later)
    number -= task.sequence - first - sum(call.plan.hidden for call in calls)
    titled = []
    for call in calls:
        number += not call.plan.hidden
        titled.append((f"call {number + call.plan.signature.internal}", call))
    return titled


class _File:
    """This process's events. All ranks of a job merge theirs into one file, under a lock."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.jobs: set[str] = set()
        self.events: list[dict[str, Any]] = []
        self.count = 0
        self.lock = threading.RLock()
        with open(path, "a"):  # fail at init, not after the run
            pass

    def add(self, event: dict[str, Any]) -> None:
        with self.lock:
            self.count += 1
            if self.count <= _MOST_EVENTS:
                self.events.append(event)
            elif self.count == _MOST_EVENTS + 1:
                self.events.append({**event, "name": "later events were dropped", "args": {}})

    def write(self) -> None:
        with self.lock, open(self.path, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                found = json.load(file)
                events, jobs = list(found["traceEvents"]), set(found["otherData"]["jobs"])
            except (ValueError, KeyError, TypeError):
                events, jobs = [], set()
            if jobs.isdisjoint(self.jobs):  # left by an earlier run
                events, jobs = [], set()
            trace = {
                "traceEvents": events + self.events,
                "otherData": {"jobs": sorted(jobs | self.jobs)},
            }
            file.truncate(0)
            json.dump(trace, file)
            self.events = []


class FileTracer(Tracer):
    """Keeps events in Chrome's trace format: a process for each rank, a thread for each stream."""

    _HOST = 0  # the track of waits and of calls that run on the caller's thread

    def __init__(self, rank: int, file: _File, home: Queue) -> None:
        super().__init__(rank)
        self._file, self._runtime = file, home.runtime
        self._tracks: set[int] = set()
        self._open: list[tuple[dict[str, Any], int, Task, int, int]] = []
        self._clock = time.time() - time.monotonic()  # machines share only the wall clock
        self._origin = home.runtime.stamp(home.stream)  # ties the device's clock to ours
        wait(mark(home, ()))
        self._origin_time = time.monotonic()
        self._name("process_name", 0, f"rank {rank}")

    def _name(self, kind: str, track: int, name: str) -> None:
        self._file.add(
            {"ph": "M", "name": kind, "pid": self.rank, "tid": track, "args": {"name": name}}
        )

    def _add(self, event: dict[str, Any], track: int, began: float, seconds: float) -> None:
        if track not in self._tracks:
            self._tracks.add(track)
            self._name("thread_name", track, f"stream {track - 1}" if track else "host")
        times = {"ts": 1e6 * (began + self._clock), "dur": 1e6 * seconds}
        self._file.add({**event, **times, "ph": "X", "pid": self.rank, "tid": track})

    def begin(self, task: Task) -> Callable[[], None]:
        details = {f"{t}: {call.plan.signature}": steps_of(call) for t, call in _titled(task)}
        names = dict.fromkeys(call.plan.signature.name for call in task.calls)
        event, began = {"name": ", ".join(names), "args": details}, time.monotonic()
        if task.here or task.capturing:
            return lambda: self._add(event, self._HOST, began, time.monotonic() - began)
        self._settle()
        queue = task.queue
        start = self._runtime.stamp(queue.stream)

        def end() -> None:
            stop = self._runtime.stamp(queue.stream)
            self._open.append((event, queue.number + 1, mark(queue, ()), start, stop))

        return end

    def _settle(self) -> None:
        runtime = self._runtime
        while self._open and (oldest := self._open[0])[2].poll():
            try:
                self._open.remove(oldest)
            except ValueError:  # another thread was faster
                continue
            event, track, _, start, stop = oldest
            began = self._origin_time + runtime.elapsed_ms(self._origin, start) / 1e3
            self._add(event, track, began, runtime.elapsed_ms(start, stop) / 1e3)
            runtime.destroy_stamp(start)
            runtime.destroy_stamp(stop)

    def waited(self, began: float) -> None:
        self._add({"name": "wait"}, self._HOST, began, time.monotonic() - began)

    def flush(self) -> None:
        self._settle()
        self._file.write()


_files: dict[str, _File] = {}


def tracer_from_environment(rank: int, job: str, home: Queue) -> Tracer | None:
    """The tracer that PYNCCL_TRACE asks for. `job` is the same on ranks that share a timeline."""
    setting = wanted()
    if setting is None or setting == "":
        return None if setting is None else Tracer(rank)
    file = _files.get(setting) or _files.setdefault(setting, _File(setting))
    file.jobs.add(job)
    return FileTracer(rank, file, home)


def wanted() -> str | None:
    """None for no tracing, "" for printing, or else the file's path."""
    setting = os.environ.get("PYNCCL_TRACE", "")
    if setting.lower() in ("", "0", "false", "no", "off"):
        return None
    if setting.lower() in ("1", "true", "yes", "on"):
        return ""
    if not setting.endswith(".json"):
        raise ValueError(
            f"PYNCCL_TRACE is {setting!r}; set it to 1, or to a file name ending in .json"
        )
    path = os.path.abspath(setting)
    if not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise ValueError(f"PYNCCL_TRACE is {setting!r}, which cannot be written; check its folder")
    if os.path.exists(path):
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if file.read(len(_OPENING)) not in (b"", _OPENING):
                raise ValueError(
                    f"PYNCCL_TRACE is {setting!r}, which exists and is not a trace; rename one"
                )
    return path
