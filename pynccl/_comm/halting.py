"""Holding a failed communicator's NCCL kernels on the GPU until it is safe to abort them.

A kernel that is left stuck harms no other rank, but an aborted one hands them garbage. So they are
told first, by the notices of _watch/halts.py. A thread of each rank does that, and it also answers
the others' notices while the program is busy elsewhere. It sleeps until there is one.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from .._errors import Error
from .._stopwatch import Stopwatch, poll_until
from .._watch import halts
from .._watch.watcher import Watcher

ANSWER_SECONDS = 2.0  # how long `abort` waits for the other ranks
_DEPENDENT_SECONDS = 1.0  # two communicators that use each other's results would wait for ever


class CommState(Protocol):
    """What this needs of state.py's."""

    good: int
    failure: object

    def has_work_in_flight(self) -> bool: ...
    def poll(self) -> None: ...


class Halting:
    """One rank's part in that. On the CPU backends, and for one rank, it holds nothing back."""

    def __init__(self, *, sends_garbage: bool) -> None:
        self._harmless = not sends_garbage  # halting it aborts no kernel that another rank reads
        self._watcher: Watcher | None = None
        self._thread: threading.Thread | None = None
        self._good: int | None = None  # once it has failed: the last of its calls that ended well
        # Those of this process's other communicators that the halt would hand garbage to.
        self._dependents: Sequence[Halting] = ()
        self._reaches_all = False
        self._told = True  # all ranks that can be reached have answered
        self._spoils_all = False  # some have not, so the others must distrust every call
        self._started = self._forced = self._has_left = False
        self._put_off = False  # the communicator is closed, but its halt is still to come

    def listen(self, state: CommState, watcher: Watcher) -> None:
        if not self._harmless:
            self._watcher, self._reaches_all, self._told = watcher, watcher.sees_all, False
            self._thread = threading.Thread(
                target=self._run, args=(state, watcher), name="pynccl-watch-halts", daemon=True
            )
            self._thread.start()

    def note_failure(self, state: CommState, dependents: Sequence[Halting]) -> None:
        # In this order, since other threads read them in the opposite one.
        self._dependents = dependents
        self._harmless = self._harmless or not state.has_work_in_flight()
        self._good = state.good
        self._wake()

    def ask_to_halt(self) -> bool:
        """Whether it may be halted now. The first call has the other ranks told."""
        for each in self._affected():
            if not each._started:
                each._started = True
                each._wake()
        return self._may_halt()

    def is_held(self) -> bool:
        """Whether only `finish` can now halt it, because some rank cannot be told."""
        return self._is_over() and not self._may_halt()

    def finish(self, seconds: float, *, force: bool, stuck: bool) -> bool:
        """Wait for the other ranks' answers, and return whether the engine can be closed.

        With `force` it then can, whether or not all have answered.
        """
        if self._good is None:
            return True
        if stuck and not self._started and self._watcher and self._watcher.is_on_one_machine:
            # Only a late rank's call lets the stuck thread go, and a notice would prevent that.
            self._put_off = True
            return True
        self.ask_to_halt()
        poll_until(self._is_over, seconds)
        if force and not self._may_halt():
            for each in self._affected():
                each._stop_waiting()
            poll_until(self._is_over, seconds)
            self._forced = True
        return self._may_halt()

    def leave(self) -> None:
        if self._put_off:  # the thread stays, and needs only the shared memory
            return
        watcher, self._watcher, self._has_left = self._watcher, None, True
        if watcher is not None and self._thread is not None:
            halts.acknowledge(watcher.comm_log)
            watcher.comm_log.wake_all()
            if self._thread is not threading.current_thread():
                self._thread.join(0.1)

    def _wake(self) -> None:
        if (watcher := self._watcher) is not None:
            watcher.comm_log.wake_all()

    def _affected(self) -> Iterator[Halting]:
        """This one, its dependents, theirs, and so on."""
        found = [self]
        for each in found:
            yield each
            found += [other for other in each._dependents if other not in found]

    def _may_halt(self) -> bool:
        return self._forced or all(each._is_safe() for each in self._affected())

    def _is_safe(self) -> bool:
        return self._harmless or self._forced or (self._told and self._reaches_all)

    def _is_over(self) -> bool:
        return self._forced or all(e._harmless or e._told or e._has_left for e in self._affected())

    def _stop_waiting(self) -> None:
        """Give up on the ranks that have not answered."""
        watcher = self._watcher
        if watcher and self._good is not None and not (self._is_safe() or self._spoils_all):
            watcher.comm_log.spoil_all()
            halts.post_notice(watcher.comm_log, self._good)
            self._spoils_all = True

    # The thread

    def _run(self, state: CommState, watcher: Watcher) -> None:
        comm_log, heard = watcher.comm_log, 0
        while True:
            wakings = comm_log.wakings  # read first, so that none is missed
            if self._has_left:
                return
            if self._good is not None and (
                self._started or self._harmless or comm_log.notice_count
            ):
                break
            if heard < (count := comm_log.notice_count):
                if state.has_work_in_flight():
                    with contextlib.suppress(Error):  # the GPU's errors are the program's to meet
                        state.poll()
                if state.failure is None:
                    halts.acknowledge(comm_log, count)
                heard = count
            comm_log.sleep(wakings)
        self.ask_to_halt()
        self._tell(watcher, self._good)

    def _tell(self, watcher: Watcher, good: int) -> None:
        notice = None if self._harmless else halts.post_notice(watcher.comm_log, good)
        delivered, acknowledged, before, stopwatch = self._harmless, False, None, Stopwatch()
        while not (self._has_left or (acknowledged and self._is_over())):
            if notice is not None and not self._told:
                spoils_all = self._spoils_all
                statuses = watcher.deliver(notice, spoils_all=spoils_all)
                delivered = len(statuses) == watcher.size - 1 or not self._reaches_all
                # The ranks are not all read at one moment, so it takes two equal answers in a row.
                now = {rank: each.notices for rank, each in statuses.items()}
                answered = not any(each.owes_answer for each in statuses.values())
                self._told = delivered and (spoils_all or (answered and now == before))
                before = now if answered else None
            for each in self._dependents if stopwatch.read() > _DEPENDENT_SECONDS else ():
                each._stop_waiting()
            if delivered and not acknowledged and all(e._is_safe() for e in self._dependents):
                halts.acknowledge(watcher.comm_log)
                acknowledged = True
            time.sleep(min(stopwatch.read() / 4, 0.5))
