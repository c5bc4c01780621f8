"""What one rank can know of another, whether it read that from shared memory or was sent it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

# A rank's calls go in lanes (src/glue/watch.c): this one, and two for each peer.
COLLECTIVES = 0

# Where a rank is. The first means that nothing is known of it.
ABSENT, PRESENT, CLOSED, ABORTED, FAILED, DEAD = range(6)


def peer_of(lane: int) -> int:
    return (lane - 1) // 2


def other_end(lane: int, rank: int) -> int:
    """The lane in which a peer has the calls that belong with those in this lane of `rank`."""
    return COLLECTIVES if lane == COLLECTIVES else 2 * rank + (2 if lane % 2 else 1)


class Entry(NamedTuple):
    """One call."""

    sequence: int  # among all the rank's calls
    lane: int
    number: int  # within the lane
    digest: int  # of the lane, up to and including this call
    fused: int  # not 0 if it shares an NCCL group with another collective
    call: str
    site: str

    def __str__(self) -> str:
        return f"{self.call} at {self.site}" if self.site else self.call


class Query(NamedTuple):
    """Asks for the entries of a lane that lead up to a number, or for all of it if that is 0."""

    lane: int
    number: int
    most: int = 1


@dataclasses.dataclass
class Status:
    presence: int = ABSENT
    pid: int = 0
    process: int = 0  # unique in the job, which a pid is not
    stopped: bool = False  # by a signal or a debugger
    issued: int = 0
    good: int = 0  # the calls that it knows to be over
    grouping: int = 0  # a digest of how it has grouped its collectives
    lanes: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)  # count, digest
    latest: Entry | None = None
    entries: list[Entry] = dataclasses.field(default_factory=list)  # those of the query
    # By topic: "waits", "verdict", "acknowledged" and "summary".
    note: dict[str, Any] = dataclasses.field(default_factory=dict)
    notices: int = 0  # how many halt notices its machine has had (halts.py)
    owes_answer: bool = False  # it has work in flight, and has not acknowledged them all

    @property
    def verdict(self) -> dict[str, Any]:
        """Why it has failed, if it has."""
        return dict(self.note.get("verdict", {}))

    def count(self, lane: int) -> int:
        return self.lanes.get(lane, (0, 0))[0]

    def with_only(self, number: int) -> Status:
        """The same, with just the entry of that number."""
        entries = [entry for entry in self.entries if entry.number == number]
        return dataclasses.replace(self, entries=entries)

    @property
    def last_call(self) -> str:
        return "init" if self.latest is None else str(self.latest)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "lanes": list(self.lanes.items())}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Status:
        status = cls(**fields)
        status.lanes = {lane: (count, digest) for lane, (count, digest) in fields["lanes"]}
        status.latest = fields["latest"] and Entry(*fields["latest"])
        status.entries = [Entry(*each) for each in fields["entries"]]
        return status
