"""A timeline in Chrome's trace format: a process for each rank, and a thread for each stream."""

from __future__ import annotations

import fcntl
import json
import threading
import time
from typing import Any

from ..._glue import Task
from ..sites import site_text
from ..state import CommState
from .steps import steps_of, titled
from .tracer import TimingTracer

OPENING = b'{"traceEvents":'
_MOST_EVENTS = 200_000  # kept by one process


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


_files: dict[str, _File] = {}


class Timeline(TimingTracer):
    def __init__(self, state: CommState, path: str, job: str) -> None:
        """`job` is the same on the ranks that share the file."""
        super().__init__(state)
        self._file = _files.get(path) or _files.setdefault(path, _File(path))
        self._file.jobs.add(job)
        self._tracks: set[int] = set()
        self._clock = time.time() - time.monotonic()  # machines share only the wall clock
        self._name("process_name", 0, f"rank {self.rank}")

    def _name(self, kind: str, track: int, name: str) -> None:
        self._file.add(
            {"ph": "M", "name": kind, "pid": self.rank, "tid": track, "args": {"name": name}}
        )

    def describe(self, task: Task) -> dict[str, Any]:
        titles = titled(task)
        steps: dict[object, list[str]] = {}
        for call, text in steps_of(task):
            steps.setdefault(call, []).append(text.lstrip())
        details: dict[str, Any] = {
            f"{title}: {call.plan.signature}": steps.get(call, []) for title, call in titles
        }
        sites = dict.fromkeys(filter(None, (site_text(call.site) for _, call in titles)))
        details["site"], details["communicator"] = ", ".join(sites), self.names.name
        names = dict.fromkeys(call.plan.signature.name for _, call in titles)
        return {"name": ", ".join(names), "args": details}

    def add(self, description: Any, track: int, began: float, seconds: float) -> None:
        if track not in self._tracks:
            self._tracks.add(track)
            self._name("thread_name", track, f"stream {track - 1}" if track else "host")
        times = {"ts": 1e6 * (began + self._clock), "dur": 1e6 * seconds}
        self._file.add({**description, **times, "ph": "X", "pid": self.rank, "tid": track})

    def waited(self, began: float) -> None:
        self.add({"name": "wait"}, self.THREAD, began, time.monotonic() - began)

    def flush(self) -> None:
        self.settle(0.25)
        self._file.write()
