"""What a message can say. `grammar` makes these from text."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias


class Version(NamedTuple):
    library: str  # "nccl", or "rccl" for AMD's port
    number: str
    cuda: str | None


class Detail(NamedTuple):
    """One value of something that may differ between ranks, such as the network."""

    topic: str
    value: str


class Setting(NamedTuple):
    name: str
    value: str


class Lifecycle(NamedTuple):
    """A rank names its communicator. `event` is "Init START", "Abort COMPLETE" and so on."""

    pointer: str
    rank: int
    size: int
    event: str
    id: str | None = None
    parent: str | None = None
    split: str | None = None  # which child of the parent


class Layout(NamedTuple):
    pointer: str | None
    rank: int | None
    size: int
    nodes: int | None


class RingOrder(NamedTuple):
    channel: int
    ranks: tuple[int, ...]
    cut: bool


class RingLink(NamedTuple):
    channel: int
    before: int
    rank: int
    after: int


class TreeLink(NamedTuple):
    channel: int
    parent: int  # -1 for the root
    rank: int
    children: tuple[int, ...]


class TreeLinks(NamedTuple):
    links: tuple[TreeLink, ...]


class Property(NamedTuple):
    """A `Detail` that belongs to the communicator being set up."""

    topic: str
    value: str


class TableRow(NamedTuple):
    """A row of the tuning table."""

    label: str
    cells: tuple[str, ...]


class Connection(NamedTuple):
    transport: str
    source: int | None
    target: int | None
    end: str | None  # "send" or "receive"; only the network logs both ends
    device: int | None
    gpu_direct: bool
    proxied: bool


class Choice(NamedTuple):
    collective: str | None
    algorithm: str
    protocol: str | None
    bytes: int


class Call(NamedTuple):
    name: str
    elements: int
    size: int


class InitTime(NamedTuple):
    rank: int
    seconds: float
    phases: dict[str, float]


class Failure(NamedTuple):
    """A step of the trace that NCCL prints as an error code travels up its stack."""

    place: str
    code: int


# Printed while a communicator is set up, by the thread that sets it up, but without naming it.
SetupFact: TypeAlias = Layout | RingOrder | RingLink | TreeLinks | Property | TableRow
JobFact: TypeAlias = Version | Detail | Setting | Connection | Choice | Call | InitTime | Failure
Fact: TypeAlias = SetupFact | JobFact | Lifecycle


def highest_rank(fact: SetupFact) -> int:
    """The highest rank in a ring or a tree, and -1 for any other fact."""
    if isinstance(fact, TreeLinks):
        return max(max(link.parent, link.rank, *link.children) for link in fact.links)
    if isinstance(fact, RingOrder):
        return max(fact.ranks, default=-1)
    return max(fact[1:]) if isinstance(fact, RingLink) else -1
