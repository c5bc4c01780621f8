"""The memory that a communicator's ranks share on one machine: a log for each, and the slots.

src/glue/watch.c writes each call to the rank's log. This lays the memory out, and reads it. A log
outlives its rank, so the last calls of one that was killed can still be read.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import secrets
import struct
import time
import zlib
from typing import Any

import numpy as np

from .. import _glue
from .._plans.dtypes import DType, NDArray
from .._system import process_stat
from .status import CLOSED, DEAD, FAILED, PRESENT, Entry, Query, Status

NOTE_BYTES = 64 << 10
_NOTE_HEADER = struct.Struct("II")  # length and checksum, by which a reader knows it to be whole
_STALE_SECONDS = 5.0  # a rank that is still waiting says so more often than this

# The shared words of `struct alarm` in src/glue/core.h.
_FAULT, _NOTICES, _WAKINGS, _SPOILS_ALL = range(4)

_ENTRY = np.dtype([(name, "u8") for name in (*Entry._fields,)])
_TEXT = np.dtype([("name", "u8"), ("words", "S120")])
_WHO = np.dtype([(name, "i8") for name in ("presence", "pid", "started", "process")])

_this_process = secrets.randbits(62)


def this_process() -> int:
    return _this_process + os.getpid()  # so a forked child has its own


def _pair_length(local_size: int) -> int:
    """The slots for one rank's sends to another: a power of two, and 16 MiB for all pairs."""
    return max(
        16,
        min(_glue.ENTRIES, 1 << 21 - 2 * (local_size - 1).bit_length() if local_size < 1024 else 0),
    )


def layout(size: int, local_size: int) -> DType:
    """Most of it is never touched, and so takes no memory."""
    rank_log = [
        ("progress", "u8", 16),
        ("who", _WHO),
        ("note", "u1", NOTE_BYTES),
        ("texts", _TEXT, _glue.TEXTS),
        ("entries", _ENTRY, _glue.ENTRIES),
        ("lanes", "u8", (2 * size + 1, 2)),
        ("gap", "u1", 128),  # so that no two ranks write to one cache line
    ]
    return np.dtype(
        [
            ("alarm", "u8", 16),
            ("counters", "i8", 16),
            ("slots", "u8", _glue.ENTRIES + local_size * local_size * _pair_length(local_size)),
            ("rank_logs", rank_log, local_size),
            (
                "farewells",
                "u1",
                (size * (local_size < size), NOTE_BYTES),
            ),  # of other machines' ranks
            ("notices", "u1", (size, NOTE_BYTES)),  # see halts.py
            ("has_notice", "?", size),
        ]
    )


def _encode(value: object) -> bytes:
    """A note with its header, or nothing if it is too long."""
    data = json.dumps(value, separators=(",", ":")).encode()
    data = _NOTE_HEADER.pack(len(data), zlib.crc32(data)) + data
    return data if len(data) <= NOTE_BYTES else b""


def _read(place: NDArray) -> dict[str, Any]:
    for _ in range(3):  # its writer may be in the middle of it
        length, checksum = _NOTE_HEADER.unpack(place[: _NOTE_HEADER.size].tobytes())
        data = place[_NOTE_HEADER.size :][:length].tobytes()
        if zlib.crc32(data) == checksum:
            return dict(json.loads(data or b"{}"))
    return {}


def _process_state(pid: int, started: int = 0) -> tuple[str, int]:
    """Its state's letter, and when it began, which tells it from a later process of that pid."""
    try:
        stat = process_stat(pid)
    except (FileNotFoundError, ProcessLookupError):
        return "X", 0
    except OSError:  # such as too many open files, which says nothing of that process
        return "", started
    return stat.state, stat.start_time


def _has_ended(state: str, since: int, started: int) -> bool:
    return state in ("Z", "X") or 0 < started != since


