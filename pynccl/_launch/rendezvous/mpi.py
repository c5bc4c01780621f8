"""A meeting through MPI, on a duplicate of the communicator so that the user's is untouched."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import _process
from ..._errors import CommTimeoutError
from ..._stopwatch import pauses
from .meeting import Card, Judge, Seat, accept, decode, encode, judged

# A collective that hangs does not say for whom. So once the deadline has passed, and only then,
# the ranks that came send each other an empty message with this tag on the user's communicator.
_ROLL_CALL_TAG = 32749
_ROLL_CALL_SECONDS = 1.0


class MpiMeeting:
    def __init__(self, seat: Seat, parent: Any) -> None:
        self._seat = seat
        self._parent = parent
        self._comm: Any = None

    def settle(self, card: Card, judge: Judge) -> Card:
        if self._comm is None:
            self._comm, request = self._parent.Idup()
            self._wait(request, self._comm)
        comm, is_chair = self._comm, self._seat.rank == 0

        data = encode(card)
        length = np.array([len(data)], np.int32)
        lengths = np.zeros(self._seat.size, np.int32)
        self._wait(comm.Igather(length, lengths), length, lengths)
        gathered = bytearray(int(lengths.sum()))
        self._wait(comm.Igatherv(data, (gathered, lengths) if is_chair else None), data, gathered)

        verdict = bytearray()
        if is_chair:
            ends = np.cumsum(lengths).tolist()
            pieces = [gathered[end - n : end] for end, n in zip(ends, lengths, strict=True)]
            verdict += encode(judged(judge, [decode(piece) or {} for piece in pieces]))
        length[0] = len(verdict)
        self._wait(comm.Ibcast(length), length)
        verdict = verdict or bytearray(int(length[0]))
        self._wait(comm.Ibcast(verdict), verdict)
        return accept(decode(verdict) or {})

    def close(self) -> None:
        if self._comm is not None:
            self._comm.Free()
            self._comm = None

    def _wait(self, request: Any, *buffers: object) -> None:
        pause = pauses(0.002)  # MPI only makes progress while it is being called
        try:
            while not request.Test():
                if self._seat.remaining() <= 0 or self._hears_roll_call():
                    raise self._timed_out(self._call_roll())
                pause()
        except BaseException:
            # MPI cannot cancel a collective, so its buffers must stay.
            _process.leaked.append((request, buffers, self._comm))
            self._comm = None
            _process.abandon_mpi(self._seat.timeout)
            raise

    def _hears_roll_call(self) -> bool:
        status = MPI.Status()
        return bool(self._parent.Iprobe(tag=_ROLL_CALL_TAG, status=status)) and not status.count

    def _call_roll(self) -> set[int]:
        seat, parent = self._seat, self._parent
        others = [rank for rank in range(seat.size) if rank != seat.rank]
        _process.leaked.append([parent.Isend(b"", rank, _ROLL_CALL_TAG) for rank in others])
        present, status = {seat.rank}, MPI.Status()
        end = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < end:
            if self._hears_roll_call():
                parent.Recv(bytearray(), tag=_ROLL_CALL_TAG, status=status)
                present.add(status.source)
            else:
                time.sleep(0.002)
        return present

    def _timed_out(self, present: set[int]) -> CommTimeoutError:
        if len(present) < self._seat.size:
            return self._seat.timed_out(present)
        return CommTimeoutError(
            f"init timed out after {self._seat.timeout:g} s, just before the last rank arrived; "
            "raise timeout= or PYNCCL_TIMEOUT"
        )
