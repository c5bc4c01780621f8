"""Halt notices: what a rank tells the others before it stops its NCCL kernels.

A kernel that is aborted stops waiting for its peers, but still marks each of its steps as sent. The
peers then finish with garbage and no error, even if they make the call much later. So a rank first
posts a notice with its cause and, for each lane, how many of its calls it has seen to end. Any
later call with that rank is bad, and every rank reads the notices before it hands over a result.

A rank with calls in flight could also pass garbage on, to ranks that the notice does not concern.
So it has to acknowledge the notice. If the notice concerns it, it first posts one of its own.
"""

from __future__ import annotations

import dataclasses
import sys

from .. import _glue
from .comm_log import CommLog
from .status import COLLECTIVES, Status, other_end, peer_of

_MOST_LANES = 1024  # in a notice; all calls in the others count as bad


def post_notice(comm_log: CommLog, good: int) -> Status:
    """For the log's own rank, whose calls up to the sequence `good` have ended."""
    status = comm_log.status(comm_log.rank)
    ended = {lane: count for lane, (count, _) in status.lanes.items()}
    ended |= {lane: first - 1 for lane, (first, _) in comm_log.spans(good, status.issued).items()}
    if status.issued - good > _glue.ENTRIES:  # its log has lost some of those in flight
        ended = {}
    lanes = {lane: (ended[lane], 0) for lane in sorted(ended)[:_MOST_LANES]}
    notice = dataclasses.replace(status, lanes=lanes, note={"verdict": status.verdict})
    comm_log.post_halt_notice(comm_log.rank, notice)
    return notice


def first_bad_call(
    comm_log: CommLog, good: int, issued: int
) -> tuple[int, dict[int, Status]] | None:
    """The first of this rank's calls after `good` that notices declare bad, and those notices."""
    notices = comm_log.halt_notices()
    if not notices or good >= issued:
        return None
    entries = [comm_log.entry(comm_log.rank, sequence) for sequence in range(good + 1, issued + 1)]
    if comm_log.spoils_all or None in entries:
        return good + 1, notices
    for entry in filter(None, entries):
        lane = other_end(entry.lane, comm_log.rank)
        against = {
            rank: notice
            for rank, notice in notices.items()
            if (lane == COLLECTIVES or rank == peer_of(entry.lane))
            and entry.number > notice.count(lane)
        }
        if against:
            return entry.sequence, against
    return None


def acknowledge(comm_log: CommLog, count: int = sys.maxsize) -> None:
    """This rank has acted on that many notices. By default, also on all that are yet to come."""
    comm_log.post("acknowledged", count)