class CommLog:
    def __init__(self, descriptor: int, offset: int, rank: int, local_ranks: NDArray) -> None:
        """`local_ranks` has each rank's place among those of this machine, or -1."""
        self.rank, self.local_ranks = rank, local_ranks
        self.local: list[int] = np.flatnonzero(local_ranks >= 0).tolist()
        form = layout(len(local_ranks), len(self.local))
        self._memory = mmap.mmap(descriptor, form.itemsize, offset=offset)
        self._shared = np.frombuffer(self._memory, form)[0]
        self._rank_logs = self._shared["rank_logs"]
        self._own = self._rank_logs[local_ranks[rank]]
        self._alarm = self._shared["alarm"]
        self._note: dict[str, Any] = {}
        self._notices: dict[int, Status] = {}  # those that have been read; they never change
        self._latest_post = object()
        self._own["who"] = 0, os.getpid(), _process_state(os.getpid())[1], this_process()
        self.set_presence(PRESENT)

    def rank_log(self, *, compares: bool, like_nccl: bool) -> _glue.RankLog:
        """What the C writes through."""
        rank_log = _glue.RankLog()
        rank_log.memory, rank_log.compares, rank_log.like_nccl = (
            (self._memory, self.local_ranks),
            compares,
            like_nccl,
        )
        for name in ("progress", "lanes", "entries", "texts"):
            setattr(rank_log, name, self._own[name].ctypes.data)
        rank_log.slots, rank_log.alarm = (
            self._shared[name].ctypes.data for name in ("slots", "alarm")
        )
        rank_log.local_ranks, rank_log.local_rank = (
            self.local_ranks.ctypes.data,
            int(self.local_ranks[self.rank]),
        )
        rank_log.local_size, rank_log.pair_length = len(self.local), _pair_length(len(self.local))
        return rank_log

    # Writing

    def set_presence(self, presence: int) -> None:
        """Only the first departure counts: a rank that has failed and then closes has failed."""
        if self._own["who"]["presence"] < CLOSED:
            self._own["who"]["presence"] = presence

    def post(self, topic: str, value: object) -> None:
        """Any thread may post, and so may a signal handler, which rules out a lock."""
        self._note[topic] = value
        self._latest_post = object()
        place = self._own["note"].data  # a memoryview copies with the GIL held, unlike NumPy
        while True:
            latest, data = self._latest_post, _encode(self._note.copy())
            length = len(data)
            # If another post came meanwhile, `data` is out of date. No function is called between
            # the test and the copy, so Python switches to no other thread or handler there.
            if latest is self._latest_post:
                place[:length] = data
                return

    def raise_alarm(self, rank: int) -> None:
        """That rank's note has a verdict that concerns all."""
        self._alarm[_FAULT] = rank + 1

    def post_halt_notice(self, rank: int, notice: Status) -> None:
        """This rank's own, or one that has come from another machine."""
        if not self._shared["has_notice"][rank]:
            data = _encode(notice.to_json())
            self._shared["notices"][rank].data[: len(data)] = data
            self._shared["has_notice"][rank] = True
            _glue.count_up(self._alarm[_NOTICES:].ctypes.data)
            self.wake_all()

    def spoil_all(self) -> None:
        """From now on a halt notice concerns every call, whichever ranks it is with."""
        self._alarm[_SPOILS_ALL] = 1

    def wake_all(self) -> None:
        """End the `sleep` of every rank of this machine."""
        _glue.wake_all(self._alarm[_WAKINGS:].ctypes.data)

    def sleep(self, wakings: int) -> None:
        """Block until `self.wakings` has another value."""
        _glue.sleep_on(self._alarm[_WAKINGS:].ctypes.data, wakings)

    def keep_farewell(self, rank: int, status: Status) -> None:
        data = _encode(status.to_json())
        self._shared["farewells"][rank].data[: len(data)] = data

    def count_up(self, counter: int) -> int:
        return _glue.count_up(self._shared["counters"][counter:].ctypes.data)

    def clear(self) -> None:
        """Give the memory back. All ranks have left."""
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_REMOVE)

    # Reading

    @property
    def alarm(self) -> int | None:
        word = int(self._alarm[_FAULT])
        return word - 1 if word else None

    @property
    def wakings(self) -> int:
        return int(self._alarm[_WAKINGS])

    @property
    def notice_count(self) -> int:
        return int(self._alarm[_NOTICES])

    @property
    def spoils_all(self) -> bool:
        return bool(self._alarm[_SPOILS_ALL])

    def halt_notices(self) -> dict[int, Status]:
        """Those of the other ranks. One that cannot be read declares all its rank's calls bad."""
        found = {}
        for rank in (
            np.flatnonzero(self._shared["has_notice"]).tolist() if self.notice_count else ()
        ):
            if rank not in self._notices and (fields := _read(self._shared["notices"][rank])):
                self._notices[rank] = Status.from_json(fields)
            found[rank] = self._notices.get(rank, Status(FAILED))
        found.pop(self.rank, None)
        return found

    def other_processes(self) -> list[int]:
        """One rank of each of the machine's other processes, if possible one that has not left."""
        who = self._rank_logs["who"].tolist()
        ranks: dict[int, int] = {}
        for rank, (presence, *_, process) in zip(self.local, who, strict=True):
            if presence == PRESENT or process not in ranks:
                ranks[process] = rank
        ranks.pop(this_process(), None)
        return list(ranks.values())

    def farewell(self, rank: int) -> Status | None:
        fields = _read(self._shared["farewells"][rank])
        return Status.from_json(fields) if fields else None

    def status(self, rank: int, query: Query | None = None) -> Status:
        rank_log = self._rank_logs[self.local_ranks[rank]]
        # In this order, so that a rank which did its part and then left is seen to have done it.
        presence, pid, started, process = rank_log["who"].tolist()
        state, since = _process_state(pid, started) if presence == PRESENT else ("", started)
        if _has_ended(state, since, started):
            presence = rank_log["who"].tolist()[0]
            presence = DEAD if presence == PRESENT else presence
        notices = self.notice_count
        issued, good, grouping, captured = rank_log["progress"][:4].tolist()
        status = Status(presence, pid, process, state in ("T", "t"), issued, good, grouping)
        status.lanes, status.note = self._lanes(rank_log["lanes"]), _read(rank_log["note"])
        if time.monotonic() - status.note.get("waits", {}).get("time", 0) > _STALE_SECONDS:
            status.note.pop("waits", None)
        status.notices = notices
        if (good < issued or captured) and status.note.get("acknowledged", 0) < notices:
            status.owes_answer = self.is_alive(rank)
        status.latest = self.entry(rank, issued)
        status.entries = self.entries(rank, query) if query else []
        return status

    def is_alive(self, rank: int) -> bool:
        """Whether the process of a rank of this machine exists, whatever it has said of itself."""
        _, pid, started, _ = self._rank_logs[self.local_ranks[rank]]["who"].tolist()
        return not _has_ended(*_process_state(pid, started), started)

    @staticmethod
    def _lanes(lanes: NDArray) -> dict[int, tuple[int, int]]:
        used = np.flatnonzero(lanes[:, 0])
        for _ in range(100):  # a lane is whole if its count is the same before and after
            before, digests, counts = (lanes[used, column] for column in (0, 1, 0))
            whole = (before == counts) & (counts < 1 << 63)
            if whole.all():
                break
        # A lane that keeps changing has a count, and 0 for a digest that is not known.
        pairs = zip(np.minimum(before, counts).tolist(), (digests * whole).tolist(), strict=True)
        return dict(zip(used.tolist(), pairs, strict=True))

    def entry(self, rank: int, sequence: int) -> Entry | None:
        rank_log = self._rank_logs[self.local_ranks[rank]]
        place = rank_log["entries"][sequence % _glue.ENTRIES]
        *numbers, call, site = place.tolist()
        if not sequence or numbers[0] != sequence or place["sequence"] != sequence:
            return None  # it has been overwritten
        texts = [rank_log["texts"][name % _glue.TEXTS].tolist() for name in (call, site)]
        words = [
            words.partition(b"\0")[0].decode(errors="replace") if found == name else ""
            for name, (found, words) in zip((call, site), texts, strict=True)
        ]
        sequence, lane, number, digest, fused = numbers
        return Entry(sequence, lane, number, digest, fused, words[0] or "an earlier call", words[1])

    def entries(self, rank: int, query: Query) -> list[Entry]:
        ring = self._rank_logs[self.local_ranks[rank]]["entries"]
        wanted = (ring["lane"] == query.lane) & (ring["sequence"] > 0)
        if query.number:
            wanted &= (ring["number"] <= query.number) & (
                ring["number"] + query.most > query.number
            )
        sequences = np.sort(ring["sequence"][wanted])[-query.most :].tolist()
        found = filter(None, (self.entry(rank, sequence) for sequence in sequences))
        # Its rank may have gone round the ring since they were picked.
        return [
            entry
            for entry in found
            if entry.lane == query.lane and entry.number <= (query.number or entry.number)
        ]

    def spans(self, after: int, through: int) -> dict[int, tuple[int, int]]:
        """The first and last number in each lane, of this rank's calls with those sequences.

        Those that the ring no longer holds are left out.
        """
        sequences = np.arange(max(after, through - _glue.ENTRIES) + 1, through + 1)
        found = self._own["entries"][sequences % _glue.ENTRIES]
        found = found[found["sequence"] == sequences]
        lanes, numbers = found["lane"].tolist(), found["number"].tolist()
        first = dict(zip(lanes[::-1], numbers[::-1], strict=True))
        return {lane: (first[lane], last) for lane, last in zip(lanes, numbers, strict=True)}
