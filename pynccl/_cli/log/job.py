"""The running totals of a log. Nothing here grows with its length: see `limits`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from . import facts, grammar, known
from .communicators import Directory
from .limits import Limits
from .reader import Source
from .records import Record, find_records

MAX_HOSTS_NAMED = 16
# Warnings that differ only in these are counted as one. Error codes, the group, are not among them.
_VARYING = re.compile(
    r"((?:status=|error |failure )[0-9]+)|\b(?:0x)?[0-9a-f]{8,}\b|0x\w+|[0-9]+|(?<=/nccl-)\w+"
)
_IN_PROGRESS = 7
_CALLS = "kinds of calls and algorithms"
_SETTINGS = "settings and versions"
# These facts end in fixed words. Of any other, a cut may have taken digits or a suffix unnoticed.
_SAFE_WHEN_CUT = (facts.Call, facts.Choice, facts.Lifecycle, facts.Version, facts.InitTime)


@dataclass
class Sighting:
    """Messages of one kind: the first as an example, and how many there were."""

    level: str
    message: str
    file: str
    line: int
    topic: str | None = None  # a key of known.TOPICS
    count: int = 0
    hosts: set[str] = field(default_factory=set)  # the first few

    def count_in(self, record: Record) -> None:
        self.count += 1
        if record.thread and len(self.hosts) <= MAX_HOSTS_NAMED:
            self.hosts.add(record.thread.host)


@dataclass
class Transport:
    lines: int = 0
    gpu_direct: int = 0
    proxied: int = 0
    devices: set[int] = field(default_factory=set)
    # (source, target) to the host that logged each end
    pairs: dict[tuple[int, int], dict[str | None, str | None]] = field(default_factory=dict)


@dataclass
class Span:
    """How many numbers there were, and the least and greatest."""

    count: int = 0
    least: int = 10**20
    most: int = 0

    def add(self, number: int) -> None:
        self.count += 1
        if number < self.least:
            self.least = number
        if number > self.most:
            self.most = number


class Job:
    """Everything seen so far, in all files."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.directory = Directory(self.limits)
        self.processes: dict[tuple[str, int], int] = {}  # (host, pid) to its number of messages
        self.largest_size = 0
        self.highest_rank = -1
        self.details: set[facts.Detail] = set()
        self.settings: set[facts.Setting] = set()
        self.transports: dict[str, Transport] = {}
        self.choices: dict[tuple[str | None, str, str | None], Span] = {}
        self.calls: dict[str, Span] = {}
        self.slowest_init: facts.InitTime | None = None
        self.warnings: dict[str, Sighting] = {}
        self.topics: dict[str, Sighting] = {}
        self.failures: dict[int, Sighting] = {}
        self.levels: set[str] = set()
        self.garbled = 0
        self.folded = 0

    def read(self, source: Source) -> None:
        for number, line in source.lines():
            for record in find_records(line):
                source.messages += self._add(record, source.name, number)

    def _add(self, record: Record, file: str, line: int) -> bool:
        """Take a message in. Returns False if, after all, it seems not to be NCCL's."""
        thread, level, text, certain, cut, folded = record
        warns = level in ("WARN", "ATTN") or text.startswith("HINT: ")
        fact = None if warns else grammar.parse(text)
        if fact is None and not certain:
            return False
        self.levels.add(level)
        self.folded += folded
        self.garbled += cut
        if thread:
            process = thread[:2]
            if process in self.processes or self.limits.take("processes"):
                self.processes[process] = self.processes.get(process, 0) + 1
        if warns:
            self._add_warning(record, file, line)
        elif fact is None:
            self._add_topic(known.topic_of_info(text), record, file, line)
        elif not cut or isinstance(fact, _SAFE_WHEN_CUT):
            self._add_fact(fact, record, file, line)
        return True

    def _add_warning(self, record: Record, file: str, line: int) -> None:
        shape = _VARYING.sub(lambda match: match[1] or "#", record.text)
        sighting = self.warnings.get(shape)
        topic = sighting.topic if sighting else known.topic_of_warning(record.text)
        if sighting is None and self.limits.take("distinct warnings"):
            level = "HINT" if record.level == "INFO" else record.level
            sighting = self.warnings[shape] = Sighting(level, record.text, file, line, topic)
        if sighting:
            sighting.count_in(record)
        self._add_topic(topic, record, file, line)  # even if the table of warnings is full

    def _add_topic(self, topic: str | None, record: Record, file: str, line: int) -> None:
        if topic is not None:
            if topic not in self.topics:
                self.topics[topic] = Sighting(record.level, record.text, file, line, topic)
            self.topics[topic].count_in(record)

    def _add_fact(self, fact: facts.Fact, record: Record, file: str, line: int) -> None:
        limits = self.limits
        match fact:
            case facts.Call():
                self.largest_size = max(self.largest_size, fact.size)
                if span := limits.entry(_CALLS, self.calls, fact.name, Span):
                    span.add(fact.elements)
            case facts.Choice():
                if span := limits.entry(_CALLS, self.choices, fact[:3], Span):
                    span.add(fact.bytes)
            case facts.Connection():
                self._add_connection(fact, record)
            case facts.Lifecycle():
                self.largest_size = max(self.largest_size, fact.size)
                self.directory.add_lifecycle(record.thread, fact)
            case facts.Version(nccl, cuda):
                limits.add(_SETTINGS, self.details, facts.Detail("nccl", nccl))
                if cuda:
                    limits.add(_SETTINGS, self.details, facts.Detail("built_for_cuda", cuda))
            case facts.Detail():
                limits.add(_SETTINGS, self.details, fact)
            case facts.Setting():
                limits.add(_SETTINGS, self.settings, fact)
            case facts.InitTime():
                if self.slowest_init is None or fact.seconds > self.slowest_init.seconds:
                    self.slowest_init = fact
            case facts.Failure(place, code):
                if code != _IN_PROGRESS:
                    first = Sighting(record.level, place, file, line)
                    self.failures.setdefault(code, first).count_in(record)
            case _:
                self._note_ranks(fact)
                self.directory.add_setup_fact(record.thread, fact)

    def _note_ranks(self, fact: facts.SetupFact) -> None:
        ranks: tuple[int, ...] = ()
        match fact:
            case facts.Layout():
                self.largest_size = max(self.largest_size, fact.size)
            case facts.RingOrder():
                ranks = fact.ranks
            case facts.RingLink():
                ranks = fact[1:]
            case facts.TreeLinks(links):
                ranks = tuple(max(link.parent, link.rank, *link.children) for link in links)
        self.highest_rank = max((self.highest_rank, *ranks))

    def _add_connection(self, fact: facts.Connection, record: Record) -> None:
        transport = self.limits.entry("transports", self.transports, fact.transport, Transport)
        if transport is None:
            return
        transport.lines += 1
        transport.gpu_direct += fact.gpu_direct
        transport.proxied += fact.proxied
        if fact.device is not None:
            self.limits.add(_SETTINGS, transport.devices, fact.device)
        if fact.source is not None and fact.target is not None:
            pair = fact.source, fact.target
            self.highest_rank = max(self.highest_rank, *pair)
            ends = self.limits.entry("pairs of connected ranks", transport.pairs, pair, dict)
            if ends is not None:
                ends.setdefault(fact.end, record.thread.host if record.thread else None)
