"""What all the communicators that descend from one `init` share: a file in memory, and a relay.

The first rank of each machine makes the file, and the others open it through /proc. It is huge and
empty. Each communicator takes the place in it that its key names, so a split needs no agreement.
"""

from __future__ import annotations

import itertools
import os
from typing import TYPE_CHECKING

from .. import _glue
from .._plans.dtypes import NDArray
from .comm_log import CommLog, layout
from .status import Query, Status

if TYPE_CHECKING:
    from .relay import Address, Contact, Message, Relay

_FILE_BYTES = 1 << 62


def new_file() -> int:
    descriptor = _glue.memfd_create("watch-pynccl")
    try:
        os.ftruncate(descriptor, _FILE_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class WatchFile:
    def __init__(self, pid: int, descriptor: int, size: int, local_size: int) -> None:
        """Opens that process's file, for `size` ranks of which `local_size` are on this machine."""
        self._descriptor = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
        self._stride = 1 << (layout(size, local_size).itemsize + (1 << 20)).bit_length()
        self.comm_logs: dict[int, CommLog] = {}
        self.relay: Relay | None = None  # if the job has other machines
        self.contacts: list[Contact] = []  # of each rank of the job

    def listen(self, key: bytes, *, on_loopback: bool) -> Address:
        from . import relay  # asyncio is slow to import, and one machine needs none

        host = "127.0.0.1" if on_loopback else relay.own_address()
        self.relay = relay.Relay(host, key, self._answer)
        return self.relay.address

    def introduce(self, addresses: list[Address], machines: list[int]) -> None:
        """Each rank's witness has the same place among the ranks of the next machine."""
        from .relay import Contact

        ranks: dict[int, list[int]] = {}
        for rank, machine in enumerate(machines):
            ranks.setdefault(machine, []).append(rank)
        groups = list(ranks.values())
        witnesses: dict[int, int] = {}
        for own, following in zip(groups, groups[1:] + groups[:1], strict=True):
            witnesses |= dict(zip(own, itertools.cycle(following)))
        self.contacts = [
            Contact(address, addresses[witnesses[rank]]) for rank, address in enumerate(addresses)
        ]

    def enter(self, key: int, rank: int, local_ranks: NDArray) -> CommLog:
        offset = key % (_FILE_BYTES // self._stride) * self._stride
        comm_log = self.comm_logs[key] = CommLog(self._descriptor, offset, rank, local_ranks)
        return comm_log

    def leave(self, key: int | None = None) -> None:
        """The last communicator to leave closes it."""
        if key is not None:
            self.comm_logs.pop(key, None)
        descriptor = self._descriptor
        if not self.comm_logs and descriptor >= 0:
            self._descriptor = -1
            os.close(descriptor)
            self.stop_listening()

    def stop_listening(self) -> None:
        relay, self.relay = self.relay, None
        if relay is not None:
            relay.close()

    def _answer(self, question: Message) -> Message:
        """The statuses of this machine's ranks; none if this rank cannot see them."""
        comm_log = self.comm_logs.get(question["key"])
        if comm_log is None:
            return {}
        if farewell := question.get("farewell"):
            status = Status.from_json(farewell)
            comm_log.keep_farewell(question["from"], status)
            if status.verdict.get("kind") == "mismatch":
                comm_log.raise_alarm(question["from"])
        if question.get("spoils_all"):
            comm_log.spoil_all()
        if notice := question.get("notice"):
            comm_log.post_halt_notice(question["from"], Status.from_json(notice))
        query = question.get("query") and Query(*question["query"])
        found = [(rank, comm_log.status(rank, query).to_json()) for rank in comm_log.local]
        return {"statuses": found}
