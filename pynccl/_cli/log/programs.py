"""Finding the failures that others than NCCL print: PyTorch, libfabric, pynccl and launchers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .records import MAX_MESSAGE, Record

QUOTED = "QUOTED"  # the level of NCCL's last warning, where an exception repeats it
DETAIL = "DETAIL"  # the level of a later line of one of pynccl's messages

# Every line that is read has one of these. They have no spaces, of which a log may have any kind.
_HINTS = (
    *("CCL", "nccl", "ROCm", "ibfabric", "Error", "Exception", "error:", "exitcode"),
    "CANCELLED",
)
_MAX_PREFIX = 400
_PATIENCE = 40  # lines, of any rank, within which the rest of a message must come
_MAX_OPEN = 16

_RANK = re.compile(r"(?:\[rank([0-9]{1,9})\]: ?){1,2}")  # a launcher may add the same again
_TORCH_LOG = re.compile(
    r"\b([WEF])(?:[0-9]{3,8} [0-9:.]{8,20})? (?:[0-9]{1,10} )?"
    r"((?:ProcessGroupNCCL|NCCLUtils|socket|TCPStore)\.[ch]pp:[0-9]{1,6})\] (.+)"
)
_LIBFABRIC_LOG = re.compile(
    r"libfabric:[0-9]{1,10}:[\w:;]{1,80}:(\w{1,60})\(\):([0-9]{1,6})<warn> (.+)"
)
_EXCEPTION = re.compile(r"(?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception)(?::.*)?$")
# Who prints what. The message runs from the match to the end of the line.
_ERRORS = tuple(
    (origin, re.compile(pattern))
    for origin, pattern in (
        ("pynccl", r"(?<!except )\bpynccl\.(?:Nccl|Cuda|Mismatch|PeerLost|CommTimeout)?Error: "),
        ("pynccl", r"\bpynccl(?: run: rank [0-9]|: init timed out)"),
        ("libfabric", r"Libfabric error: \(|Unable to write to EQ: "),
        (
            "PyTorch",
            r"(?:\[(?:PG [^\]]{1,200})?Rank [0-9]{1,9}\] )?(?:Watchdog caught collective"
            r"|(?:Process group|NCCL) watchdog thread terminated with)",
        ),
        ("PyTorch", r"\b(?:Dist(?:Backend|Network|Store)|OutOfMemory|Accelerator)Error: "),
        ("PyTorch", r"RuntimeError: (?:CUDA (?:error|out of memory)|NCCL |.{0,40}ncclUniqueId)"),
        ("PyTorch", r"NCCL [eE]rror(?: in: \S{1,300},| [0-9]:|:) (?:unhandled|in[tv]|remote)"),
        ("PyTorch", r"\bnccl(?:(?:UnhandledCuda|System|Internal|Remote)Error|Invalid\w{5,8}): "),
        ("PyTorch", r"failed \(exitcode: -?[0-9]{1,3}\) local_rank"),
        ("nccl-tests", r"Test NCCL failure "),
        ("XLA", r"NCCL operation nccl\w{1,40}\("),
        ("Slurm", r"Detected [0-9]{1,6} oom[-_]kill event"),
        ("Slurm", r"\*\*\* (?:JOB|STEP) \S{1,30} ON \S{1,100} CANCELLED AT \S{1,30} DUE TO "),
    )
)
_LAST_ERROR = "Last error:"
_QUOTE = re.compile(
    r"Last (?:error: |warning, which may be from an earlier call: "
    r"|NCCL warning\(error\) log entry \(may be unrelated\) ')(.+)"
)
_AFTER_QUOTE = re.compile(r"\. Run with NCCL_DEBUG|Exception raised from |'\.?$|\.$")
_PYNCCL_DETAIL = re.compile(
    r"(?:ranks? [0-9][0-9, -]{0,200}(?:and [0-9]+ more)?(?: ?of the job \([^()]{0,200}\))?"
    r"|Not arrived|Missing): "
)
# What changes in a prefix from one line of a message to the next: a time, or a line's number
_CHANGING = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}[.,]?[0-9]{0,9}|^\[[0-9]{4,9}\]")


@dataclass
class _Unfinished:
    """A message that goes on in later lines, which will have the same prefix."""

    level: str
    origin: str
    expires: int  # the number of the last line that may belong to it


class Finder:
    """Reads the lines of one file that hold no message of NCCL's."""

    def __init__(self) -> None:
        self._lines = 0
        self._open: dict[str, _Unfinished] = {}  # by prefix

    def is_wanted(self, text: str) -> bool:
        """Whether the text may hold a message, of NCCL's or of another program's."""
        return "NCCL" in text or bool(self._open) or any(hint in text for hint in _HINTS)

    def find_records(self, line: str) -> list[Record]:
        self._lines += 1
        line = line[: _MAX_PREFIX + MAX_MESSAGE].strip()
        if self._open:
            self._open = {key: m for key, m in self._open.items() if m.expires >= self._lines}
        if (record := _failure(line)) is None:
            records = [*self._continuation(line)] if self._open else []
        else:
            records = [record._replace(text=_QUOTE.split(record.text)[0].strip())]
            if record.text.startswith("pynccl."):
                self._expect(line.removesuffix(record.text), DETAIL, "pynccl")
        if line.endswith(_LAST_ERROR):
            self._expect("" if record else line.removesuffix(_LAST_ERROR), QUOTED, "PyTorch")
        elif (quote := _QUOTE.search(line)) and (text := _AFTER_QUOTE.split(quote[1])[0].strip()):
            origin = record.origin if record else "PyTorch"
            records.append(Record(None, QUOTED, text, certain=bool(record), origin=origin))
        return records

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
        del self._open[prefix]
        if message.level == QUOTED and text and not text.startswith("Exception raised from"):
            # Without a prefix to go by, the next line may be anybody's.
            yield Record(None, QUOTED, text, certain=bool(prefix), origin=message.origin)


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
        return Record(None, "ERROR", raised[0], place="traceback", origin="PyTorch", rank=rank)
    for origin, pattern in _ERRORS:
        if match := pattern.search(line):
            return Record(None, "ERROR", line[match.start() :], origin=origin, rank=rank)
    return None
