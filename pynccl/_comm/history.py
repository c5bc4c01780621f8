"""A communicator's latest calls, as `history()` returns them and as errors show them."""

from __future__ import annotations

from .. import _glue
from .._plans.signature import Record, Signature
from .sites import site_text

LOG = _glue.ENTRIES  # calls remembered
HISTORY = 64  # calls that `history()` returns


def numbered(member: _glue.Member, most: int) -> list[tuple[int, int, Signature]]:
    """The latest calls, oldest first, as (sequence, the number that the user knows, call)."""
    issued, number, found = member.issued, member.issued - member.hidden, []
    for sequence in range(issued, max(0, issued - min(most, LOG - 1)), -1):
        plan = member.log[sequence % LOG]
        found.append((sequence, number + plan.signature.internal, plan.signature))
        number -= not plan.hidden
    return found[::-1]


def site_at(member: _glue.Member, sequence: int) -> str | None:
    return site_text(member.sites[sequence % LOG])


def _at(member: _glue.Member, sequence: int) -> str:
    return f" at {site}" if (site := site_at(member, sequence)) else ""


def describe(member: _glue.Member, sequence: int) -> str:
    for known, number, signature in numbered(member, member.issued - sequence + 1)[:1]:
        if known == sequence:
            return f"call {number}, {signature}{_at(member, sequence)},"
    return f"call {sequence - member.hidden}"


def _shown(member: _glue.Member, most: int) -> list[tuple[int, int, Signature, str]]:
    """A part of a call is shown only while it is not done."""
    unfinished = "failed" if member.failure else "pending"
    return [
        (sequence, number, signature, "done" if sequence <= member.good else unfinished)
        for sequence, number, signature in numbered(member, most)
        if sequence > member.good or not (signature.internal or signature.continues)
    ]


def latest_text(member: _glue.Member) -> str:
    lines = [
        f"  {number}: {signature} {state}{_at(member, sequence)}"
        for sequence, number, signature, state in _shown(member, 8)
    ]
    return "\n".join(["Latest calls:", *lines]) if lines else ""


def records(member: _glue.Member) -> list[Record]:
    found = {}
    for sequence, number, signature, state in _shown(member, 4 * HISTORY):
        found[number] = record = Record(number, *signature[:4], state)
        record.site = site_at(member, sequence)
    return list(found.values())[-HISTORY:]
