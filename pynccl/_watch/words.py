"""The wording of what the ranks have found out about each other."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from .._errors import SAME_ORDER, Names, describe_mismatch, side_by_side
from .circles import Graph, reachable
from .status import ABORTED, ABSENT, CLOSED, COLLECTIVES, DEAD, FAILED, Entry, Status

SAME_GROUPS = (
    "NCCL sorts the collectives of a group, so every rank must put the same ones in a group."
)
_ENDS = {
    CLOSED: "closed its communicator or exited",
    ABORTED: "raised an exception or aborted",
    FAILED: "gave up",
    DEAD: "was killed or crashed",
}


def whereabouts(status: Status) -> str:
    if status.presence == ABSENT:
        return "not known; it does not answer"
    end = _ENDS.get(status.presence, "was stopped by a signal or a debugger" * status.stopped)
    return status.last_call + (end and f", and then {end}")


def grouped(entry: Entry) -> str:
    how = ("alone", "last in a group", "first in a group", "inside a group")[entry.fused]
    return f"{entry}, {how}"


def mismatch(
    names: Names, lane: int, statuses: Mapping[int, Status], *, in_pairs: bool = False
) -> str:
    """`statuses` are those of the lane's ranks, each with its entry for the call if it has one.

    `in_pairs`: a send and its recv are known to differ, though the entries do not show it.
    """
    entries = {rank: status.entries[-1] for rank, status in statuses.items() if status.entries}
    alike = len({entry.call for entry in entries.values()}) == 1
    by_groups = alike and len({entry.fused for entry in entries.values()}) > 1
    absent = "not here yet; last in " if lane == COLLECTIVES else ""
    rows = {
        rank: (grouped if by_groups else str)(entries[rank])
        if rank in entries
        else absent * (status.presence != ABSENT) + whereabouts(status)
        for rank, status in statuses.items()
    }
    describe = partial(describe_mismatch, rows, names)
    if by_groups:
        return describe(what="the ranks grouped their calls differently", advice=SAME_GROUPS)
    if lane == COLLECTIVES and not in_pairs:
        return describe(advice=SAME_ORDER)
    if len(entries) == len(statuses) and not in_pairs:
        return describe(what="a send and its recv differ")
    return describe(
        what="a send and its recv differ, and at least one is a part of a collective",
        advice="The counts of a _v call must fit those of the other ranks, and a send or recv must "
        "be on the same side of a collective as its other half, also inside a group.",
    )


def loss(names: Names, lost: Mapping[int, Status]) -> str:
    rank, status = next(iter(lost.items()))
    end = _ENDS[status.presence]
    if status.presence == FAILED:
        end += f", because {status.verdict.get('text', 'it failed')}"
    who = names([rank]) + (f" (pid {status.pid})" if status.pid else "")
    last = f"; its last call was {status.last_call}" if status.pid else ""
    return f"{who} {end}{last}{f'; {names(lost)} are gone' * (len(lost) > 1)}."


def waits(graph: Graph, start: str) -> str:
    """A table of the waits that this one depends on, by the ranks' numbers in the job."""
    rows: dict[int, str] = {}
    for name in reachable(graph, start):
        if isinstance(wait := graph.get(name), dict) and wait["needs"]:
            text = wait["call"] + (wait["awaited"] and f", waits for {wait['awaited']}")
            rows[wait["rank"]] = "; ".join(filter(None, [rows.get(wait["rank"]), text]))
    return side_by_side(dict(sorted(rows.items()))) if rows else ""


def circle(graph: Graph, start: str) -> str:
    return (
        "in this circle every rank is waiting for another (by their numbers in the job)\n"
        f"{waits(graph, start)}\n"
        "A rank may have skipped a call, or made two in another order than the rest. A send ends "
        "only after its recv has begun, so ranks that exchange need send_recv or a group."
    )
