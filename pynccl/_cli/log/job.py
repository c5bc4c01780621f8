"""The running totals of a log. Nothing here grows with its length: see `limits`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import facts, grammar, programs
from .communicators import Directory
from .exports import Export
from .hangs import Hangs
from .limits import Limits
from .reader import Line, Position, Source
from .records import Record, find_records, without_ray_suffix
from .terminal import plain_lines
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
    gpu_direct_lines: int = 0
    pxn_lines: int = 0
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
        self.least, self.most = min(self.least, number), max(self.most, number)

    def of(self, unit: str) -> dict[str, int]:
        return {"lines": self.count, f"min_{unit}": self.least, f"max_{unit}": self.most}


class Job:
    """Everything seen so far, in all files."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.directory = Directory(self.limits)
        self.processes: Counter[tuple[str, int]] = Counter()  # messages, by host and pid
        self.largest_size, self.highest_rank = 0, -1
        self.details: set[facts.Detail] = set()
        self.settings: set[facts.Setting] = set()
        self.transports: dict[str, Transport] = {}
        self.choices: dict[tuple[str | None, str, str | None], Span] = {}
        self.calls: dict[str, Span] = {}
        self.slowest_init: facts.InitTime | None = None
        self.trouble = Trouble(self.limits)
        self.watchdog = Watchdog(self.limits)
        self.hangs = Hangs(self.limits)
        self.origins: Counter[str] = Counter()  # how many messages each program printed
        self.failures: dict[int, Sighting] = {}
        self.levels: set[str] = set()
        self.garbled = self.folded = 0

    def read(self, source: Source) -> None:
        others = programs.Finder()
        for position, whole in plain_lines(self._blocks(source)):
            line = without_ray_suffix(whole)
            matters, found = programs.may_matter(line), 0
            for record in find_records(line) if matters else ():
                found += self._add(record, position, line)
            for record, where in () if found else others.read(position, line, matters):
                found += self._add_foreign(record, where, line)
            if not found and (matters or self.hangs.patience):
                found = self._add_report(self.hangs.add(position, line), position)
            source.messages += found
            self.folded += found > 0 and line is not whole

    def _blocks(self, source: Source) -> Iterator[list[Line]]:
        export = Export()
        for block in source.blocks(lambda text: export.delimiter or programs.may_matter(text)):
            for position, row in block:
                if '":' in row and (found := [*self.hangs.add_json(position, row)]):
                    source.messages += self._add_report(found, position)
            yield [(position, line) for position, row in block for line in export.lines(row)]

    def finish(self) -> None:
        """Decide what had to wait for the end of the last file."""
        self.directory.finish()
        for record, position, passed in self.hangs.problems():
            self.trouble.add_warning(record, position, "", passed=passed)
        self.trouble.finish()
        others = self.watchdog.highest_rank, self.hangs.highest_rank
        self.highest_rank = max(self.highest_rank, *others)

    def _add_report(self, found: list[facts.Fact] | None, position: Position) -> bool:
        if found is not None:
            self.origins[self.hangs.origin] += 1
            for fact in found:
                self._add_fact(fact, Record(None, "INFO", ""), position)
        return found is not None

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
        if thread and (thread[:2] in self.processes or self.limits.take("processes")):
            self.processes[thread[:2]] += 1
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
        if record.origin in ("PyTorch", "XLA") and record.level != programs.QUOTED:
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
        transport.gpu_direct_lines += fact.gpu_direct
        transport.pxn_lines += fact.proxied
        if fact.device is not None:
            self.limits.add(_SETTINGS, transport.devices, fact.device)
        if fact.source is not None and fact.target is not None:
            pair = fact.source, fact.target
            self.highest_rank = max(self.highest_rank, *pair)
            ends = self.limits.entry("pairs of connected ranks", transport.pairs, pair, dict)
            if ends is not None:
                ends.setdefault(fact.end, record.thread.host if record.thread else None)
