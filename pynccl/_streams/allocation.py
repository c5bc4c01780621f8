"""An allocation: memory, and the last tasks on it. All views of an array share one.

src/glue/order.c orders pynccl's own tasks on it, and sharing.c the work of other libraries that
share the memory. This adds which streams those work on, and the garbage that a failed call leaves,
which must never be read, copied or sent on as if it were good.
"""

from __future__ import annotations

from .. import _glue
from .._devices.base import MemoryKind
from .._glue import Buffer
from .queue import Queue
from .task import Failure, look_for_failures, wait


class Allocation(_glue.Allocation):
    __slots__ = ("kind", "memory", "reusable", "size")

    def __init__(self, address: int, nbytes: int, kind: MemoryKind | None = None) -> None:
        self.address = address
        self.nbytes = self.size = nbytes  # the pool lends out the first `nbytes` of `size`
        self.kind = kind  # None if it is another library's
        self.reusable = True  # False once work that pynccl cannot follow may be using it
        self.memory: object = None  # on the CPU, the object that owns the memory

    def follow(self, queue: Queue) -> None:
        """From now on, treat whatever is put on that stream as if it wrote to this memory."""
        if queue not in (followed := self.followed or ()):
            self.followed = (*followed, queue)

    def followers(self) -> list[Queue]:
        return [queue for queue in self.followed or () if queue.usable()]

    def wait(self, *, writing: bool) -> None:
        """Block until the CPU may read, or write."""
        marks = [queue.mark() for queue in self.followers()]
        for task in (*(self.uses if writing else self.writers), *marks):
            wait(task)

    def done(self) -> bool:
        """Whether all work on it is over."""
        if not self.free_for(None):
            look_for_failures(self.uses)
            return False
        return all(queue.runtime.idle(queue.stream) for queue in self.followers())

    def refuse_garbage(self, buffer: Buffer) -> None:
        """Raise if a task that is known to have failed was to write this part."""
        self.note_failed_writes()
        for start, stop, failure in self.damage or ():
            if start < buffer.address + buffer.nbytes and buffer.address < stop:
                error = failure.exception()
                error.add_note("This array was to hold the result; overwrite it to use it again.")
                raise error

    def spoil(self, buffer: Buffer, failure: Failure) -> None:
        """This part may hold garbage, though no task says so."""
        spoilt = buffer.address, buffer.address + buffer.nbytes, failure
        self.damage = (*(self.damage or ()), spoilt)

    def heal(self, buffer: Buffer) -> None:
        """This part has been overwritten."""
        start, stop = buffer.address, buffer.address + buffer.nbytes
        damage = self.damage
        left = tuple(
            (first, last, failure)
            for begin, end, failure in damage or ()
            for first, last in ((begin, min(end, start)), (max(begin, stop), end))
            if first < last
        )
        if self.damage is damage:  # else another thread has changed it meanwhile
            self.damage = left or None
