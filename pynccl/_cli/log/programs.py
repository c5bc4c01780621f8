"""Finding the failures that others than NCCL print: PyTorch, libfabric, pynccl and launchers."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from .known import PRINTERS, topic_of_warning
from .reader import Position
from .records import MAX_MESSAGE, Record

QUOTED = "QUOTED"  # the level of NCCL's last warning, where an exception repeats it
DETAIL = "DETAIL"  # the level of a later line of one of pynccl's messages

# Every message starts on a line with one of these. A log may have any kind of space, so they don't.
_HINTS = (
    *("CCL", "ccl", "rror", "ROCm", "ibfabric", "Exception", "exitcode", "CANCELLED", "[TC]"),
    *("ollective", "ommunicator", "RAS", "RUNNING", "runtime", "managed", "#0-", "lagging"),
    *("stuck", "rendezvous", "Terminat", "heartbeats", "Barrier", "failure", "(total)", "clique"),
)
_MAX_PREFIX = 400
_PATIENCE = 40  # lines, of any rank, within which the rest of a message must come
_MAX_OPEN = 16

_RANK = re.compile(r"(?:\[rank([0-9]{1,9})\]: ?){1,2}")  # a launcher may add the same again
_TORCH_LOG = re.compile(
    r"\b([WEF])(?:[0-9]{3,8} [0-9:.]{8,20})? (?:[0-9]{1,10} )?"
    r"((?:\w{0,30}NCCL\w{0,30}|socket|TCPStore\w{0,20})\.[ch]pp:[0-9]{1,6})\] (.+)"
)
_LIBFABRIC_LOG = re.compile(
    r"libfabric:[0-9]{1,10}:[\w:;]{1,80}:(\w{1,60})\(\):([0-9]{1,6})<warn> (.+)"
)
_EXCEPTION = re.compile(r"(?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception)(?::.*)?$")
# These may have been caught, so they count only if their text is a known one.
_MAYBE_RAISED = re.compile(r"(?:(?:Runtime|Value|Assertion|Rendezvous\w+)Error\b|what\(\):).*")
_LAST_ERROR = "Last error:"
_QUOTE = re.compile(
    r"(?:NCCL )?Last (?:[eE]rror: |warning, which may be from an earlier call: "
    r"|NCCL warning\(error\) log entry \(may be unrelated\) ')(.+)"
)
_AFTER_QUOTE = re.compile(r"\. Run with NCCL_DEBUG|Exception raised from |'\.?$|\.$")
_PYNCCL_DETAIL = re.compile(
    r"(?:ranks? [0-9][0-9, -]{0,200}(?:and [0-9]+ more)?(?: ?of the job \([^()]{0,200}\))?"
    r"|Not arrived|Missing): "
)
# What changes in a prefix from one line of a message to the next: a time, or a line's number
_CHANGING = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}[.,]?[0-9]{0,9}|^\[[0-9]{4,9}\]")

_Found = tuple[Record, Position]


class _Unfinished(NamedTuple):
    """A message that goes on in later lines, which will have the same prefix."""

    level: str
    origin: str
    expires: int  # the number of the last line that may belong to it


def may_matter(text: str) -> bool:
    """Whether a message, of NCCL's or of another program's, may start in the text."""
    return "NCCL" in text or any(map(text.__contains__, _HINTS))


class Finder:
    """Reads the lines of one file that hold no message of NCCL's."""

    def __init__(self) -> None:
        self._lines = 0
        self._open: dict[str, _Unfinished] = {}  # by prefix
        self._recent: deque[str] = deque(maxlen=8)  # lines since the last error
        self._raised: _Found | None = None  # an exception that may be caught
        self._has_failed = False

    def read(self, position: Position, line: str, matters: bool) -> Iterator[_Found]:
        self._lines += 1
        self._recent.append(line)
        if not line or not (matters or self._open):
            return
        line = line[: _MAX_PREFIX + MAX_MESSAGE]
        self._open = {key: m for key, m in self._open.items() if m.expires >= self._lines}
        if record := _failure(line):
            if self._raised and "(exitcode: 1)" in line:  # so it was not caught
                yield self._raised
            if record.level == "ERROR":
                self._raised, self._has_failed = None, True
                self._recent.clear()
            yield record._replace(text=_QUOTE.split(record.text)[0].strip()), position
            if record.text.startswith("pynccl."):
                self._expect(line.removesuffix(record.text), DETAIL, "pynccl")
        elif self._open:
            yield from ((each, position) for each in self._continuation(line))
        elif not self._has_failed and (raised := _EXCEPTION.fullmatch(line)) and ": " in line:
            self._raised = _traceback(raised[0], None), position
        if line.endswith(_LAST_ERROR):
            prefix = "" if record else line.removesuffix(_LAST_ERROR)
            self._expect(prefix, QUOTED, "PyTorch")
            for before in map(_steady, self._recent):  # an export may put the newest line first
                text = before.removeprefix(_steady(prefix))[:MAX_MESSAGE].strip()
                yield Record(None, QUOTED, text, certain=False, origin="PyTorch"), position
        elif (quote := _QUOTE.search(line)) and (text := _AFTER_QUOTE.split(quote[1])[0].strip()):
            origin = record.origin if record else "PyTorch"
            yield Record(None, QUOTED, text, certain=bool(record), origin=origin), position

    def _expect(self, prefix: str, level: str, origin: str) -> None:
        if len(self._open) < _MAX_OPEN:
            self._open[_steady(prefix)] = _Unfinished(level, origin, self._lines + _PATIENCE)

    def _continuation(self, line: str) -> Iterator[Record]:
        line = _steady(line)
        prefix = max((key for key in self._open if line.startswith(key)), key=len, default=None)
        if prefix is None:
            return
        message, text = self._open[prefix], line[len(prefix) :].strip()
        if message.level == DETAIL and _PYNCCL_DETAIL.match(text):
            yield Record(None, DETAIL, text, origin=message.origin)
            return
        ended = not text or text.startswith("Exception raised from")
        # Without a prefix to go by, the next lines may be anybody's.
        if prefix or ended or message.level == DETAIL or topic_of_warning(text):
            del self._open[prefix]
            if message.level == QUOTED and not ended:
                yield Record(None, QUOTED, text, origin=message.origin)


