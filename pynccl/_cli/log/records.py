"""Finding NCCL's messages in a line, under whatever launchers and terminals wrapped them in.

NCCL writes `host:pid:tid [device] NCCL INFO text`, and a warning has its place in the source before
`NCCL WARN`. Reading backwards from that marker needs no knowledge of any launcher's prefix.
"""

from __future__ import annotations

import functools
import html
import json
import re
import string
from typing import NamedTuple

MAX_MESSAGE = 2048  # NCCL's own buffer is half of this, so only foreign text is lost
_MAX_HEADER = 400

_MARKER = re.compile(r"NCCL (INFO|WARN|ATTN|TRACE) ")
_THREAD = re.compile(r":([0-9]{1,10}):([0-9]{1,10}) \[-?[0-9]{1,4}\] ")
_DEVICE_OR_PLACE = re.compile(r"\[-?[0-9]{1,4}\] $|:[0-9]{1,6} (?:\(\S{1,80}\) )?$")
_HOUR = re.compile(r"(?:[0-9-]{8,10}[T_-])?[0-9]{1,2}")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-"
_BANNER = re.compile(r"NCCL version [0-9.]{5,12}[\w.-]{0,20}\+\w{1,20}\.[0-9]{1,2}")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,400}(?:\x07|\x1b\\))")
_RAY_REPEATS = re.compile(r" ?\[repeated [0-9]{1,9}x across cluster\]")


class Thread(NamedTuple):
    host: str
    pid: int
    tid: int


class Record(NamedTuple):
    """One message. `thread` is None if its header is gone."""

    thread: Thread | None
    level: str
    text: str
    certain: bool = True  # False if only the words "NCCL INFO" suggest that NCCL wrote it
    cut: bool = False  # another message ran into this one, so its end cannot be trusted
    folded: bool = False  # Ray printed it in place of many like it


def find_records(line: str) -> list[Record]:
    """The messages in a line. Ranks that share a pipe may put several in one."""
    if line.startswith("{") and (inner := _json_text(line)):
        return [record for piece in inner.splitlines() for record in _plain_records(piece)]
    if "\\n" in line:  # quoted, as in a notebook's file or the repr of captured output
        pieces = line.replace("\\r", "").split("\\n")
        return [record for piece in pieces for record in _plain_records(piece)]
    return _plain_records(line)


def _json_text(line: str) -> str:
    """The text in a line of Docker's or a log collector's JSON."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return ""
    return "\n".join(value for value in fields.values() if isinstance(value, str))


def _plain_records(line: str) -> list[Record]:
    if "\x1b" in line:
        line = _ESCAPE.sub("", line)
    if "&gt;" in line:  # copied from a web page's source
        line = html.unescape(line[:MAX_MESSAGE])
    if "  " in line or not line.isprintable():
        line = " ".join(line.split())
    folded = "across cluster]" in line and _RAY_REPEATS.search(line)
    if folded:
        line = line[: folded.start()]

    # The pieces alternate: header, level, text running into the next header, level, ..., text.
    pieces = _MARKER.split(line)
    records = []
    if "NCCL version" in pieces[0] and (banner := _BANNER.search(pieces[0])):
        records.append(Record(None, "VERSION", banner[0]))
    for index in range(1, len(pieces), 2):
        level, text = pieces[index], pieces[index + 1]
        thread, certain, _ = _header(pieces[index - 1][-_MAX_HEADER:])
        if cut := index + 2 < len(pieces):
            text = text[: len(text) - _header(text[-_MAX_HEADER:])[2]]
        if level == "WARN" and pieces[index - 1] == "":
            certain = True
        records.append(
            Record(thread, level, text[:MAX_MESSAGE].strip(), certain, cut, bool(folded))
        )
    return records


@functools.lru_cache(maxsize=4096)
def _header(before: str) -> tuple[Thread | None, bool, int]:
    """From the text before a marker: the thread, whether it is NCCL's header, and its length."""
    matches = list(_THREAD.finditer(before))
    if not matches:
        return None, bool(_DEVICE_OR_PLACE.search(before)), 0
    match = matches[-1]
    prefix = before[: match.start()]
    host = prefix[len(prefix.rstrip(_HOST_CHARACTERS)) :].rpartition("..")[2].lstrip(".-")
    length = len(before) - match.start() + len(host)
    # With the host edited out, a time of day looks just like host:pid:tid.
    if not host or (len(match[1]) == len(match[2]) == 2 and _HOUR.fullmatch(host)):
        return None, True, length
    return Thread(host[-64:], int(match[1]), int(match[2])), True, length  # HOST_NAME_MAX
