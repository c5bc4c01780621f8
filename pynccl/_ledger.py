"""A communicator's books: which calls it has issued, which are good, and why the rest are not."""

from __future__ import annotations

import contextlib
import copy
import threading
from typing import TypeAlias

from ._engine.base import Engine
from ._errors import CommTimeoutError, Error
from ._glue import Counters
from ._signature import Record, Signature
from ._timeline import Timeline

LOG = 1024  # calls remembered; a power of two
HISTORY = 64  # calls that `history()` returns

# A call, and the ticket that follows it. Without a stream it is being launched, or ran inline.
Entry: TypeAlias = tuple[Signature, Timeline | None, int]


class Ledger(Counters):
    """Implements `_timeline.Source`. Any thread may ask it anything."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.timeout = engine.timeout
        self.lock = threading.RLock()  # held while a call is launched
        self.issued = self.good = 0
        self.hidden = 0  # how many of the calls were internal
        self.log: list[Entry] = [(Signature("init"), None, 0)] * LOG
        self.error: Error | None = None
        self.ready = True  # neither failed nor closed
        self.reported = False  # `error` has been raised
        self.acknowledged = False
        self._streamless = 0  # the calls up to this one no longer name their streams
        self._verdict = threading.RLock()  # `good` never moves once `error` is set

    def _passed(self, sequence: int) -> bool:
        _, line, ticket = self.log[sequence % LOG]
        return sequence <= self.good or (line is not None and line.done(ticket))

    def confirm(self, sequence: int) -> None:
        if sequence > self.good:
            self._review(sequence)

    def inside_a_call(self) -> bool:
        """Under the lock: whether this is a signal handler, in a call on this same thread."""
        return self.good < self.issued and self.log[self.issued % LOG][1] is None

    def confirm_alive(self) -> None:
        """Before a launch, under the lock: notice a failure without asking the streams anything."""
        if self.inside_a_call():
            raise Error(
                f"{self._describe(self.issued)} on rank {self.engine.rank} is still in progress on "
                "this thread, so a signal handler cannot make another call; set a flag in the "
                "handler, or call abort()"
            )
        self._review(0)

    def poll(self) -> None:
        # The calls of a communicator finish in order, so the last finished one can be searched for.
        low, high = max(self.good, self.issued - LOG), self.issued
        finished = self.good
        while low < high:
            middle = high if high == self.issued else (low + high + 1) // 2
            if self._passed(middle):
                finished = low = middle
            else:
                high = middle - 1
        self._review(finished)

    def _review(self, finished: int) -> None:
        # The order matters: an event also fires after a failure, so ask the engine second.
        found = self.engine.failure() if self.error is None else None
        if found is not None:
            self.fail(found.error, found.sequence)
        with self._verdict:
            if self.error is None and finished > self.good:
                self.good = finished

    def forget_old_streams(self) -> None:
        """Under the lock. Otherwise a new stream for every call would keep LOG of them alive."""
        if self.issued - self._streamless >= HISTORY:
            self.poll()
            if self.error is None:
                for sequence in range(max(self._streamless, self.issued - LOG), self.good):
                    self.log[(sequence + 1) % LOG] = (self.log[(sequence + 1) % LOG][0], None, 0)
                self._streamless = self.good

    def drained(self) -> bool:
        for sequence in range(self.issued, max(self.good, self.issued - LOG), -1):
            _, line, ticket = self.log[sequence % LOG]
            if line is not None:
                return line.done(ticket)
        return True

    def expire(self) -> None:
        self.poll()
        self.fail(CommTimeoutError(f"timed out after {self.timeout:g} s without progress."))

    def fail(
        self, error: Error, first_bad: int | None = None, *, halt: bool = True, call: str = ""
    ) -> None:
        """Record the first cause, and stop the work in flight."""
        with self._verdict:
            if self.error is not None:
                return
            if first_bad is not None:
                self.good = max(self.good, min(first_bad - 1, self.issued))
            pending = self.good < self.issued
            call = call or (self._describe(self.good + 1) if pending else "the communicator")
            text = f"{call} on rank {self.engine.rank}: {error}"
            if isinstance(error, CommTimeoutError):
                text = "\n".join(filter(None, [text, self.engine.awaited(), self._latest()]))
                text += "\nIf the ranks are only slow, raise init(timeout=...) or PYNCCL_TIMEOUT."
            error.args = (text,)
            self.ready = False
            self.error = error
        if halt:
            # Whoever takes the lock from now on sees the error. So once it has been free, no
            # thread is inside the library.
            passed = self.lock.acquire(blocking=False)
            if passed:
                self.lock.release()
            self.engine.halt(contextlib.nullcontext() if passed else self.lock)

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.failure()

    def failure(self) -> Error:
        assert self.error is not None
        self.reported = True
        return copy.copy(self.error)  # each raise gets its own traceback and notes

    # History

    def _numbered(self, most: int) -> list[tuple[int, int, Signature]]:
        """The latest calls, oldest first, as (sequence, the number that the user knows, call)."""
        issued, number, found = self.issued, self.issued - self.hidden + 1, []
        for sequence in range(issued, max(0, issued - min(most, LOG - 1)), -1):
            signature = self.log[sequence % LOG][0]
            number -= not signature.internal
            found.append((sequence, number, signature))
        return found[::-1]

    def _describe(self, sequence: int) -> str:
        for known, number, signature in self._numbered(LOG):
            if known == sequence:
                return f"call {number}, {signature},"
        return f"call {sequence - self.hidden}"

    def _state(self, sequence: int) -> str:
        return "done" if sequence <= self.good else "failed" if self.error else "pending"

    def _latest(self) -> str:
        lines = [
            f"  {number}: {signature} {self._state(sequence)}"
            for sequence, number, signature in self._numbered(8)
            if not signature.internal or sequence > self.good
        ]
        return "\n".join(["Latest calls:", *lines]) if lines else ""

    def history(self) -> list[Record]:
        records = {
            number: Record(number, *signature[:4], self._state(sequence))
            for sequence, number, signature in self._numbered(4 * HISTORY)
            if not signature.internal or sequence > self.good
        }
        return list(records.values())[-HISTORY:]
