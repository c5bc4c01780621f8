"""The warnings and errors of a log: which were fatal, and which of those came first.

NCCL prints fatal and harmless warnings alike. Two things tell them apart. One is the source, which
`known` records. The other is what follows, so a warning is held open until its process goes on to
choose a network or finish an init, or until the log ends. An error trace that its thread prints
right after it shows that it failed a call.
"""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass, field

from . import known
from .facts import Failure
from .known import Ending, Role, Topic
from .limits import Limits
from .reader import Position
from .records import Record, Thread

MAX_HOSTS_NAMED = 16
_MAX_OPEN = 5_000  # warnings; past it, the oldest are judged by their text alone
_MAX_OPEN_IN_PROCESS = 16
_INTERNAL_ERROR = 3
_MAX_PREFIX = 200  # characters searched for a time; a long line may hold thousands of messages
_MAX_DETAILS = 18  # pynccl's longest table, and its heading
# Warnings that differ only in these are counted as one. Error codes, the group, are not among them.
_VARYING = re.compile(
    r"((?:status=(?:\w{1,40}\()?|error |failure |RC: |err: |exitcode: )-?[0-9]+)"
    r"|\b(?:0x)?[0-9a-f]{8,}\b|0x\w+|[0-9]+|(?<=/nccl-)\w+"
)
# The month, day and time of day, as NCCL prints them and as PyTorch does
_TIME = re.compile(r"(?:\[[0-9]{4}-|\b[WEF])([0-9]{1,2})-?([0-9]{2}) ([0-9:]{8})")


class Outcome(enum.IntEnum):
    """What became of a warning. Of several that are counted together, the highest is reported."""

    UNKNOWN = 0
    SURVIVED = 1
    STUCK = 2  # the job was waiting, and the log shows no end of that
    FATAL = 3


@dataclass(eq=False)
class Sighting:
    """Messages of one kind: the first as an example, and how many there were."""

    record: Record
    position: Position
    order: int = 0
    topic: Topic | None = None
    count: int = 0
    hosts: set[str] = field(default_factory=set)  # the first few
    outcome: Outcome = Outcome.UNKNOWN

    def count_in(self, record: Record) -> None:
        self.count += 1
        if record.thread and len(self.hosts) <= MAX_HOSTS_NAMED:
            self.hosts.add(record.thread.host)


@dataclass(eq=False)
class Event:
    """One warning or error."""

    record: Record
    position: Position
    order: int  # in the reading of all files
    time: tuple[int, int, str] | None
    topic: Topic | None = None
    kind: Sighting | None = None  # None if there was no room for it
    is_latest: bool = True  # its thread has printed only warnings and traces since
    failed_a_call: bool = False
    is_explained: bool = False  # it is not a known one, but the next of its thread is
    outcome: Outcome = Outcome.UNKNOWN
    details: list[str] = field(default_factory=list)

    @property
    def role(self) -> Role:
        if self.topic:
            return self.topic.role
        return Role.ECHO if self.is_explained else Role.CAUSE

    def tells_more_than(self, other: Event) -> bool:
        """Whether this is the more serious of the two or, failing that, the earlier."""
        if (self.outcome, self.role) != (other.outcome, other.role):
            return (-self.outcome, self.role) < (-other.outcome, other.role)
        if self.time and other.time and self.time != other.time:
            return self.time < other.time
        if self.position.source is not other.position.source:
            waits, other_waits = (bool(e.topic and e.topic.has("waits")) for e in (self, other))
            if waits != other_waits:
                return other_waits
        return self.order < other.order


_Process = tuple[str, int] | None


def _process(thread: Thread | None) -> _Process:
    return thread[:2] if thread else None


