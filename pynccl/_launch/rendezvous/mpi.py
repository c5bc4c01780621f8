"""A rendezvous through MPI, on a duplicate of the communicator so that the user's is untouched."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import _process
from ..._errors import CommTimeoutError
from ..._stopwatch import pauses
from .protocol import Decide, Message, Participant, check_reply, decode, encode, reply_to

# A collective that hangs does not say for whom. So once the deadline has passed, and only then,
# the ranks that came send each other an empty message with this tag on the user's communicator.
_PRESENCE_TAG = 32749
_PRESENCE_SECONDS = 1.0


class MpiRendezvous:
    def __init__(self, participant: Participant, parent: Any) -> None:
        self._participant = participant
        self._parent = parent
        self._comm: Any = None

    def exchange(self, message: Message, decide: Decide) -> Message:
        if self._comm is None:
            self._comm, request = self._parent.Idup()
            self._wait(request, self._comm)
        comm, is_server = self._comm, self._participant.rank == 0

        data = encode(message)
        length = np.array([len(data)], np.int32)
        lengths = np.zeros(self._participant.size, np.int32)
        self._wait(comm.Igather(length, lengths), length, lengths)
        gathered = bytearray(int(lengths.sum()))
        self._wait(comm.Igatherv(data, (gathered, lengths) if is_server else None), data, gathered)

        reply = bytearray()
        if is_server:
            ends = np.cumsum(lengths).tolist()
            pieces = [gathered[end - n : end] for end, n in zip(ends, lengths, strict=True)]
            reply += encode(reply_to(decide, [decode(piece) or {} for piece in pieces]))
        length[0] = len(reply)
        self._wait(comm.Ibcast(length), length)
        reply = reply or bytearray(int(length[0]))
        self._wait(comm.Ibcast(reply), reply)
        return check_reply(decode(reply) or {})

    def close(self) -> None:
        if self._comm is not None:
            self._comm.Free()
            self._comm = None

    def _wait(self, request: Any, *buffers: object) -> None:
        pause = pauses(0.002)  # MPI only makes progress while it is being called
        try:
            while not request.Test():
                if self._participant.remaining() <= 0 or self._has_presence_message():
                    raise self._timed_out(self._exchange_presence())
                pause()
        except BaseException:
            # MPI cannot cancel a collective, so its buffers must stay.
            _process.leaked.append((request, buffers, self._comm))
            self._comm = None
            _process.abandon_mpi(self._participant.timeout)
            raise

    def _has_presence_message(self) -> bool:
        status = MPI.Status()
        return bool(self._parent.Iprobe(tag=_PRESENCE_TAG, status=status)) and not status.count

    def _exchange_presence(self) -> set[int]:
        participant, parent = self._participant, self._parent
        others = [rank for rank in range(participant.size) if rank != participant.rank]
        _process.leaked.append([parent.Isend(b"", rank, _PRESENCE_TAG) for rank in others])
        present, status = {participant.rank}, MPI.Status()
        end = time.monotonic() + _PRESENCE_SECONDS
        while time.monotonic() < end:
            if self._has_presence_message():
                parent.Recv(bytearray(), tag=_PRESENCE_TAG, status=status)
                present.add(status.source)
            else:
                time.sleep(0.002)
        return present

    def _timed_out(self, present: set[int]) -> CommTimeoutError:
        if len(present) < self._participant.size:
            return self._participant.timed_out(present)
        return CommTimeoutError(
            f"init timed out after {self._participant.timeout:g} s, just before the last rank "
            "arrived; raise timeout= or PYNCCL_TIMEOUT"
        )
