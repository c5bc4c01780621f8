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
from .board import Board
from .status import COLLECTIVES, Status, other_end, peer_of

_MOST_LANES = 1024  # in a notice; all calls in the others count as bad


def post_notice(board: Board, good: int) -> Status:
    """For the board's own rank, whose calls up to the sequence `good` have ended."""
    status = board.status(board.rank)
    ended = {lane: count for lane, (count, _) in status.lanes.items()}
    ended |= {lane: first - 1 for lane, (first, _) in board.spans(good, status.issued).items()}
    if status.issued - good > _glue.ENTRIES:  # the board no longer has all those in flight
        ended = {}
    lanes = {lane: (ended[lane], 0) for lane in sorted(ended)[:_MOST_LANES]}
    notice = dataclasses.replace(status, lanes=lanes, note={"verdict": status.verdict})
    board.post_halt_notice(board.rank, notice)
    return notice


def first_bad_call(board: Board, good: int, issued: int) -> tuple[int, dict[int, Status]] | None:
    """The first of this rank's calls after `good` that notices declare bad, and those notices."""
    notices = board.halt_notices()
    if not notices or good >= issued:
        return None
    entries = [board.entry(board.rank, sequence) for sequence in range(good + 1, issued + 1)]
    if board.spoils_all or None in entries:
        return good + 1, notices
    for entry in filter(None, entries):
        lane = other_end(entry.lane, board.rank)
        against = {
            rank: notice
            for rank, notice in notices.items()
            if (lane == COLLECTIVES or rank == peer_of(entry.lane))
            and entry.number > notice.count(lane)
        }
        if against:
            return entry.sequence, against
    return None


def acknowledge(board: Board, count: int = sys.maxsize) -> None:
    """This rank has acted on that many notices. By default, also on all that are yet to come."""
    board.post("acknowledged", count)
