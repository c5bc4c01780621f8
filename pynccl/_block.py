"""An allocation, and the order of the work on it. All views of an array share one block.

A reader waits for the last write on every other stream, and a writer for the last use. Several
streams can be writing at once: one group, or two threads, may write to different views.

The block also remembers which calls its contents come from, until they are known to have
succeeded, so that the result of a failed call cannot be read, copied or sent on as if it were good.
"""

from __future__ import annotations

from typing import Any

from ._errors import Error
from ._glue import Pooled
from ._runtime.base import MemoryKind, Runtime
from ._timeline import Source, Timeline, advance, discard


class Block(Pooled):
    """Its finalizer, in src/glue/unbroken.c, hands the memory and its uses to the pool."""

    __slots__ = (
        "address",
        "damage",
        "followed",
        "kind",
        "lent",
        "nbytes",
        "owner",
        "pool",
        "readable",
        "reusable",
        "runtime",
        "sources",
        "uses",
        "writable",
        "writes",
    )

    def __init__(
        self,
        pool: Any,
        address: int,
        nbytes: int,
        *,
        owner: object = None,
        kind: MemoryKind | None = None,
        uses: dict[Timeline, int] | None = None,
    ) -> None:
        self.pool = pool
        self.runtime: Runtime = pool.runtime
        self.address, self.nbytes = address, nbytes
        self.owner = owner  # keeps borrowed memory alive
        self.kind = kind  # set if the memory goes back to the pool instead
        self.reusable = True  # False once work that pynccl cannot follow may be using it
        self.uses = uses or {}  # the last read or write on each stream
        self.writes: dict[Timeline, int] = {}  # the last write on each stream
        self.sources: dict[Source, int] = {}
        self.damage: list[tuple[int, int, Source]] = []  # address ranges that hold garbage
        self.followed: tuple[Timeline, ...] = ()  # streams on which other libraries may use it
        self.lent = False  # host memory that another library can see, and which knows no streams
        # The hot path's shortcut: the communicator and stream that need no further ordering.
        self.readable: object = None
        self.writable: object = None

    def follow(self, line: Timeline) -> None:
        """From now on, treat whatever is queued on `line` as if it wrote to this block."""
        if line not in self.followed:
            self.followed += (line,)
        self.readable = self.writable = None

    def pending(self, *, writing: bool) -> list[tuple[Timeline, int]]:
        """pynccl's own work that must precede a read, or a write, unless it is over."""
        return list((self.uses if writing else self.writes).items())

    def _hazards(self, *, writing: bool) -> list[tuple[Timeline, int]]:
        theirs = [(line, line.mark()) for line in self.followed if line.usable()]
        return self.pending(writing=writing) + theirs

    def order(self, line: Timeline, *, writing: bool) -> None:
        """Make `line` wait for whatever must precede a read, or a write."""
        for other, ticket in self.pending(writing=writing):
            if other is not line and not other.done(ticket):
                line.after(other, ticket)
        for other in self.followed:
            if other is not line and other.usable():
                line.after(other, other.mark())

    def admit(self, line: Timeline, lane: object, *, writing: bool) -> None:
        """As `order`, and let the hot path on `lane` skip that until other work comes."""
        self.readable, self.writable = (ordering := object()), None
        if self.uses:
            self.order(line, writing=writing)
            self.forget_finished()
        if self.readable is ordering:  # no other thread came in between
            self.readable, self.writable = lane, lane if writing else None

    def wait(self, *, writing: bool) -> None:
        """Block until the host may read, or write."""
        for line, ticket in self._hazards(writing=writing):
            line.wait(ticket)
        self.forget_finished()

    def done(self) -> bool:
        """Whether all work on it is over."""
        return all(line.done(ticket) for line, ticket in list(self.uses.items())) and all(
            self.runtime.idle(line.handle) for line in self.followed if line.usable()
        )

    def forget_finished(self) -> None:
        """Drop the streams that are done with it, which would otherwise be kept alive."""
        for table in (self.writes, self.uses):
            for line, ticket in list(table.items()):
                if ticket <= line.retired:
                    discard(table, line, ticket)

    def was_read(self, line: Timeline, ticket: int) -> None:
        self._was_used(line, ticket)
        self.readable = self.writable = None

    def was_written(self, line: Timeline, ticket: int) -> None:
        self._was_used(line, ticket)
        advance(self.writes, line, ticket)
        self.readable = self.writable = None

    def _was_used(self, line: Timeline, ticket: int) -> None:
        if self.uses and line not in self.uses:
            for other, last in list(self.uses.items()):
                other.done(last)
            self.forget_finished()
        advance(self.uses, line, ticket)
        if line.implicit:  # whoever names a stream orders the other library after it themselves
            for follower in self.followed:
                if follower.usable():
                    follower.after(line, ticket)

    def _review_sources(self) -> None:
        for source, sequence in list(self.sources.items()):
            failed = source.error is not None  # read first: `good` is final by then
            if sequence <= source.good:
                discard(self.sources, source, sequence)
            elif failed:
                self.damage = [(self.address, self.address + self.nbytes, source)]
                self.sources.pop(source, None)
                self.readable = self.writable = None

    def provenance(self, start: int, stop: int) -> dict[Source, int]:
        """The unconfirmed calls that these addresses depend on. Raises if they hold garbage."""
        if self.sources:
            self._review_sources()
        for first, last, source in self.damage:
            if first < stop and start < last:
                error: Error = source.failure()
                error.add_note("This array was to hold the result; overwrite it to use it again.")
                raise error
        return self.sources.copy()  # another thread may be adding to it

    def will_hold(self, start: int, stop: int, sources: dict[Source, int]) -> None:
        """These addresses are about to be overwritten with something that depends on `sources`."""
        sources = dict(sources)  # they may be this block's own
        if stop - start >= self.nbytes:
            self.sources, self.damage = sources, []
            return
        self._review_sources()
        self.damage = [
            (first, last, source)
            for begin, end, source in self.damage
            for first, last in ((begin, min(end, start)), (max(begin, stop), end))
            if first < last
        ]
        for source, sequence in sources.items():
            advance(self.sources, source, sequence)

    def vouch(self, start: int, stop: int) -> None:
        """Given that the last write is over, raise unless these addresses hold good values."""
        for source, sequence in list(self.sources.items()):
            source.confirm(sequence)
        self.provenance(start, stop)
