"""Finding NCCL's messages in a line, under whatever launchers and terminals wrapped them in.

NCCL writes `host:pid:tid [device] NCCL INFO text`, and a warning has its place in the source before
`NCCL WARN`. Reading backwards from that marker needs no knowledge of any launcher's prefix.
"""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Mapping
from typing import NamedTuple

MAX_MESSAGE = 2048  # NCCL's own buffer is half of this, so only foreign text is lost
_MAX_HEADER = 400

_MARKER = re.compile(r"NCCL (INFO|WARN|ATTN|TRACE) ")
_THREAD = re.compile(r":([0-9]{1,10}):([0-9]{1,10}) \[-?[0-9]{1,10}\] ")
_DEVICE = re.compile(r"\[-?[0-9]{1,10}\] ")  # any number, if NCCL found no GPU
_LINE_NUMBER = re.compile(r"(?::[0-9]{1,6}|\.(?:cc|h):)(?= (?:\(\S{1,80}\) )?$)")
_HOUR = re.compile(r"(?:[0-9-]{8,10}[T_-])?[0-9]{1,2}")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-"
# Output that ends in characters which a host name has too, and so runs into one.
_GLUED = re.compile(
    r"""
      (?<![0-9])[0-9]{2}:[0-9]{2}:[0-9]{2}            # a time of day,
        (?:[.,](?:[0-9]{9}|[0-9]{6}|[0-9]{3}))?       # its fraction
        (?:Z|[+-][0-9]{2}:?[0-9]{2})?                 # and its zone
    | \[(?:[0-9;]{1,20}m|[AK])                        # a terminal code that lost its escape
    | (?:it|B)/s | s/it                               # the end of a progress bar
    | (?<![\w.-])-?[0-9]{1,12}\.[0-9]{1,20}(?=[a-zA-Z])  # a decimal number
    | \.{2,200}                                       # "loading..."
    | \\[tr]                                          # a quoted tab or carriage return
    """,
    re.VERBOSE,
)
_BANNER = re.compile(
    r"NCCL version [0-9.]{5,12}[\w.-]{0,20}\+\w{1,20}\.[0-9]{1,2}"
    r"|RCCL version (?:: )?[0-9.]{5,12}[+-]"
    r"|ROCm version : [0-9.]{5,12}-"
)
_RAY_REPEATS = re.compile(r" ?\[repeated [0-9]{1,9}x across cluster\]")


class Thread(NamedTuple):
    host: str
    pid: int
    tid: int


class Record(NamedTuple):
    """One message. `thread` is None if its header is gone, or if NCCL did not print it."""

    thread: Thread | None
    level: str
    text: str
    certain: bool = True  # False if it is to be believed only where its text is a known one
    cut: bool = False  # another message ran into this one, so its end cannot be trusted
    place: str = ""  # in the source of whoever printed it, such as "transport/nvls.cc:254"
    origin: str = "NCCL"  # who printed it
    rank: int | None = None  # in the whole job, where the line says
    fields: Mapping[str, str] = {}  # for its title, from the lines below it
    evidence: tuple[str, ...] = ()


def without_ray_suffix(line: str) -> str:
    """The line without what Ray appends when it prints it in place of many like it."""
    folded = "across cluster]" in line and _RAY_REPEATS.search(line)
    return line[: folded.start()] if folded else line


def find_records(line: str) -> list[Record]:
    """NCCL's messages in a plain line. Ranks that share a pipe may put several in one."""
    # The pieces alternate: header, level, text running into the next header, level, ..., text.
    pieces = _MARKER.split(line)
    records = []
    if " version " in pieces[0] and (banner := _BANNER.search(pieces[0])):
        records.append(Record(None, "VERSION", banner[0]))
    for index in range(1, len(pieces), 2):
        before, level, text = pieces[index - 1 : index + 2]
        thread, certain, _, place = _header(before[-_MAX_HEADER:])
        if cut := index + 2 < len(pieces):
            last = pieces[index + 3].rstrip(" |")
            if last and text.startswith(f"{last} |"):
                continue  # a table copied from CloudWatch has the same message in two columns
            text = text[: len(text) - _header(text[-_MAX_HEADER:])[2]]
        certain = certain or (level == "WARN" and before == "")
        records.append(Record(thread, level, text[:MAX_MESSAGE].strip(), certain, cut, place))
    return records


@functools.lru_cache(maxsize=4096)
def _header(before: str) -> tuple[Thread | None, bool, int, str]:
    """The thread, whether it is surely a header, its length and the place. Any may be gone."""
    device = max((match.end() for match in _DEVICE.finditer(before)), default=None)
    place = ""
    if number := _LINE_NUMBER.search(before):  # a plugin's place is a signature, with spaces
        place = before[device : number.end()] if device else before[: number.end()].split()[-1]
    matches = list(_THREAD.finditer(before))
    if not matches:
        return None, bool(place) or device == len(before), 0, place
    match = matches[-1]
    host = _host_at_end(before[: match.start()])
    length = len(before) - match.start() + len(host)
    # With the host edited out, a time of day looks just like host:pid:tid.
    if not host or (len(match[1]) == len(match[2]) == 2 and _HOUR.fullmatch(host)):
        return None, True, length, place
    return Thread(host[-64:], int(match[1]), int(match[2])), True, length, place  # HOST_NAME_MAX


def _host_at_end(text: str) -> str:
    start = len(text.rstrip(_HOST_CHARACTERS))
    glued = max((match.end() for match in _GLUED.finditer(text)), default=0)
    return text[max(start, glued) :].lstrip(".-")
