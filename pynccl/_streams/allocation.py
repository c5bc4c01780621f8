"""An allocation: memory, and the last tasks on it. All views of an array share one.

src/glue/order.c orders pynccl's own tasks on it, and sharing.c the work of other libraries that
share the memory. This adds which streams those work on, and the garbage that a failed call leaves,
which must never be read, copied or sent on as if it were good.
"""

from __future__ import annotations

from collections.abc import Iterable

from .. import _glue
from .._devices.base import MemoryKind
from .._glue import Buffer, Call, Task, commit, mark
from .._plans.plan import Plan
from .._plans.steps import Steps
from .queue import Queue
from .task import Failure, raise_if_failed, review, wait

_NO_STEPS = Plan(Steps([]))


class Allocation(_glue.Allocation):
    __slots__ = ("kind", "memory", "reusable", "size")

    def __init__(self, address: int, nbytes: int, kind: MemoryKind | None = None) -> None:
        self.address = address
        self.nbytes = self.size = nbytes  # the pool lends out the first `nbytes` of `size`
        self.kind = kind  # None if it is another library's
        self.reusable = True  # False once work that pynccl cannot follow may be using it
        self.memory: object = None  # on the CPU, the NumPy array that it lies in

    def follow(self, queue: Queue) -> None:
        """From now on, treat whatever is put on that stream as if it wrote to this memory."""
        if queue not in (followed := self.followed or ()):
            self.followed = (*followed, queue)

    def followers(self) -> list[Queue]:
        return [queue for queue in self.followed or () if queue.usable()]

    def wait(self, *, writing: bool) -> None:
        """Block until the CPU may read, or write."""
        marks = [mark(queue, ()) for queue in self.followers()]
        for task in (*(self.uses if writing else self.writers), *marks):
            wait(task)

    def done(self) -> bool:
        """Whether all work on it is over."""
        if not self.free_for(None):
            review(self.uses)
            return False
        return all(queue.runtime.idle(queue.stream) for queue in self.followers())

    def refuse_garbage(self, buffer: Buffer) -> None:
        """Raise if a task that is known to have failed was to write this part."""
        self.review()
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


class Sharing:
    """What is done before and after a task that joins streams, or has spoilt buffers."""

    __slots__ = ("_damaged", "_joins")

    def __init__(self, task: Task, joins: Iterable[Queue] = ()) -> None:
        """Before. `joins` are further streams that the task is to count as being on."""
        queue = task.queue
        self._damaged: list[Buffer] = []
        self._joins = [other for other in joins if other is not queue]
        for call in task.calls:
            for buffer, writes in ((call.source, False), (call.target, True)):
                if type(buffer) is not Buffer or (allocation := buffer.allocation) is None:
                    continue
                allocation.review()
                if allocation.damage and writes:
                    self._damaged.append(buffer)
                elif allocation.damage:
                    allocation.refuse_garbage(buffer)
        for other in self._joins:
            mark(queue, (mark(other, ()),))

    def after(self, task: Task) -> None:
        for buffer in self._damaged:
            buffer.allocation.heal(buffer)
        for other in self._joins:
            mark(other, (task,))


def launch_local(plan: Plan, source: Buffer | None, target: Buffer | None, queue: Queue) -> Task:
    """Launch a copy or a fill. It blocks if the memory is CPU memory that others can see."""
    task = Task(None, queue, (Call(plan, source, target),))
    sharing = Sharing(task) if task.chores else None
    pending = commit((task,), True)
    if sharing is not None:
        sharing.after(task)
    if pending:
        wait(task)
        raise_if_failed(task)
    return task


def touch(buffer: Buffer, queue: Queue) -> Task:
    """Count whatever is on the stream now as a write to the buffer, and keep that alive for it."""
    return launch_local(_NO_STEPS, None, buffer, queue)
