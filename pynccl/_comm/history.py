"""A communicator's latest calls, as `history()` returns them and as errors show them."""

from __future__ import annotations

from .. import _glue
from .._plans.signature import Record, Signature
from .sites import site_text, where_from

LOG = _glue.ENTRIES  # calls remembered
HISTORY = 64  # calls that `history()` returns


def numbered(state: _glue.CommState, most: int) -> list[tuple[int, int, Signature]]:
    """The latest calls, oldest first, as (sequence, the number that the user knows, call)."""
    issued, number, found = state.issued, state.issued - state.hidden, []
    for sequence in range(issued, max(0, issued - min(most, LOG - 1)), -1):
        plan = state.log[sequence % LOG]
        found.append((sequence, number + plan.signature.internal, plan.signature))
        number -= not plan.hidden
    return found[::-1]


def site_at(state: _glue.CommState, sequence: int) -> str | None:
    return site_text(state.sites[sequence % LOG])


def _at(state: _glue.CommState, sequence: int) -> str:
    return where_from(state.sites[sequence % LOG])


def describe(state: _glue.CommState, sequence: int) -> str:
    for known, number, signature in numbered(state, state.issued - sequence + 1)[:1]:
        if known == sequence:
            return f"call {number}, {signature}{_at(state, sequence)},"
    return f"call {sequence - state.hidden}"


def _shown(state: _glue.CommState, most: int) -> list[tuple[int, int, Signature, str]]:
    """A part of a call is shown only while it is not done."""
    unfinished = "failed" if state.failure else "pending"
    return [
        (sequence, number, signature, "done" if sequence <= state.good else unfinished)
        for sequence, number, signature in numbered(state, most)
        if sequence > state.good or not (signature.internal or signature.continues)
    ]


def latest_text(state: _glue.CommState) -> str:
    lines = [
        f"  {number}: {signature} {outcome}{_at(state, sequence)}"
        for sequence, number, signature, outcome in _shown(state, 8)
    ]
    return "\n".join(["Latest calls:", *lines]) if lines else ""


def records(state: _glue.CommState) -> list[Record]:
    found = {}
    for sequence, number, signature, outcome in _shown(state, 4 * HISTORY):
        found[number] = record = Record(number, *signature[:4], outcome)
        record.site = site_at(state, sequence)
    return list(found.values())[-HISTORY:]
