"""The running totals of a log. Nothing here grows with its length: see `limits`."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from . import facts, grammar, programs
from .communicators import Directory
from .limits import Limits
from .reader import Position, Source
from .records import Record, find_records, unwrap, without_ray_suffix
from .trouble import Sighting, Trouble
from .watchdog import Watchdog

_VERSION_IN_ERROR = re.compile(r", NCCL version (2\.[0-9]{1,2}\.[0-9]{1,2})\b")
_IN_PROGRESS = 7
_CALLS = "kinds of calls and algorithms"
_SETTINGS = "settings and versions"
# These facts end in fixed words. Of any other, a cut may have taken digits or a suffix unnoticed.
_SAFE_WHEN_CUT = (facts.Call, facts.Choice, facts.Lifecycle, facts.Version, facts.InitTime)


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
        self.trouble = Trouble(self.limits)
        self.watchdog = Watchdog(self.limits)
        self.origins: Counter[str] = Counter()  # how many messages each program printed
        self.failures: dict[int, Sighting] = {}
        self.levels: set[str] = set()
        self.garbled = 0
        self.folded = 0

    def read(self, source: Source) -> None:
        others = programs.Finder()
        for position, wrapped in source.lines(others.is_wanted):
            for whole in unwrap(wrapped):
                line = without_ray_suffix(whole)
                found = 0
                for record in find_records(line):
                    found += self._add(record, position, line)
                if not found:
                    for record in others.find_records(line):
                        found += self._add_foreign(record, position, line)
                source.messages += found
                self.folded += found > 0 and line is not whole

    def finish(self) -> None:
        """Decide what had to wait for the end of the last file."""
        self.directory.finish()
        self.trouble.finish()
        self.highest_rank = max(self.highest_rank, self.watchdog.highest_rank)

    def _add(self, record: Record, position: Position, line: str) -> bool:
        """Take a message of NCCL's in. Returns False if, after all, it seems not to be one."""
        thread, level, text, certain, cut = record[:5]
        if level in ("WARN", "ATTN") or text.startswith("HINT: "):
            understood = self.trouble.add_warning(record, position, line)
        elif (fact := grammar.parse(text)) is None:
            understood = self.trouble.add_info(record, position)
        else:
            understood = True
            if not isinstance(fact, facts.Failure):
                self.trouble.add_activity(thread)
            if not cut or isinstance(fact, _SAFE_WHEN_CUT):
                self._add_fact(fact, record, position)
        if not (understood or certain):
            return False
        self.origins["NCCL"] += 1
        self.levels.add(level)
        self.garbled += cut
        if thread:
            process = thread[:2]
            if process in self.processes or self.limits.take("processes"):
                self.processes[process] = self.processes.get(process, 0) + 1
        return True

    def _add_foreign(self, record: Record, position: Position, line: str) -> bool:
        """The same for a message of another program's."""
        if record.level == programs.DETAIL:
            self.trouble.add_detail(record)
        else:
            quoted = record.level == programs.QUOTED
            add = self.trouble.add_quote if quoted else self.trouble.add_warning
            if not add(record, position, line):
                return False
        self.origins[record.origin] += 1
        if record.origin == "PyTorch":
            self.watchdog.add(record)
            if version := _VERSION_IN_ERROR.search(record.text):
                self.limits.add(_SETTINGS, self.details, facts.Detail("quoted_nccl", version[1]))
        return True

    def _add_fact(self, fact: facts.Fact, record: Record, position: Position) -> None:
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
                if fact.event == "Init COMPLETE":
                    self.trouble.add_progress(record.thread)
            case facts.Version(library, number, cuda):
                limits.add(_SETTINGS, self.details, facts.Detail(library, number))
                if cuda:
                    limits.add(_SETTINGS, self.details, facts.Detail("built_for_cuda", cuda))
            case facts.Detail():
                limits.add(_SETTINGS, self.details, fact)
                if fact.topic == "networks":
                    self.trouble.add_progress(record.thread)
            case facts.Setting():
                limits.add(_SETTINGS, self.settings, fact)
            case facts.InitTime():
                if self.slowest_init is None or fact.seconds > self.slowest_init.seconds:
                    self.slowest_init = fact
            case facts.Failure(place, code):
                if code != _IN_PROGRESS:
                    first = Sighting(record._replace(place=place), position)
                    self.trouble.add_trace(record.thread, fact)
                    self.failures.setdefault(code, first).count_in(record)
            case _:
                if isinstance(fact, facts.Layout):
                    self.largest_size = max(self.largest_size, fact.size)
                self.highest_rank = max(self.highest_rank, facts.highest_rank(fact))
                self.directory.add_setup_fact(record.thread, fact)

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
