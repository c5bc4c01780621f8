"""One rank's state in a communicator: its engine and plans, why it has failed, and its end."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .. import _glue, _process
from .._devices.base import Runtime
from .._engines.base import SHARED_FAILURE, Engine, Stalled, nowhere
from .._errors import CommTimeoutError, Error, MismatchError, Names, PeerLostError
from .._glue import Buffer, Task
from .._plans.collectives import Plans
from .._plans.dtypes import NDArray
from .._plans.plan import Plan
from .._stopwatch import Stall, poll_until
from .._streams.mpi_progress import guarded_mpi
from .._streams.pool import pool_of
from .._streams.queue import Queue
from .._streams.stream import Stream, queue_of
from .._streams.task import GRACE, Failure, deferred_tasks, spread_failure, upstream, wait
from .._watch import halts
from .._watch.watcher import Pending, Watcher
from . import history, signatures
from .halting import ANSWER_SECONDS, Halting
from .mismatches import explained
from .options import Options
from .work import Work, abandon

NOTE = np.dtype([("digest", np.int64), ("text", "S248")])  # what `check=True` tells of a call


class CommState(_glue.CommState):
    """What a `Communicator` stands for. Any thread may ask it anything.

    The fields that C needs are in src/glue/core.h.
    """

    engine: Engine
    queue: Queue

    def __init__(
        self, engine: Engine, runtime: Runtime, options: Options, names: Names | None = None
    ) -> None:
        """Takes over an engine that has joined."""
        try:
            self.stream = Stream(runtime.name, priority="high" if options.high_priority else 0)
        except BaseException:
            engine.close(clean=False)
            raise
        self.queue = queue_of(self.stream, runtime)
        self.queue.implicit = True
        self.engine, self.runtime, self.options = engine, runtime, options
        self.pool = pool_of(runtime)
        self.rank, self.size, self.timeout = engine.rank, engine.size, engine.timeout
        self.names = engine.names = names or Names(range(self.size), options.name, derived=False)
        # check.py's: the notes that the ranks exchange, and the arguments of the calls that do it.
        self.notes: Buffer | None = None
        self.note_calls: dict[tuple[str, int | None], tuple[Plan, Buffer, Buffer]] = {}
        self.checks_passed = 0
        self.configure(check=False, deterministic=False)  # until the ranks have compared settings
        self.log, self.sites = [None] * history.LOG, [None] * history.LOG
        self.open, self.closed, self.forked = True, False, False
        self.stall = Stall()
        self.halting = Halting(sends_garbage=engine.backend == "nccl" and engine.size > 1)
        self.exiting = False
        self.blocked = 0  # how many threads are waiting for the end of a blocking call
        self.half_done: Any = None  # an uneven call that must be made again; see sizes.py
        self.suspended = False
        self.unfinished: dict[Work, None] = {}  # groups that nobody has waited for, oldest first
        # membership.py fills these in.
        self.local_rank = engine.rank
        self.watcher: Watcher | None = None
        self.lacks_watch = False  # the job wanted one, and could not set it up
        self.facts: NDArray
        self.lineage: tuple[object, ...] = ()  # the splits and shrinks that made it
        self.children: Counter[object] = Counter()
        self.family: dict[CommState, None] = {self: None}  # an ordered set, shared by its relatives
        _process.open_comms[self] = None
        guarded_mpi()  # set up its guard now: at the first long wait, MPI_Finalize may have begun

    def configure(self, *, check: bool, deterministic: bool) -> None:
        can = self.engine.capabilities
        self.plans = Plans(can, self.rank, self.size, self.runtime)
        self.plans.only_plain = not self.options.handshake and self.size > 1
        self.deterministic = deterministic
        self.programs = {}  # see program.py
        self.exchanges_checks = check and not can.compares_calls
        if self.exchanges_checks:
            self.notes = self.pool.allocate((self.size, 4), NOTE, None, "pinned")

    def keep_watch(self, watcher: Watcher) -> None:
        engine, self.watcher = self.engine, watcher
        engine.site_of = watcher.site_of
        # A rank that refused its call would keep other machines from seeing its signature.
        leaves_it = engine.capabilities.compares_calls or not watcher.is_on_one_machine
        self.rank_log = watcher.comm_log.rank_log(
            compares=not leaves_it, like_nccl=engine.backend == "nccl"
        )
        self.halting.listen(self, watcher)

    def sign_calls(self) -> None:
        """From now on, on all ranks alike. Only NCCL needs to be told."""
        if self.engine.backend == "nccl" and self.size > 1:
            self.signers = self.size
            self.engine.forget_connections()

    @property
    def ready(self) -> bool:
        """Neither failed nor closed."""
        return self.failure is None and not (self.closed or self.forked)

    def ensure_open(self, name: str) -> None:
        if self.forked:
            raise Error(
                f"{name}: this communicator belongs to the process that this one was forked from; "
                "use it there, or start workers with multiprocessing's 'spawn' method"
            )
        if self.closed:
            raise ValueError(
                f"{name} on rank {self.rank}: the communicator is closed; make a new one with init"
            ) from (self.failure and self.failure.error)

    def ensure_ready(self, name: str) -> None:
        self.ensure_open(name)
        if self.failure is not None:
            error = self.failure.exception()
            error.add_note(f"{name} was not started: a communicator that has failed stays failed.")
            raise error
        if self.suspended:
            raise ValueError(
                f"{name} on rank {self.rank}: the communicator is suspended; make the call after "
                "the `with comm.suspended()` block"
            )
        if self.half_done is not None:
            raise Error(
                f"{name} on rank {self.rank}: the other ranks are still in {self.half_done.name}, "
                "for whose result this one had no memory; make that same call again, or abort"
            )

    # A launch

    def admit(self, task: Task) -> None:
        """Raise if the communicator has failed or closed."""
        if self.ready:
            self.review()
        if task.launching and self.failure is not None:
            raise self.failure.exception()
        self.ensure_ready(task.calls[0].plan.signature.name)

    def refuse_nested(self) -> NoReturn:
        raise Error(
            f"{history.describe(self, self.issued)} on rank {self.rank} is still in progress on "
            "this thread, so a signal handler cannot make another call; set a flag in the "
            "handler, or call abort()"
        )

    def dispute(self) -> NoReturn:
        """Another rank has made another call than the one that is being launched."""
        assert self.watcher is not None and self.rank_log is not None
        lane, number = self.rank_log.disputed_lane, self.rank_log.disputed_number
        error = self.watcher.alarm() or self.watcher.dispute(lane, number)
        self.fail(error, call=history.describe(self, self.watcher.sequence_of(lane, number)))
        raise self.failure.exception()

    def alone(self, name: str, job: Callable[[], None]) -> None:
        """Wait for the calls in flight, and keep new ones out, for something that is not a call."""

        def when_quiet() -> None:
            self.ensure_ready(name)
            self.drain()
            self.ensure_ready(name)
            try:
                job()
            except Stalled:
                text = f"timed out after {self.timeout:g} s, waiting for other ranks."
                self.fail(CommTimeoutError(text), call=name)
                raise self.failure.exception() from None
            except (CommTimeoutError, KeyboardInterrupt) as error:
                self.give_up(error)
                raise

        self.ensure_ready(name)
        self.await_deferred()
        self.drain()  # also beforehand, since a failure halts the engine only once the job is over
        if _glue.exclusively(self, self.queue, when_quiet) is None:
            self.refuse_nested()

    # Failing

    def review(self) -> None:
        """Ask the engine and the other ranks what has gone wrong in the background."""
        if self.failure is not None:
            return
        report, alarm = self.engine.failure(), self.watcher and self.watcher.alarm()
        # An engine that compares calls has seen the same, and knows which were good before it.
        if alarm and not (report and isinstance(report.error, MismatchError)):
            self.fail(alarm, report and report.sequence)
        elif (watcher := self.watcher) is not None and watcher.comm_log.notice_count:
            self._read_halt_notices(watcher)
        if self.signers and self.failure is None:
            self._check_signatures(may_be_cut_off=report is not None)
        if report is not None:
            self.fail(report.error, report.sequence)

    def _check_signatures(self, *, may_be_cut_off: bool) -> None:
        ended = self.good if may_be_cut_off else self._last_ended()
        if wrong := signatures.first_wrong(self._in_flight(), may_be_cut_off=may_be_cut_off):
            if (watcher := self.watcher) is not None and watcher.comm_log.notice_count:
                self._read_halt_notices(watcher)  # an aborted kernel may have just spoilt it
            if self.failure is None:
                error, sequence = signatures.explain(wrong, self.watcher, self.names)
                self.fail(error, ended + 1, call=history.describe(self, sequence))

    def _read_halt_notices(self, watcher: Watcher) -> None:
        """Fail if another rank may abort a kernel that one of this rank's calls depends on."""
        # In this order: what had ended before the notices were read can only be spoilt by those.
        ended, issued = self._last_ended(), self.issued
        found = halts.first_bad_call(watcher.comm_log, self.good, issued)
        if found is None and self.engine.has_graphs():  # any call may be replayed at any time
            found = issued + 1, watcher.comm_log.halt_notices()
        if found is not None and found[1]:
            first_bad, notices = found
            sure = self.engine.failure() is None
            error = watcher.explain_halt(notices, self._oldest_pending(first_bad))
            self.fail(error, min(first_bad, ended + 1) if sure else None)

    def _in_flight(self) -> list[Task]:
        """Its tasks that have calls and are not done, oldest first."""
        tasks = upstream(filter(None, [self.holder, self.last]))
        return [task for task in tasks if task.comm is self and task.sequence]

    def _last_ended(self) -> int:
        """The sequence of the last call that its stream has passed, and whose signatures have."""
        ended = self.good
        for task in self._in_flight():
            if task.launching or (task.event and not self.runtime.wait_event(task.event, 0, 0)):
                break
            if task.unverified_signature is not None:
                break
            ended = task.sequence
        return ended

    def has_work_in_flight(self) -> bool:
        return self.good < self.issued or self.engine.has_graphs()

    def look(self, task: Task) -> None:
        """Its oldest task in flight is being waited for. Find out if that is in vain."""
        watcher = self.watcher
        if watcher is not None and self.ready and watcher.is_time_to_look(task.sequence):
            finds_losses = not self.engine.capabilities.compares_calls
            pending, on_gpu = self._pending(task), self.runtime.is_gpu
            error = watcher.look(pending, finds_losses=finds_losses, has_kernels=on_gpu)
            if error is not None and not task.poll():
                self.review()  # a mismatch may be why the other rank has left
                self.fail(error)

    def _pending(self, task: Task) -> Pending:
        plans = [self.log[each % history.LOG] for each in range(self.good + 1, task.sequence + 1)]
        ahead = {each.comm for each in upstream([task]) if each.serial != task.serial}
        behind = sorted(each.watcher.name for each in ahead if each and each.watcher)
        return Pending(self.good, task.sequence, self.issued, all(map(_needs_all, plans)), behind)

    def _oldest_pending(self, since: int = 0) -> Pending | None:
        tasks = (task for task in self._in_flight() if task.sequence >= since)
        return next(map(self._pending, tasks), None)

    def poll(self) -> None:
        """Learn how far the streams have come, or that it has failed."""
        self.runtime.poll()
        self.review()

    def drain(self) -> None:
        """Wait until every call is over or has failed."""
        if self.last is not None and self.failure is None:
            wait(self.last)
        self.poll()

    def drained(self) -> bool:
        return not self._deferred() and (self.last is None or self.last.poll())

    def _deferred(self) -> list[Task]:
        return [task for task in deferred_tasks() if task.comm is self]

    def await_deferred(self) -> None:
        """Wait until no other thread is making launches that its caller did not wait for."""
        if tasks := self._deferred():
            wait(tasks[-1])
            poll_until(lambda: self.failure is not None or tasks[-1] not in deferred_tasks())

    def expire(self) -> None:
        self.poll()
        self.fail(CommTimeoutError(f"timed out after {self.timeout:g} s without progress."))

    def _explain_timeout(self, error: Error) -> Error:
        found = self.engine.awaited()
        if self.watcher is not None and (pending := self._oldest_pending()) is not None:
            found = self.watcher.at_deadline(pending)
        compares = self.options.check or self.signers or self.engine.backend != "nccl"
        if self.watcher is None and not compares:
            found += " init(check=True) finds calls that differ."
        lines = [str(error), found, history.latest_text(self)]
        lines.append("If the ranks are only slow, raise init(timeout=...) or PYNCCL_TIMEOUT.")
        return CommTimeoutError("\n".join(filter(None, lines)))

    def give_up(self, error: BaseException) -> None:
        """Fail, because the caller is about to raise, and the other ranks would be out of step."""
        if isinstance(error, Error | Stalled) or self.runtime.is_gpu:
            with contextlib.suppress(Error):
                self.poll()  # the engine may know better what went wrong, and which calls ended
        if isinstance(error, Stalled):
            error = CommTimeoutError(f"timed out after {self.timeout:g} s without progress.")
        self.fail(error if isinstance(error, Error) else Error(f"it was interrupted by {error!r}."))
        self.failure.report()

    def raise_mismatch(self, text: str, call: str) -> NoReturn:
        """Fail and raise, for a mismatch that every rank finds in data that they have exchanged.

        Nothing is in flight, and halting could cut off a rank that is still reading that data.
        """
        self.fail(MismatchError(text), halt=False, call=call)
        raise self.failure.exception()

    def fail(
        self,
        error: Error,
        first_bad: int | None = None,
        *,
        halt: bool = True,
        call: str = "",
        sends_garbage: bool = False,
    ) -> None:
        """Record the first cause, and stop the work in flight."""
        if self.failure is not None:
            return
        if first_bad is not None and self.good < (good := min(first_bad - 1, self.issued)):
            self.good = good
        pending = self.good < self.issued
        call = call or (history.describe(self, self.good + 1) if pending else "the communicator")
        cause = self._explain_timeout(error) if isinstance(error, CommTimeoutError) else error
        if isinstance(error, PeerLostError) and not error.ranks and self.watcher is not None:
            cause = self.watcher.who_is_lost(self._oldest_pending()) or error
        if isinstance(error, MismatchError):
            cause = explained(error, self.watcher, self.programs)
        error = copy.copy(cause)
        error.args = (f"{call} on {self.names.own(self.rank)}: {cause}",)
        failure = Failure(error)
        # Python switches threads only at calls and loops, so one thread passes this test.
        if self.failure is not None:
            return
        self.failure, self.open = failure, False
        dependents: list[CommState] = []
        try:
            if self.watcher is not None:
                aborted = self.engine.cancelled
                self.watcher.announce(cause, aborted=aborted, sends_garbage=sends_garbage)
            for buffer in self.engine.results_of_graphs() if self.size > 1 else ():
                if buffer.allocation is not None:  # a replay may be in flight, here or on a peer
                    buffer.allocation.spoil(buffer, failure)
            # Before the halt lets them run: their other ranks would take the garbage for good.
            for other in spread_failure(self, self.runtime):
                if other.size > 1:
                    dependents.append(other)
                    text = f"it was to send on the result of a call that failed: {error}"
                    other.fail(Error(text), sends_garbage=True)
            for other in list(self.family) if halt else ():
                if other is not self and other.engine.is_halted_with(self.engine):
                    dependents.append(other)
                    other.fail(Error(SHARED_FAILURE))
        finally:
            self.halting.note_failure(self, [other.halting for other in dependents])
            if halt:  # no launch begins from now on, so the count of those inside only falls
                self.engine.halt(lambda: not self.inside and self.halting.ask_to_halt())

    def await_halt(self) -> bool:
        """Give the other ranks a moment to hear of a failure, and then halt whether they have or
        not. An exit halts nothing that is not safe: the process's end stops its kernels unseen."""
        seconds, stuck = min(self.timeout, ANSWER_SECONDS), self.engine.is_stuck()
        return self.halting.finish(seconds, force=not self.exiting, stuck=stuck)

    # Closing

    def close(self) -> None:
        """Finish the work in flight, free everything, and raise a failure that nobody has seen."""

        def finish() -> None:
            self.drain()
            self.closed, self.open = True, False

        if self.closed or self.forked:
            return
        try:
            if _glue.is_launching(self):  # a signal handler, called from within a call
                self.poll()
                self.fail(Error("it was closed while the call was in progress."))
            else:
                self.await_deferred()
            if self.failure is None:
                # A failure of another thread's launch is that thread's to raise.
                with contextlib.suppress(*([Error] if self.inside else [])):
                    self.drain()
                    if _glue.exclusively(self, self.queue, finish) is None:
                        self.refuse_nested()
        except BaseException:
            self.abort()
            raise
        self._release()
        if self.failure is not None and not self.failure.reported:
            raise self.failure.exception()

    def abort(self) -> None:
        """Stop the work in flight and free everything."""
        if self.closed or self.forked:
            return
        self.closed, self.open, self.engine.cancelled = True, False, True
        with contextlib.suppress(Error):
            self.poll()
        self.fail(Error("it was aborted."))
        self.failure.reported = True
        self._release()

    def _others_have_left(self) -> bool:
        """The handle is not freed under a thread that is inside the library. It may be this one."""
        if _glue.is_launching(self):
            return False
        return poll_until(lambda: not self.inside, GRACE)

    def _release(self) -> None:
        if _process.open_comms.pop(self, True):  # another thread was faster
            return
        self.closed, self.open = True, False
        watcher, clean = self.watcher, self.failure is None
        self.family.pop(self, None)
        halted = self.await_halt()
        self.halting.leave()
        summary = self.tracer and self.tracer.summary()
        if watcher is not None:
            watcher.comm_log.post("summary", summary)
            if (mismatch := watcher.say_farewell()) is not None:
                self.fail(mismatch, halt=False)
        if not clean:
            self.failure.acknowledge()
        if halted and self._others_have_left():
            self.engine.close(clean=clean)
            self.notes, self.note_calls = None, {}  # only here, where no launch is using them
        else:
            self.engine.cancelled = True
            _process.leaked.append(self.engine)
        with contextlib.suppress(Error):
            if self.last is not None:
                wait(self.last, time.monotonic() + 0.25)
        abandon(self.unfinished)
        if self.tracer is not None:
            self.tracer.flush()
        self.scratch = self.pinned = self.signatures = self.half_done = None
        if clean and not _process.open_comms:
            self.pool.trim()
        else:
            self.pool.sweep()
        self.watcher, self.rank_log, self.engine.site_of = None, None, nowhere
        try:
            if summary is not None:
                alone = {self.rank: summary}
                self.tracer.report(watcher.collect("summary") if watcher and clean else alone)
        finally:
            if watcher is not None:
                watcher.leave(warn_of_groups=clean and self.engine.backend != "nccl")

    def leave(self, *, crashed: bool) -> None:
        self.exiting = True
        # A daemon thread may be in the middle of a call.
        if crashed or self.blocked or (self.inside and not self._deferred()):
            self.abort()
        else:
            self.close()

    def disown(self) -> None:
        self.forked, self.open = True, False
        for work in list(self.unfinished):  # the parent's, whose streams do not run here
            _glue.remove_pending(work)


def _needs_all(plan: Plan) -> bool:
    """Whether the call cannot end before all its ranks have made it, in any library."""
    shown = plan.signature
    rootless = shown.peer is None and not shown.uneven and shown.name != "scan"
    return plan.transfer or (rootless and plan.in_bytes > 0)
