"""A communicator's state: the stream that it is on, the two hot paths, and its end."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from . import _glue, _state
from ._block import Block
from ._engine.base import Engine, Stalled
from ._errors import CommTimeoutError, Error
from ._ledger import LOG, Ledger
from ._memory import pool_of
from ._recipes import Cookbook, Recipe
from ._region import Region
from ._runtime import cuda_driver
from ._runtime.base import Runtime
from ._timeline import GRACE, RING, Timeline
from ._trace import Tracer
from ._work import finish_all

_DECLINED = -1  # results of src/glue/launch.c
_CUDA_FAILED = 1000
_LOG_MASK, _RING_MASK = LOG - 1, RING - 1


class Session(Ledger):
    def __init__(self, engine: Engine, runtime: Runtime, home: Timeline) -> None:
        super().__init__(engine)
        self.runtime, self.home = runtime, home
        self.rank, self.size = engine.rank, engine.size
        self.configure(check=False, deterministic=False)  # until the ranks have compared settings
        self._on_cpu = not runtime.is_gpu
        self.tracer: Tracer | None = None
        self.closed = self.forked = False
        self.line: Timeline | None = None  # where its latest call went
        self.lane = object()  # stands for this communicator on that stream; see Block.readable
        self.captured: dict[object, object] = {}  # buffers that a CUDA graph may use at any time
        self.registered: dict[object, object] = {}
        _state.residents[self] = None

    def configure(self, *, check: bool, deterministic: bool) -> None:
        can = self.engine.capabilities
        self.cookbook = Cookbook(can, self.rank, self.size, check=check)
        self.deterministic = deterministic
        # An engine that compares calls by itself is simply given the shapes too.
        self.exchanges_checks = check and not can.compares_calls

    def ensure_open(self, name: str) -> None:
        if self.forked:
            raise Error(
                f"{name}: this communicator belongs to the process that this one was forked from; "
                "use it there, or start workers with multiprocessing's 'spawn' method"
            )
        if self.closed:
            raise ValueError(
                f"{name} on rank {self.rank}: the communicator is closed; make a new one with init"
            ) from self.error

    def ensure_ready(self, name: str) -> None:
        self.ensure_open(name)
        if self.error is not None:
            error = self.failure()
            error.add_note(f"{name} was not started: a communicator that has failed stays failed.")
            raise error

    def move_to(self, line: Timeline) -> None:
        """A communicator runs its calls in order, so a new stream first waits for the old one."""
        self.forget_old_streams()
        before = self.line
        if before is not None:
            before.watched[self] = self.issued
            _, last, ticket = self.log[self.issued & _LOG_MASK]
            if last is not None:
                line.after(last, ticket)
        line.watched[self] = math.inf
        self.line, self.lane = line, object()

    def idle(self, line: Timeline) -> bool:
        """Whether a call could run on this thread without overtaking anything."""
        if self.good != self.issued:
            self.poll()
        return self.good == self.issued and line.done(line.issued)

    # The hot paths. Each repeats a call, or returns False and leaves it to the executor.

    def inline_repeater(self, recipe: Recipe) -> Callable[[object, object], bool]:
        """For host buffers, on the caller's thread. The function itself is in src/glue/inline.c."""
        books = self, self.lock.acquire, self.lock.release, self.log, self.home, recipe.entry
        return _glue.make_inline(*books, recipe.repeat, self._inline_failed)

    def _inline_failed(self, what: BaseException | int) -> NoReturn:
        try:
            if isinstance(what, BaseException):
                raise what
            _glue.raise_interruption()
            raise Error(f"the engine failed with code {what}")
        except BaseException as error:
            self.break_off(error)

    def repeat_on(
        self, recipe: Recipe, x: Region | None, out: Region | None, line: Timeline
    ) -> bool:
        """Device buffers, on a stream that is not being captured."""
        with self.lock:
            if not self.ready or (self._on_cpu and self.inside_a_call()):
                return False
            if self.line is not line:
                self.move_to(line)
            lane = self.lane
            source = target = 0
            if x is not None:
                read, source = x._block, x._address
                if read.readable is not lane and not self._admit(read, line, writing=False):
                    return False
            if out is not None:
                written, target = out._block, out._address
                if written.writable is not lane and not self._admit(written, line, writing=True):
                    return False
            if line.issued >= line.limit:
                line.make_room()
            with line.lock:
                ticket, sequence = line.issued, self.issued + 1
                if ticket >= line.limit or not self.ready:
                    return False
                try:
                    code = recipe.repeat.on_stream(  # type: ignore[union-attr]
                        source, target, line.handle, line.events[ticket & _RING_MASK], sequence
                    )
                    if code:
                        if code == _DECLINED:
                            return False
                        raise self._launch_error(recipe, code)
                    line.issued = ticket = ticket + 1
                    self.log[sequence & _LOG_MASK] = (recipe.signature, line, ticket)
                    self.issued = sequence
                    if x is not None:
                        read.uses[line] = ticket
                        if read.readable is not lane:  # another thread came in between
                            read.readable = read.writable = None
                    if out is not None:
                        written.uses[line] = written.writes[line] = ticket
                        written.sources[self] = sequence
                        if written.writable is not lane:
                            written.readable = written.writable = None
                    return True
                except BaseException as error:  # it may or may not have been launched
                    self.log[sequence & _LOG_MASK] = recipe.entry
                    self.issued = sequence
                    _state.leaked.append((x, out))
                    if out is not None:
                        written.sources[self] = sequence
                    self.break_off(error)

    def _admit(self, block: Block, line: Timeline, *, writing: bool) -> bool:
        """Order `line` after the block's work, so that repeats on this lane need not look again."""
        if block.followed or block.lent or block.damage:
            return False
        if block.sources and any(
            source is not self for source in block.provenance(block.address, block.address)
        ):
            return False
        if block.damage:
            return False
        block.admit(line, self.lane, writing=writing)
        return True

    def _launch_error(self, recipe: Recipe, code: int) -> Error:
        if code >= _CUDA_FAILED:
            return cuda_driver.error_for("cuEventRecord", code - _CUDA_FAILED)
        native = recipe.bare_call
        return self.engine.error_for(native.function if native else "", code)

    # Failing

    def give_up(self, error: BaseException) -> None:
        """Fail, because a call cannot be finished and the other ranks would be out of step."""
        if isinstance(error, Stalled):
            self.expire()
        elif isinstance(error, Error):
            with contextlib.suppress(Error):
                self.poll()  # the engine may know better what went wrong
            self.fail(copy.copy(error))
        else:
            self.fail(Error(f"it was interrupted by {error!r}."))

    def break_off(self, error: BaseException) -> NoReturn:
        self.give_up(error)
        if isinstance(error, Error | Stalled):
            raise self.failure() from None
        self.reported = True
        raise error

    @contextlib.contextmanager
    def quiet(self, name: str) -> Iterator[None]:
        """Wait for the calls in flight, and keep new ones out, for something that is not a call."""
        with self.lock:
            self.ensure_ready(name)
            self.drain()
            self.ensure_ready(name)
            try:
                yield
            except Stalled:
                text = f"timed out after {self.timeout:g} s, waiting for other ranks."
                self.fail(CommTimeoutError(text), call=name)
                raise self.failure() from None
            except (CommTimeoutError, KeyboardInterrupt) as error:
                self.give_up(error)
                self.reported = True
                raise

    def drain(self) -> None:
        """Wait until every call is over or has failed."""
        _, line, ticket = self.log[self.issued & _LOG_MASK]
        if line is not None and self.error is None:
            line.wait(ticket)
        self.poll()

    # Closing

    def close(self) -> None:
        """Finish the work in flight, free everything, and raise a failure that nobody has seen."""
        if self.closed or self.forked:
            return
        try:
            if not self.lock.acquire(timeout=min(self.timeout, threading.TIMEOUT_MAX)):
                self.expire()
            else:
                try:
                    self.drain()
                    if self.good != self.issued:  # a signal handler, called from within that call
                        self.fail(Error("it was closed while the call was in progress."))
                    self.closed, self.ready = True, False
                finally:
                    self.lock.release()
        except BaseException:
            self.abort()
            raise
        self._release()
        if self.error is not None and not self.reported:
            raise self.failure()

    def abort(self) -> None:
        """Stop the work in flight and free everything."""
        if self.closed or self.forked:
            return
        self.closed = self.engine.cancelled = True
        with contextlib.suppress(Error):
            self.poll()
        self.fail(Error("it was aborted."))
        self.reported = True
        self._release()

    def _release(self) -> None:
        if _state.residents.pop(self, True):  # another thread was faster
            return
        self.closed, self.acknowledged, self.ready = True, True, False
        clean = self.error is None
        # The handle is not freed under a thread that is still inside the library. That can be this
        # very thread, if a signal handler has called us.
        nested = self.lock._is_owned()  # type: ignore[attr-defined]
        if not nested and self.lock.acquire(timeout=GRACE):
            self.lock.release()  # nobody launches from now on, and a halt may be waiting for it
            self.engine.close(clean=clean)
        else:
            self.engine.cancelled = True
            _state.leaked.append(self.engine)
        _, line, ticket = self.log[self.issued & _LOG_MASK]
        if line is not None and not line.done(ticket, 0.25):
            _state.leaked.append((self.captured, self.registered))
        finish_all()
        if self.tracer is not None:
            self.tracer.flush()
        if self.line is not None:
            self.line.watched[self] = self.issued
            self.line.dependencies()  # drops this communicator, if it has drained
        self.captured, self.registered, self.line = {}, {}, None
        if clean and not _state.residents:
            pool_of(self.runtime).trim()
        else:
            pool_of(self.runtime).sweep()

    def leave(self, *, crashed: bool) -> None:
        free = self.lock.acquire(blocking=False)  # a daemon thread may be in the middle of a call
        if free:
            self.lock.release()
        if free and not crashed:
            self.close()
        else:
            self.abort()

    def disown(self) -> None:
        self.forked, self.ready = True, False
        self.lock = threading.RLock()
