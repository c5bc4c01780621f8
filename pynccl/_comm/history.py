"""A communicator's latest calls, as `history()` returns them and as errors show them."""

from __future__ import annotations

from .. import _glue
from .._plans.signature import Record, Signature

LOG = 1024  # calls remembered; a power of two
HISTORY = 64  # calls that `history()` returns


def numbered(member: _glue.Member, most: int) -> list[tuple[int, int, Signature]]:
    """The latest calls, oldest first, as (sequence, the number that the user knows, call)."""
    issued, number, found = member.issued, member.issued - member.hidden, []
    for sequence in range(issued, max(0, issued - min(most, LOG - 1)), -1):
        plan = member.log[sequence % LOG]
        found.append((sequence, number + plan.signature.internal, plan.signature))
        number -= not plan.hidden
    return found[::-1]


def describe(member: _glue.Member, sequence: int) -> str:
    for known, number, signature in numbered(member, LOG):
        if known == sequence:
            return f"call {number}, {signature},"
    return f"call {sequence - member.hidden}"


def _shown(member: _glue.Member, most: int) -> list[tuple[int, Signature, str]]:
    """A part of a call is shown only while it is not done."""
    unfinished = "failed" if member.failure else "pending"
    return [
        (number, signature, "done" if sequence <= member.good else unfinished)
        for sequence, number, signature in numbered(member, most)
        if sequence > member.good or not (signature.internal or signature.continues)
    ]


def latest_text(member: _glue.Member) -> str:
    lines = [f"  {number}: {signature} {state}" for number, signature, state in _shown(member, 8)]
    return "\n".join(["Latest calls:", *lines]) if lines else ""


def records(member: _glue.Member) -> list[Record]:
    found = {
        number: Record(number, *signature[:4], state)
        for number, signature, state in _shown(member, 4 * HISTORY)
    }
    return list(found.values())[-HISTORY:]
