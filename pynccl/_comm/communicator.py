"""`Communicator`: the public calls. Each hands its arguments to the layers below."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

from .. import _process
from .._devices.device import Device
from .._errors import Error
from .._plans.ops import OpLike
from .._plans.signature import Record
from .._streams.stream import Stream
from . import history, membership, objects, prepared, uneven
from .call import barrier, call, scatter_into, send_recv
from .member import Member
from .registration import Registration


class Communicator:
    """A set of ranks that call collectives together. `init`, `spawn` and `split` make one.

    All ranks must make the same collectives in the same order, with the same count, dtype, op
    and root. A call runs on `stream=`, else on the thread's current stream, else on `self.stream`.

    With `Array`s a call returns at once. With NumPy arrays, lists or scalars it returns a NumPy
    result when that is there. With another library's GPU arrays it returns an `Array` when the
    result is there, or at once if `stream=` is given. With `out=`, it returns `out`.
    """

    __module__ = "pynccl"

    def __init__(self, member: Member) -> None:
        if not isinstance(member, Member):
            raise TypeError("Communicator is not made directly; use pynccl.init()")
        self._member = member

    @property
    def rank(self) -> int:
        """This process's number, from 0 to `size - 1`."""
        return self._member.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._member.size

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks on its machine."""
        return self._member.local_rank

    @property
    def device(self) -> Device:
        """Where this rank's collectives run."""
        return Device(self._member.runtime.name)

    @property
    def backend(self) -> str:
        """ "nccl", "host" or "mpi"."""
        return self._member.engine.backend

    @property
    def stream(self) -> Stream:
        """The stream that calls run on when no other is chosen."""
        return self._member.stream

    # Collectives of fixed size

    def all_reduce(self, x: Any, op: OpLike = "sum", *, out: Any = None, stream: Any = None) -> Any:
        """Reduce the ranks' `x` element by element, and give every rank the result."""
        return call(self._member, "all_reduce", op, None, False, x, out, stream)

    def reduce(
        self, x: Any, op: OpLike = "sum", *, root: int = 0, out: Any = None, stream: Any = None
    ) -> Any:
        """As `all_reduce` on `root`. The other ranks get None, and their `out` is left alone."""
        return call(self._member, "reduce", op, root, False, x, out, stream)

    def broadcast(self, x: Any, *, root: int = 0, out: Any = None, stream: Any = None) -> Any:
        """Give every rank a copy of the root's `x`. All pass the same shape and dtype."""
        return call(self._member, "broadcast", None, root, False, x, out, stream)

    def all_gather(
        self, x: Any, *, tiled: bool = False, out: Any = None, stream: Any = None
    ) -> Any:
        """Give every rank all the `x`: stacked as `(size, *x.shape)`, or joined if `tiled`."""
        return call(self._member, "all_gather", None, None, tiled, x, out, stream)

    def gather(
        self, x: Any, *, root: int = 0, tiled: bool = False, out: Any = None, stream: Any = None
    ) -> Any:
        """As `all_gather` on `root`. The other ranks get None, and their `out` is left alone."""
        return call(self._member, "gather", None, root, tiled, x, out, stream)

    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        tiled: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Reduce `x`, and give rank r row r of the result, or the r-th block of rows if `tiled`."""
        return call(self._member, "reduce_scatter", op, None, tiled, x, out, stream)

    def scatter(
        self, x: Any, *, root: int = 0, tiled: bool = False, out: Any = None, stream: Any = None
    ) -> Any:
        """Give rank r row r of the root's `x`, or the r-th block of rows if `tiled`.

        Off the root, `x` gives only the shape and dtype, and may be None if `out` does that.
        """
        if x is None:
            return scatter_into(self._member, root, tiled, out, stream)
        return call(self._member, "scatter", None, root, tiled, x, out, stream)

    def all_to_all(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Cut axis 0 into `size` blocks. Block r of the result is rank r's block for this rank."""
        return call(self._member, "all_to_all", None, None, False, x, out, stream)

    def scan(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give rank r the reduction over ranks 0 to r, or to r - 1 if `exclusive`.

        An exclusive scan gives rank 0 the operation's identity.
        """
        return call(self._member, "scan", op, None, exclusive, x, out, stream)

    def barrier(self) -> None:
        """Block until every rank has arrived, and this communicator's earlier calls are over."""
        barrier(self._member)

    # Uneven collectives. Counts are rows of axis 0.

    def all_gather_v(
        self, x: Any, *, recv_counts: Any = None, out: Any = None, stream: Any = None
    ) -> tuple[Any, Any]:
        """Join the ranks' `x` along axis 0. Returns the array, and each rank's number of rows.

        It first blocks to exchange those numbers, unless every rank passes them as `recv_counts`.
        """
        return uneven.gather(self._member, "all_gather_v", None, x, None, recv_counts, out, stream)

    def gather_v(
        self, x: Any, *, root: int = 0, recv_counts: Any = None, out: Any = None, stream: Any = None
    ) -> tuple[Any, Any]:
        """As `all_gather_v` on `root`. The other ranks get `(None, None)`."""
        return uneven.gather(self._member, "gather_v", root, x, None, recv_counts, out, stream)

    def all_to_all_v(
        self, x: Any, counts: Any, *, recv_counts: Any = None, out: Any = None, stream: Any = None
    ) -> tuple[Any, Any]:
        """Send rank r the next `counts[r]` rows. Returns the rows received, and how many from each.

        It first blocks to exchange the counts, unless every rank passes `recv_counts`.
        """
        return uneven.gather(
            self._member, "all_to_all_v", None, x, counts, recv_counts, out, stream
        )

    def scatter_v(
        self, x: Any, counts: Any, *, root: int = 0, out: Any = None, stream: Any = None
    ) -> Any:
        """Give rank r the next `counts[r]` rows of the root's `x`. All pass the same `counts`.

        Off the root, `x` gives only the dtype and a row's shape, and may be None if `out` does.
        """
        return uneven.scatter(self._member, "scatter_v", None, root, x, counts, out, stream)

    def reduce_scatter_v(
        self, x: Any, counts: Any, op: OpLike = "sum", *, out: Any = None, stream: Any = None
    ) -> Any:
        """Reduce `x`, and give rank r the next `counts[r]` rows. All pass the same `counts`."""
        return uneven.scatter(self._member, "reduce_scatter_v", op, None, x, counts, out, stream)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Give every rank a copy of the root's object, by pickle. Blocks."""
        return objects.share(self._member, "broadcast_object", obj, root)[0]

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Give every rank a list with a copy of each rank's object, by pickle. Blocks."""
        return objects.share(self._member, "all_gather_object", obj, None)

    # Between two ranks

    def send(self, x: Any, peer: int | None, *, stream: Any = None) -> None:
        """Send `x` to the next `recv` that `peer` makes from this rank. None sends nothing.

        A send may not end before its recv has begun, so exchange with `send_recv` or in a `group`.
        """
        if peer is None:
            self._member.ensure_ready("send")
        else:
            call(self._member, "send", None, peer, False, x, None, stream)

    def recv(self, out: Any, peer: int | None, *, stream: Any = None) -> Any:
        """Receive into `out`, which has the sender's count and dtype, and return it.

        A `peer` of None leaves `out` as it is.
        """
        if peer is None:
            self._member.ensure_ready("recv")
            return out
        return call(self._member, "recv", None, peer, False, out, out, stream)

    def send_recv(
        self, x: Any, *, dest: int | None, source: int | None, out: Any = None, stream: Any = None
    ) -> Any:
        """Send `x` to `dest` while receiving from `source`, into `out` or a new array like `x`.

        Either may be None. With no `source` the result is `out`, untouched, or None.
        """
        return send_recv(self._member, x, dest, source, out, stream)

    # Everything else

    def prepare(self, name: str, *args: Any, **options: Any) -> Callable[[], Any]:
        """Check the call `name(*args, **options)` once, and return a function that makes it.

        The function reads the same input and writes the same output each time, and returns what
        the call does. Preparing sends nothing.
        """
        if name not in prepared.PREPARABLE:
            raise ValueError(
                f"prepare: name is {name!r}; pass one of {', '.join(prepared.PREPARABLE)}"
            )
        return prepared.prepare(getattr(self, name), args, options)

    def split(self, color: int | None, key: int | None = None) -> Communicator | None:
        """A communicator of the ranks that pass the same `color`; None for `color=None`.

        Its ranks are ordered by `key`, and then by their rank here. Every rank calls it. Blocks.
        """
        member = membership.split(self._member, color, key)
        return None if member is None else Communicator(member)

    def shrink(self, exclude: Iterable[int]) -> Communicator:
        """A communicator without the ranks in `exclude`, also after this one has failed.

        The remaining ranks call it, with the same `exclude`, before they close this one. Blocks.
        """
        return Communicator(membership.shrink(self._member, exclude))

    def register(self, x: Any, *, symmetric: bool = False) -> AbstractContextManager[Any]:
        """Register a GPU array with NCCL until the `with` block ends, and keep it alive meanwhile.

        All ranks register, or none. `symmetric=True` makes a window, which needs an array from
        `empty(..., registrable=True)`. On the CPU there is nothing to do.
        """
        return Registration(self._member, x, symmetric=symmetric)

    def history(self) -> list[Record]:
        """The latest calls, oldest first, as named tuples.

        The fields are `sequence`, `name`, `shape`, `dtype`, `op` and `state`, which is "pending",
        "done" or "failed".
        """
        if self._member.ready:
            self._member.poll()
        return history.records(self._member)

    def close(self) -> None:
        """Wait for the calls in flight, within the deadline, and free everything.

        Raises a failure that no call has raised yet. Closing again does nothing.
        """
        self._member.close()

    def abort(self) -> None:
        """Stop the calls in flight, whose results then raise, and free everything.

        It does not wait for other ranks, and any thread may call it. Aborting again does nothing.
        """
        self._member.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        if isinstance(error, SystemExit) and self.backend == "mpi" and self.size > 1:
            _process.abandon_mpi()  # MPI would not tell the other ranks that this one is leaving
        self.abort()

    def __del__(self) -> None:
        # Closing waits for other ranks, which a finalizer must not do. It happens at exit.
        if hasattr(self, "_member") and self._member.ready:
            warnings.warn(f"{self!r} was never closed", ResourceWarning, stacklevel=2)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Communicator cannot be pickled or copied; pass unique_id() to init instead"
        )

    def __repr__(self) -> str:
        member = self._member
        state = ", closed" if member.closed else ", failed" if member.failure else ""
        where = f"{self.backend} on {member.runtime.name}"
        return f"<Communicator: rank {self.rank} of {self.size}, {where}{state}>"


def abort_family(comm: Communicator) -> None:
    """Abort it, and all that were split or shrunk from the same `init`."""
    for member in comm._member.family.copy():
        with contextlib.suppress(Error):
            member.abort()
