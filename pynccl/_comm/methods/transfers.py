"""The calls between two ranks."""

from __future__ import annotations

from typing import Any, Never, overload

from ..._arrays.trees import Tree, unmarked
from ..._plans.calls import RECV, SEND, SEND_RECV
from ..call import call
from .base import Methods, Out, SameOrTree


class Transfers(Methods):
    def send(self, x: Any, peer: int | None, *, stream: Any = None) -> None:
        """Send `x`, an array or a tree, to the next `recv` that `peer` makes from this rank.

        A `peer` of None sends nothing. A send may not end before its recv has begun, so exchange
        with `send_recv` or in a `group`.

            if comm.rank == 0:
                comm.send(np.arange(3), 1)
            elif comm.rank == 1:
                comm.recv(np.empty(3, int), 0)
        """
        if peer is None:
            return self._state.ensure_ready("send")
        call(self._state, SEND, (peer,), x, None, stream)

    @overload
    def recv(self, out: Tree[Out], peer: int | None, *, stream: Any = None) -> Out: ...
    @overload
    def recv(self, out: Out, peer: int | None, *, stream: Any = None) -> Out: ...
    def recv(self, out: Any, peer: int | None, *, stream: Any = None) -> Any:
        """Receive into `out`, an array or a tree, and return it.

        It has the sender's shape and dtype, or the sender's keys, shapes and dtypes. A `peer` of
        None leaves `out` as it is.

            if comm.rank == 0:
                comm.send({"w": np.ones(3)}, 1)
            elif comm.rank == 1:
                comm.recv({"w": np.empty(3)}, 0)
        """
        if peer is None:
            self._state.ensure_ready("recv")
            return unmarked(out)
        return call(self._state, RECV, (peer,), out, out, stream)

    @overload
    def send_recv(
        self, x: SameOrTree, *, dest: int | None, source: int, out: None = None, stream: Any = None
    ) -> SameOrTree: ...
    @overload
    def send_recv(
        self, x: Tree[Out], *, dest: int | None, source: int, out: None = None, stream: Any = None
    ) -> Out: ...
    @overload
    def send_recv(
        self, x: Any, *, dest: int | None, source: int | None, out: None = None, stream: Any = None
    ) -> Any: ...
    @overload
    def send_recv(
        self, x: Any, *, dest: int | None, source: int | None, out: Tree[Out], stream: Any = None
    ) -> Out: ...
    @overload
    def send_recv(
        self, x: Any, *, dest: int | None, source: int | None, out: Out, stream: Any = None
    ) -> Out: ...
    def send_recv(
        self,
        x: Any,
        *misplaced: Never,
        dest: int | None,
        source: int | None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Send `x` to `dest` while receiving from `source`, into `out` or a new array like `x`.

        Either may be None. With no `source` the result is `out`, untouched, or None. `x` and
        `out` may be trees of one structure.

            right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
            comm.send_recv(np.array([comm.rank]), dest=right, source=left)  # [left]
        """
        if misplaced:
            raise self._too_many("send_recv", misplaced)
        result = call(self._state, SEND_RECV, (dest, source), x, out, stream)
        return unmarked(out) if result is None else result