class Trouble:
    """Takes warnings in the order of the log. Its tables are complete after `finish`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.warnings: dict[tuple[str, str], Sighting] = {}  # by masked text and source file
        self.topics: dict[str, Sighting] = {}  # by name
        self.best: dict[str, Event] = {}  # for each topic's name, the event that tells most
        self.cause: Event | None = None
        self._order = 0
        self._open: dict[_Process, list[Event]] = {}
        self._open_count = 0
        self._quotes: dict[str, Event] = {}
        self._last_error: Event | None = None
        self._suspects: dict[Topic, Event] = {}  # fatal or not, depending on their `fatal_with`

    def add_warning(
        self, record: Record, position: Position, line: str, *, passed: bool = False
    ) -> bool:
        """Returns False for a message that is neither certain nor known."""
        key = _masked(record.text), record.place.rpartition(":")[0]
        kind = self.warnings.get(key)
        topic = kind.topic if kind else known.topic_of_warning(record.text, record.place)
        if topic is None and not record.certain:
            return False
        event = self._event(record, position, line)
        self._count(event, key, topic)
        if record.origin == "NCCL":
            self._hold(event)
        else:
            self._last_error = event
            self._settle(event, Outcome.SURVIVED if passed else None)
        return True

    def add_info(self, record: Record, position: Position) -> bool:
        """Returns whether this INFO message is a known one."""
        topic = known.topic_of_info(record.text)
        if topic:
            event = self._event(record, position, "")
            self._count(event, None, topic)
            self._settle(event, Outcome.SURVIVED)
        return topic is not None

    def add_quote(self, record: Record, position: Position, line: str) -> bool:
        """An exception repeats NCCL's last warning. The original may be in a file still to come."""
        shape = _masked(record.text)
        if shape not in self._quotes:
            if not record.certain and not known.topic_of_warning(record.text):
                return False
            if self._limits.take("quoted warnings"):
                self._quotes[shape] = self._event(record, position, line)
        return True

    def add_detail(self, record: Record) -> None:
        """A later line of pynccl's last message. Ranks that fail together print the same ones."""
        if (event := self._last_error) and event.topic:
            details = self.best[event.topic.name].details
            same_kind = self.best[event.topic.name].kind is event.kind
            if same_kind and record.text not in details and len(details) < _MAX_DETAILS:
                details.append(record.text)

    def add_trace(self, thread: Thread | None, step: Failure) -> None:
        """An error code is travelling up this thread's stack."""
        aborting = step.code == _INTERNAL_ERROR and "socket.cc" in step.place  # as in every abort
        for event in self._latest(thread):
            event.failed_a_call |= not aborting or "socket.cc" in event.record.place
            if "shm.cc" in step.place and "alloc.h" in event.record.place:  # who asked tells more
                self._count(event, None, known.topic_of_warning(event.record.text, step.place))

    def add_activity(self, thread: Thread | None) -> None:
        """This thread has printed something else, so a later trace is not about its warnings."""
        for event in self._latest(thread) if self._open else ():
            event.is_latest = False

    def _latest(self, thread: Thread | None) -> list[Event]:
        events = self._open.get(_process(thread), ())
        return [event for event in events if event.is_latest and event.record.thread == thread]

    def add_progress(self, thread: Thread | None) -> None:
        """This thread has chosen a network or finished an init, so its process is alive."""
        process = _process(thread)
        if thread is None and len(self._open) == 1:  # it can only be the one that warned
            (process,) = self._open
        for event in self._release(process):
            fails = event.topic is not None and event.topic.ending is Ending.FAILS
            same_thread = thread is not None and event.record.thread == thread
            # A call may fail on one thread, or for one communicator, while another goes on.
            signs = fails, event.failed_a_call
            stands = all(signs) if same_thread else any(signs)
            self._settle(event, None if stands else Outcome.SURVIVED)

    def finish(self) -> None:
        self._finish_quotes()
        for process in list(self._open):
            for event in self._release(process):
                self._settle(event)
        fatal = {name for name, event in self.best.items() if event.outcome is Outcome.FATAL}
        for topic, event in list(self._suspects.items()):
            if not fatal.isdisjoint(topic.words["fatal_with"].split()):
                self._settle(event, Outcome.FATAL)
                for kind in self.warnings.values():
                    if kind.topic is topic and kind.outcome is Outcome.UNKNOWN:
                        kind.outcome = Outcome.FATAL
        if self.cause and self.cause.topic and self.cause.topic.words["covered_by"] in fatal:
            self.cause = self.best[self.cause.topic.words["covered_by"]]
        self._finish_hangs()

    def _finish_hangs(self) -> None:
        """Lead with why the job hung, unless an error tells more than that a wait ran out."""
        waits, ends = (self.topics.get(name) for name in ("xla-stuck", "xla-unstuck"))
        if waits and ends and ends.count >= waits.count:
            self.best["xla-stuck"].outcome = Outcome.SURVIVED
            for kind in self.warnings.values():
                if kind.topic and kind.topic.name == "xla-stuck":
                    kind.outcome = Outcome.SURVIVED
        stuck = [event for event in self.best.values() if event.outcome is Outcome.STUCK]
        if first := min(stuck, key=lambda event: (event.role, event.order), default=None):
            cause = self.cause
            vague = bool(cause and cause.topic and cause.topic.has("timeout"))
            if not cause or (cause.role, vague) > (first.role, False):
                self.cause = first

    def _finish_quotes(self) -> None:
        originals = {shape for shape, _ in self.warnings}
        quoted = {kind for (shape, _), kind in self.warnings.items() if shape in self._quotes}
        for events in self._open.values():
            for event in events:
                # NCCL never clears its last warning, so a known one may have been harmless.
                event.failed_a_call |= event.topic is None and event.kind in quoted
        for shape, event in self._quotes.items():
            if shape not in originals and f"{shape}." not in originals:
                self._count(event, (shape, ""), known.topic_of_warning(event.record.text))
                event.failed_a_call = event.topic is None
                self._settle(event)

    def _event(self, record: Record, position: Position, line: str) -> Event:
        self._order += 1
        time = _TIME.search(line, 0, _MAX_PREFIX)
        moment = (int(time[1]), int(time[2]), time[3]) if time else None
        return Event(record, position, self._order, moment)

    def _count(self, event: Event, key: tuple[str, str] | None, topic: Topic | None) -> None:
        event.topic = topic
        first = functools.partial(Sighting, event.record, event.position, event.order, topic)
        if key and (kind := self._limits.entry("distinct warnings", self.warnings, key, first)):
            event.kind = kind
            kind.count_in(event.record)
        if topic:  # even if the table of warnings is full
            self.topics.setdefault(topic.name, first()).count_in(event.record)

    def _hold(self, event: Event) -> None:
        if event.topic and event.role is Role.CAUSE:
            for earlier in self._latest(event.record.thread):
                earlier.is_explained = True
        events = self._open.setdefault(_process(event.record.thread), [])
        events.append(event)
        self._open_count += 1
        if len(events) > _MAX_OPEN_IN_PROCESS:  # the first ones are the likeliest causes
            self._open_count -= 1
            self._settle(events.pop(_MAX_OPEN_IN_PROCESS // 2))
        if self._open_count > _MAX_OPEN:
            for oldest in self._release(next(iter(self._open))):
                self._settle(oldest)

    def _release(self, process: _Process) -> list[Event]:
        events = self._open.pop(process, [])
        self._open_count -= len(events)
        return events

    def _settle(self, event: Event, outcome: Outcome | None = None) -> None:
        topic = event.topic
        event.outcome = _likely_outcome(event) if outcome is None else outcome
        if event.kind:
            event.kind.outcome = max(event.kind.outcome, event.outcome)
        if topic:
            if topic.name not in self.best or event.tells_more_than(self.best[topic.name]):
                self.best[topic.name] = event
            if topic.words["fatal_with"] and event.outcome is Outcome.UNKNOWN:
                self._suspects.setdefault(topic, event)
        if event.outcome is Outcome.FATAL and (not self.cause or event.tells_more_than(self.cause)):
            self.cause = event


def _masked(text: str) -> str:
    return _VARYING.sub(lambda match: match[1] or "#", text)


def _likely_outcome(event: Event) -> Outcome:
    """The outcome where nothing shows that the process went on."""
    ending = event.topic.ending if event.topic else Ending.EITHER
    if ending is Ending.GOES_ON or event.record.level in ("ATTN", "INFO"):
        return Outcome.SURVIVED
    if ending is Ending.HANGS:
        return Outcome.STUCK
    if event.record.origin == "PyTorch" and event.record.level == "WARN":
        return Outcome.UNKNOWN
    return Outcome.FATAL if ending is Ending.FAILS or event.failed_a_call else Outcome.UNKNOWN
