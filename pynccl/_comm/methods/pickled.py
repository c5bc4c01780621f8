"""The calls that send Python objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Never

from .. import objects
from .base import Methods, Out


class Pickled(Methods):
    def broadcast_object(self, obj: Any, *misplaced: Never, root: int = 0) -> Any:
        """Give every rank a copy of the root's object, by pickle. Blocks.

        The root gets a copy too. What the other ranks pass is ignored.

            config = comm.broadcast_object({"steps": 10} if comm.rank == 0 else None)
        """
        if misplaced:
            raise self._too_many("broadcast_object", misplaced)
        return objects.collect(self._state, "broadcast_object", "broadcast", root, obj)[0]

    def all_gather_object(self, obj: Out) -> list[Out]:
        """Give every rank a list with a copy of each rank's object, by pickle. Blocks.

        The list is in rank order.

            comm.all_gather_object(f"rank {comm.rank}")  # ["rank 0", "rank 1"] on both of 2 ranks
        """
        return objects.collect(self._state, "all_gather_object", "all_gather_v", None, obj)

    def gather_object(self, obj: Out, *misplaced: Never, root: int = 0) -> list[Out] | None:
        """As `all_gather_object` on `root`. The other ranks get None. Blocks.

        The list is in rank order.

            reports = comm.gather_object({"rank": comm.rank})
        """
        if misplaced:
            raise self._too_many("gather_object", misplaced)
        return objects.collect(self._state, "gather_object", "gather_v", root, obj) or None

    def scatter_object(self, objs: Sequence[Out] | None, *misplaced: Never, root: int = 0) -> Out:
        """Give rank r a copy of the root's `objs[r]`, by pickle. The others pass None. Blocks.

        `objs` has one object for each rank.

            comm.scatter_object(["a", "b"] if comm.rank == 0 else None)  # "b" on rank 1 of 2
        """
        if misplaced:
            raise self._too_many("scatter_object", misplaced)
        mine: Out = objects.scatter(self._state, objs, root)
        return mine

    def send_object(self, obj: Any, peer: int | None) -> None:
        """Send an object to the next `recv_object` that `peer` makes from this rank, by pickle.

        It may block until that has begun. A `peer` of None sends nothing.

            if comm.rank == 0:
                comm.send_object({"step": 3}, 1)
            elif comm.rank == 1:
                state = comm.recv_object(0)
        """
        objects.transfer(self._state, "send_object", obj, peer, None, ("peer", "peer"))

    def recv_object(self, peer: int | None) -> Any:
        """The object of the next `send_object` from `peer`; None for a `peer` of None. Blocks.

        Receive only from a rank that you trust, since unpickling can run any code.

            if comm.rank == 0:
                comm.send_object("ready", 1)
            elif comm.rank == 1:
                comm.recv_object(0)  # "ready"
        """
        return objects.transfer(self._state, "recv_object", None, None, peer, ("peer", "peer"))

    def send_recv_object(
        self, obj: Any, *misplaced: Never, dest: int | None, source: int | None
    ) -> Any:
        """Send an object to `dest` while receiving one from `source`, by pickle. Blocks.

        Either may be None, and with no `source` so is the result. The receiver need not know the
        size, so this also suits arrays whose length changes.

            right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
            comm.send_recv_object(np.arange(comm.rank), dest=right, source=left)  # np.arange(left)
        """
        if misplaced:
            raise self._too_many("send_recv_object", misplaced)
        words = "dest", "source"
        return objects.transfer(self._state, "send_recv_object", obj, dest, source, words)
