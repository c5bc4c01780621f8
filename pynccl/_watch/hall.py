"""What all the communicators that descend from one `init` share: a file in memory, and a relay.

The first rank of each machine makes the file, and the others open it through /proc. It is huge and
empty. Each communicator takes the place in it that its key names, so a split needs no agreement.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .. import _glue
from .._plans.dtypes import NDArray
from .board import Board, layout
from .status import Query, Status

if TYPE_CHECKING:
    from .relay import Address, Message, Relay

_FILE_BYTES = 1 << 62


def new_file() -> int:
    descriptor = _glue.memfd_create("watch-pynccl")
    try:
        os.ftruncate(descriptor, _FILE_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Hall:
    def __init__(self, pid: int, descriptor: int, size: int, seats: int) -> None:
        """Opens that process's file, for `size` ranks of which `seats` are on this machine."""
        self._descriptor = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
        self._stride = 1 << (layout(size, seats).itemsize + (1 << 20)).bit_length()
        self.boards: dict[int, Board] = {}
        self.relay: Relay | None = None  # if the job has other machines
        self.addresses: list[Address] = []  # of each rank of the job

    def listen(self, key: bytes, *, on_loopback: bool) -> Address:
        from . import relay  # asyncio is slow to import, and one machine needs none

        host = "127.0.0.1" if on_loopback else relay.own_address()
        self.relay = relay.Relay(host, key, self._answer)
        return self.relay.address

    def enter(self, key: int, rank: int, seats: NDArray) -> Board:
        offset = key % (_FILE_BYTES // self._stride) * self._stride
        board = self.boards[key] = Board(self._descriptor, offset, rank, seats)
        return board

    def leave(self, key: int | None = None) -> None:
        """The last communicator to leave closes it."""
        if key is not None:
            self.boards.pop(key, None)
        descriptor = self._descriptor
        if not self.boards and descriptor >= 0:
            self._descriptor = -1
            os.close(descriptor)
            self.stop_listening()

    def stop_listening(self) -> None:
        relay, self.relay = self.relay, None
        if relay is not None:
            relay.close()

    def _answer(self, question: Message) -> Message:
        """The statuses of this machine's ranks, or of one; none if this rank cannot see them."""
        board = self.boards.get(question["key"])
        if board is None:
            return {}
        if farewell := question.get("farewell"):
            status = Status.from_json(farewell)
            board.keep_farewell(question["from"], status)
            if status.verdict.get("kind") == "mismatch":
                board.raise_alarm(question["from"])
        if question.get("spoils_all"):
            board.spoil_all()
        if notice := question.get("notice"):
            board.post_halt_notice(question["from"], Status.from_json(notice))
        query = question.get("query") and Query(*question["query"])
        ranks: Any = question.get("ranks") or board.local
        return {"statuses": [(rank, board.status(rank, query).to_json()) for rank in ranks]}
