"""Who waits for whom, across all communicators, and whether that can ever end.

A *wait* is a rank's oldest unfinished launch on one communicator. Each process says which waits it
has, what each needs first, and which of them its threads are blocked on. A need is another wait,
or a process that has yet to make a call. The process is stuck only if all its threads are, since
any of them might make that call.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, TypeAlias, TypedDict

from .._process import is_own_thread

FRESH_SECONDS = 3.0
_BEATS = 3
_PARTLY = "some of "  # marks a process that has other threads too


class Wait(TypedDict):
    sequence: int
    beat: int  # how often it has been looked at, and was still unfinished
    time: float
    rank: int  # in the job
    call: str
    awaited: str
    needs: list[str]  # names of waits, and of processes
    needs_all: bool  # or else any one of them may be enough
    unstarted: list[tuple[int, int]]  # the first number in each lane that must wait for it


class Blocked(TypedDict):
    """A thread."""

    beat: int
    time: float
    needs: list[str]


# Of every process that can be seen: its waits, and under its own name its threads, if all block.
Graph: TypeAlias = dict[str, Any]

waits: dict[str, Wait] = {}
_threads: dict[int, Blocked] = {}
os.register_at_fork(after_in_child=waits.clear)
os.register_at_fork(after_in_child=_threads.clear)


def note_blocked(names: list[str]) -> None:
    """This thread does nothing until all those waits are over."""
    before = _threads.get(threading.get_ident())
    beat = before["beat"] + 1 if before and before["needs"] == names else 0
    _threads[threading.get_ident()] = {"beat": beat, "time": time.monotonic(), "needs": names}


def note_unblocked() -> None:
    """This thread may go on before its waits are over."""
    _threads.pop(threading.get_ident(), None)


def own_graph(process: str) -> Graph:
    now = time.monotonic()
    for table in (waits, _threads):
        for name, each in table.copy().items():
            if now - each["time"] > FRESH_SECONDS:
                table.pop(name, None)  # type: ignore[arg-type]
    blocked = [_threads.get(ident) for ident in _users_threads()]
    if not any(blocked):
        return dict(waits)
    return {**waits, ("" if all(blocked) else _PARTLY) + process: list(filter(None, blocked))}


def _users_threads() -> list[int]:
    """All but pynccl's own. A thread that C has started is seen only while it runs Python."""
    named = {thread.ident: thread.name for thread in threading.enumerate()}
    found = []
    for ident, frame in sys._current_frames().items():
        while (caller := frame.f_back) is not None:  # read once: that thread is still running
            frame = caller
        is_callback = frame.f_globals.get("__name__", "").startswith("pynccl._")
        if not (is_callback or is_own_thread(named.get(ident, ""))):
            found.append(ident)
    return found


def at_face_value(graph: Graph) -> Graph:
    """As if the threads that are not blocked would make no call. It is for messages only."""
    return {name.removeprefix(_PARTLY): node for name, node in graph.items()}


def _parts(node: Any) -> list[Any]:
    return node if isinstance(node, list) else [node]


def reachable(graph: Graph, start: str) -> list[str]:
    """Nearest first."""
    found = {start: None}
    for name in (queue := [start]):
        for part in _parts(graph.get(name, [])):
            queue += (new := [need for need in dict.fromkeys(part["needs"]) if need not in found])
            found |= dict.fromkeys(new)
    return list(found)


def knot(graph: Graph, start: str) -> Graph:
    """The part of the graph that keeps `start` stuck for ever; empty if it may yet go on."""
    stuck = {name: graph[name] for name in reachable(graph, start) if name in graph}

    def holds(part: Any) -> bool:
        needs = [need in stuck for need in part["needs"]]
        return any(needs) and (part.get("needs_all", True) or all(needs))

    while free := [name for name, node in stuck.items() if not all(map(holds, _parts(node)))]:
        for name in free:
            del stuck[name]
    return {name: stuck[name] for name in reachable(stuck, start) if name in stuck}


def confirms(earlier: Graph, later: Graph) -> bool:
    """The notes were not all written at one moment. But if each is the same after its writer has
    looked several times more, there was a moment when all were true."""

    def states(graph: Graph) -> Iterable[Any]:
        return (part for name in sorted(graph) for part in _parts(graph[name]))

    return same(earlier, later) and all(
        new["beat"] >= old["beat"] + _BEATS
        for old, new in zip(states(earlier), states(later), strict=True)
    )


def same(first: Graph, second: Graph) -> bool:
    def shape(graph: Graph) -> object:
        return {
            name: [(part.get("sequence"), part["needs"]) for part in _parts(node)]
            for name, node in graph.items()
        }

    return shape(first) == shape(second)