def _steady(line: str) -> str:
    """The line without the part of its prefix that changes from one line to the next."""
    if rank := _RANK.search(line):  # it says whose line this is, so the rest is not needed
        return line[rank.start() :].strip()
    return _CHANGING.sub("", line).strip()


def _failure(line: str) -> Record | None:
    prefix = _RANK.search(line)
    rank = int(prefix[1]) if prefix else None
    if "pp:" in line and (match := _TORCH_LOG.search(line)):
        severity, place, text = match.groups()
        if severity == "W":  # PyTorch has many, and only those that we know are about a failure
            return Record(None, "WARN", text, False, place=place, origin="PyTorch", rank=rank)
        return Record(None, "ERROR", text, place=place, origin="PyTorch", rank=rank)
    if "<warn>" in line and (match := _LIBFABRIC_LOG.search(line)):
        text = match[3].partition(" | ")[0]  # CloudWatch's table repeats it
        place = f"libfabric {match[1]}:{match[2]}"
        return Record(None, "WARN", text, place=place, origin="libfabric")
    # PyTorch puts the rank before each line of an exception that ends the process.
    raised = _EXCEPTION.match(line, prefix.end()) if prefix else None
    if raised and not raised[0].startswith("pynccl."):
        return _traceback(raised[0], rank)
    for origin, pattern in PRINTERS.items():
        if match := pattern.search(line):
            return Record(None, "ERROR", line[match.start() :], origin=origin, rank=rank)
    if (match := _MAYBE_RAISED.search(line)) and topic_of_warning(match[0]):
        return Record(None, "ERROR", match[0], origin="PyTorch", rank=rank)
    return None


def _traceback(text: str, rank: int | None) -> Record:
    return Record(None, "ERROR", text, place="traceback", origin="PyTorch", rank=rank)
