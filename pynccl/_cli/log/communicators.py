"""Working out which communicator a message belongs to, and collecting each one's facts.

Rings, trees and the like do not name their communicator. They belong to the one that their thread
is setting up: that of the "Init START" before them or, up to 2.18.1, the "Init COMPLETE" after.
Across ranks, a communicator is known by its commId, or by its parent and color. Where the log has
neither, those of one size are pooled, and nothing is shown that their lines disagree on.

A line whose header is damaged or gone has no thread to go by. It is placed by the communicator's
address if it gives one, and otherwise only if the log has a single communicator.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from dataclasses import dataclass, field

from . import facts
from .facts import Layout, Lifecycle, Property, SetupFact, TableRow
from .limits import CAPS, Limits
from .records import Thread
from .topology import Ring, Tree

_DETAILS = "details of communicators"
_MAX_WAITING = 500_000  # numbers in the facts that wait for an "Init COMPLETE"
_TABLE_CELL = re.compile(r"([0-9]{1,9}\.[0-9])/([0-9]{1,9}\.[0-9])")


@dataclass(slots=True)
class Member:
    """A rank of a communicator."""

    host: str | None
    pid: int | None
    pointer: str  # the communicator's address in that process
    repeated: bool = False  # it came again, so this is several communicators that look alike
    started: bool = False
    completed: bool = False
    aborted: bool = False


@dataclass(eq=False)
class Communicator:
    size: int | None
    id: str | None = None
    parent: Communicator | None = None
    split: str | None = None
    nodes: set[int] = field(default_factory=set)
    members: dict[int, Member] = field(default_factory=dict)
    rings: dict[int, Ring] = field(default_factory=dict)
    trees: dict[int, Tree] = field(default_factory=dict)
    properties: set[Property] = field(default_factory=set)
    # (collective, "Ring/LL") to the latency in microseconds and the bandwidth in GB/s
    model: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    model_columns: tuple[str, ...] = ()

    @property
    def identified(self) -> bool:
        return self.id is not None or (self.parent is not None and self.parent.identified)


@dataclass(slots=True)
class _Setup:
    """What one thread has printed of the communicator that it is setting up."""

    pointer: str | None = None
    size: int | None = None
    known: bool = False  # an "Init START" has named it
    communicator: Communicator | None = None  # stays None if there was no room for it
    waiting: list[SetupFact] = field(default_factory=list)


def _weight(fact: SetupFact) -> int:
    if isinstance(fact, facts.RingOrder | TableRow):
        return 1 + len(fact[1])
    return 4 * len(fact.links) if isinstance(fact, facts.TreeLinks) else 2


class Directory:
    """All the communicators of a log."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.communicators: dict[object, Communicator] = {}
        self._setups: OrderedDict[Thread, _Setup] = OrderedDict()
        self._by_pointer: OrderedDict[tuple[str, int, str], Communicator] = OrderedDict()
        self._waiting = 0
        # For lines with a damaged header: the same two tables, without the host's name
        self._by_ids: dict[tuple[int, int], Thread] = {}
        self._by_address: OrderedDict[str, tuple[int | None, Communicator]] = OrderedDict()
        self._headless: list[SetupFact] = []
        self._headless_weight = 0

    def add_lifecycle(self, thread: Thread | None, fact: Lifecycle) -> None:
        if not fact.event.startswith("Init "):
            if fact.event.startswith("Abort "):
                communicator = self._find(thread, fact.pointer, fact.size)
                communicator = communicator or self._identify(thread, fact)
                if member := self._member(communicator, thread, fact.pointer, fact.rank):
                    member.aborted = True
            return
        starting = fact.event == "Init START"
        communicator = self._identify(thread, fact)
        if member := self._member(communicator, thread, fact.pointer, fact.rank):
            member.started |= starting
            member.completed = not starting
        if communicator:
            self._remember(thread, fact.pointer, communicator)
        if thread is None:
            return
        if not starting:
            thread = self._mended(thread)
        if setup := self._setups.get(thread):
            if not starting and setup.pointer in (None, fact.pointer):
                setup.known, setup.communicator = True, communicator
            self._close(thread)
        if starting:
            self._open(thread, _Setup(fact.pointer, fact.size, True, communicator))

    def add_setup_fact(self, thread: Thread | None, fact: SetupFact) -> None:
        if thread is None:
            self._add_headless(fact)
            return
        thread = self._mended(thread)
        setup = self._setups.get(thread)
        if setup and isinstance(fact, Layout) and setup.pointer not in (None, fact.pointer):
            self._close(thread)  # the thread has moved on, and the lines between are missing
            setup = None
        setup = setup or self._open(thread, _Setup())
        if isinstance(fact, Layout):
            setup.pointer, setup.size = fact.pointer, fact.size
        if setup.known:
            self._apply(setup.communicator, thread, fact)
            return
        setup.waiting.append(fact)
        self._waiting += _weight(fact)
        while self._waiting > _MAX_WAITING:
            self._close(next(iter(self._setups)))

    def finish(self) -> None:
        """Place the facts whose "Init COMPLETE" never came."""
        for thread in list(self._setups):
            self._close(thread)
        self._place_headless()

    def _add_headless(self, fact: SetupFact) -> None:
        if isinstance(fact, Layout) and (named := self._find(None, fact.pointer, fact.size)):
            self._apply(named, None, fact)
            return
        self._headless.append(fact)
        self._headless_weight += _weight(fact)
        if self._headless_weight > _MAX_WAITING:
            self._place_headless()

    def _place_headless(self) -> None:
        waiting, self._headless, self._headless_weight = self._headless, [], 0
        for fact in waiting:
            if isinstance(fact, Layout):
                named = self._find(None, fact.pointer, fact.size)
                self._apply(named or self._pool(fact.size), None, fact)
        sized = [each for each in self.communicators.values() if each.size]
        rest = [fact for fact in waiting if not isinstance(fact, Layout)]
        if rest:
            fits = len(sized) == 1 and max(map(facts.highest_rank, rest)) < (sized[0].size or 0)
            communicator = sized[0] if fits else self._pool(None)
            for fact in rest:
                self._apply(communicator, None, fact)

    def _mended(self, thread: Thread) -> Thread:
        """The thread with an open setup that this one is, but for the start of its host's name."""
        if thread in self._setups or (other := self._by_ids.get(thread[1:])) is None:
            return thread
        alike = thread.host.endswith(other.host) or other.host.endswith(thread.host)
        return other if alike else thread

    def _open(self, thread: Thread, setup: _Setup) -> _Setup:
        if len(self._setups) >= CAPS["processes"]:
            self._close(next(iter(self._setups)))
        self._setups[thread] = setup
        self._by_ids[thread[1:]] = thread
        return setup

    def _close(self, thread: Thread) -> None:
        setup = self._setups.pop(thread)
        if self._by_ids.get(thread[1:]) == thread:
            del self._by_ids[thread[1:]]
        communicator = setup.communicator
        if not setup.known:
            communicator = self._find(thread, setup.pointer, setup.size) or self._pool(setup.size)
        for fact in setup.waiting:
            self._waiting -= _weight(fact)
            self._apply(communicator, thread, fact)

    def _remember(self, thread: Thread | None, pointer: str, communicator: Communicator) -> None:
        self._by_address[pointer] = thread.pid if thread else None, communicator
        if thread:
            self._by_pointer[thread.host, thread.pid, pointer] = communicator
        for table in (self._by_address, self._by_pointer):
            if len(table) > 2 * CAPS["processes"]:
                table.popitem(last=False)

    def _find(
        self, thread: Thread | None, pointer: str | None, size: int | None = None
    ) -> Communicator | None:
        """The communicator at this address in the thread's process, if it has this size."""
        if pointer is None:
            return None
        found = self._by_pointer.get((thread.host, thread.pid, pointer)) if thread else None
        if found is None and pointer in self._by_address:
            pid, candidate = self._by_address[pointer]
            if thread is None or pid in (None, thread.pid):
                found = candidate
        return found if found and size in (None, found.size) else None

    def _pool(self, size: int | None) -> Communicator | None:
        return self._entry(size, Communicator(size))

    def _entry(self, key: object, new: Communicator) -> Communicator | None:
        return self.limits.entry("communicators", self.communicators, key, lambda: new)

    def _identify(self, thread: Thread | None, fact: Lifecycle) -> Communicator | None:
        if fact.id is None and fact.split is None:
            return self._pool(fact.size)
        parent = self._find(thread, fact.parent)
        key = (fact.size, fact.id) if fact.id else (fact.size, parent, fact.split)
        return self._entry(key, Communicator(fact.size, fact.id, parent, fact.split))

    def _member(
        self, communicator: Communicator | None, thread: Thread | None, pointer: str, rank: int
    ) -> Member | None:
        if communicator is None or rank >= (communicator.size or 0):
            return None
        host, pid = thread[:2] if thread else (None, None)
        new = Member(host, pid, pointer)
        member = self.limits.entry(_DETAILS, communicator.members, rank, lambda: new)
        if member is None:
            return None
        if member.pid is None:
            member.host, member.pid = host, pid
        # Hosts are not compared: other output may have run into their names.
        if member.pointer != pointer or pid not in (None, member.pid):
            member.repeated = True
        return member

    def _apply(self, to: Communicator | None, thread: Thread | None, fact: SetupFact) -> None:
        if to is None:
            return
        limits = self.limits
        match fact:
            case Layout(pointer, rank, _, nodes):
                if pointer is not None and rank is not None:
                    self._member(to, thread, pointer, rank)
                if nodes is not None:
                    limits.add(_DETAILS, to.nodes, nodes)
            case facts.RingOrder(channel, ranks):
                ring = limits.entry(_DETAILS, to.rings, channel, Ring)
                known = len(ring.order.ranks) if ring and ring.order else 0
                if ring and limits.take(_DETAILS, max(len(ranks) - known, 0)):
                    ring.add_order(fact)
            case facts.RingLink(channel, before, rank, after):
                ring = limits.entry(_DETAILS, to.rings, channel, Ring)
                if ring:
                    new = (rank not in ring.after) + (before not in ring.after)
                    new += (rank not in ring.before) + (after not in ring.before)
                    if limits.take(_DETAILS, new):
                        ring.add_link(fact)
            case facts.TreeLinks(links):
                for link in links:
                    if tree := limits.entry(_DETAILS, to.trees, link.channel, Tree):
                        new = sum(rank not in tree.parents for rank in (link.rank, *link.children))
                        if limits.take(_DETAILS, new):
                            tree.add_link(link)
            case Property():
                limits.add(_DETAILS, to.properties, fact)
            case TableRow():
                self._add_row(to, fact)

    def _add_row(self, to: Communicator, row: TableRow) -> None:
        if row.label in ("Latency/AlgBw", "Algorithm"):
            to.model_columns = row.cells
        elif row.label == "Protocol":  # from 2.18, each algorithm spans three protocols
            algorithms = [name for name in to.model_columns if "/" not in name for _ in range(3)]
            to.model_columns = tuple(map("/".join, zip(algorithms, row.cells, strict=False)))
        else:
            for column, cell in zip(to.model_columns, row.cells, strict=False):
                match = _TABLE_CELL.fullmatch(cell)
                if match and "/" in column and float(match[2]):  # no bandwidth means not usable
                    cost = float(match[1]), float(match[2])
                    if (row.label, column) not in to.model and self.limits.take(_DETAILS):
                        to.model[row.label, column] = cost
