"""NVIDIA's NCCL.

Communicators are blocking unless configured otherwise, because a non-blocking one starts a thread
for every launch. So whatever can stall inside NCCL runs on a worker while the caller polls: init,
split, teardown, and the launches that connections.py knows to be at risk, such as the first of each
kind. Other repeats run inline.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from .. import _glue, _process, nccl
from .._devices import cuda_driver
from .._devices.cuda import CudaRuntime
from .._errors import CommTimeoutError, Error, NcclError, PeerLostError
from .._plans.dtypes import FLOATS, FP8, Type
from .._plans.ops import Op
from .._plans.steps import Capabilities
from .._stopwatch import poll_until
from . import gpus
from .base import SHARED_FAILURE, Engine, Report, Stalled
from .captures import Captures, notice_ends
from .connections import Connections
from .library import LibraryEngine
from .worker import Job, Worker

ABORT_SECONDS = 5.0
CLOSE_SECONDS = 1.0  # NCCL waits for the other ranks to close, and then goes on in the background
# How long after a close an exit waits for that. Over a network NCCL may still be sending.
EXIT_SECONDS, EXIT_SECONDS_WITH_NETWORK = 3.0, 30.0


def capabilities(version: int, compute_capability: int) -> Capabilities:
    """What this NCCL does by itself on GPUs of which the oldest has this compute capability."""
    types = {code for code in Type if code <= Type.BFLOAT16}
    if version >= 22400 and compute_capability >= 90:
        types |= FP8
    pairs = {(code, op) for code in types for op in (Op.SUM, Op.PROD, Op.MAX, Op.MIN)}
    pairs |= {(code, Op.AVG) for code in types & FLOATS}
    return Capabilities(
        frozenset(pairs), premultiplies=True, takes_keys=True, personal_collectives=version >= 22803
    )


class _Family:
    """Communicators that share resources. NCCL gives them one abort flag, and no error with it."""

    halted = shared = False


class NcclEngine(LibraryEngine):
    backend = "nccl"
    runtime: CudaRuntime

    def __init__(self, runtime: CudaRuntime, rank: int, size: int, timeout: float) -> None:
        super().__init__(nccl.load(), runtime, rank, size, timeout)
        self.capabilities = capabilities(self.library.version, 0)  # until the ranks have compared
        self._config: Mapping[str, object] = {}
        self._family = _Family()
        self._starter: int | None = None  # the thread that is inside `_alone`
        self._worker = Worker()
        self._slot = nccl.ncclComm_t()  # a non-blocking split writes the handle here later
        gpu = cuda_driver.describe(runtime.index)["compute_capability"]
        self._connections = Connections(self.library.version, gpu, size)
        self.connected, self.brackets = self._connections.tasks, self._connections.brackets
        self._captures = Captures(runtime, self._connections.graph_has_ended)
        self._order: gpus.LaunchOrder
        self.spans_machines = False  # until the ranks have compared
        self._running_on = self._worker  # of its latest launch, which may be another engine's

    # Making communicators

    @staticmethod
    def join(
        engines: Sequence[NcclEngine],
        unique_id: bytes,
        config: Mapping[str, object],
        name: str = "init",
        check: Callable[[], None] | None = None,
    ) -> None:
        """Initialize these ranks, which one thread drives. `check` may raise to give up."""
        first = engines[0]
        library, identifier = first.library, nccl.ncclUniqueId.from_buffer_copy(unique_id)
        config = dict(config)
        order = gpus.choose_order(library.version, config)

        def job() -> None:
            settings, result = library.config(**config), 0
            if len(engines) > 1:
                library.ncclGroupStart()
            try:
                for engine in engines:
                    with engine.runtime:
                        result = library.ncclCommInitRankConfig(
                            ctypes.byref(engine._slot),
                            engine.size,
                            identifier,
                            engine.rank,
                            ctypes.byref(settings),
                        )
            finally:
                if len(engines) > 1:
                    result = library.ncclGroupEnd()
            for engine in engines:
                engine.blocking = result != nccl.ncclInProgress and not _asks_non_blocking(config)
                engine.comm, engine._config = engine._slot.value or 0, config
                engine.troubled = not engine.blocking
            for engine in engines:
                engine._settle(first._worker)

        first._create(name, job, engines, check)
        for engine in engines:
            engine._join_order(order)

    def _join_order(self, order: gpus.Order) -> None:
        self._order = gpus.LaunchOrder(self, self.runtime, order, self._captures)

    def _create(
        self,
        name: str,
        job: Callable[[], None],
        made: Sequence[NcclEngine],
        check: Callable[[], None] | None,
    ) -> None:
        try:
            self._worker.run(job, self.timeout, check)
        except BaseException as error:
            for engine in made:  # behind the job, in case it ever returns
                self._worker.submit(engine._abort)
            for engine in made:
                engine._worker.stop()
            # Ranks of different releases misread each other before NCCL can compare versions.
            release = nccl.version_text(self.library.version)
            advice = f"All ranks must run the same release of NCCL, and this one has {release}. "
            advice *= name == "init" and self.size > len(made)
            if isinstance(error, Stalled):
                raise CommTimeoutError(
                    f"{name} on rank {self.rank}: NCCL was still waiting for other ranks after "
                    f"{self.timeout:g} s. {advice}To see where it stopped, run with "
                    "NCCL_DEBUG=INFO and read that with `pynccl log`."
                ) from None
            if advice and isinstance(error, NcclError | PeerLostError) and _may_be_a_peer(error):
                error.args = (f"{error}\n{advice.strip()}",)
            raise

    def _derive(self, name: str, rank: int, size: int, call: Callable[[object], int]) -> NcclEngine:
        child = NcclEngine(self.runtime, rank, size, self.timeout)
        child.blocking, child._config = self.blocking, self._config
        child.troubled = not child.blocking

        def job() -> None:
            with self._alone():
                call(ctypes.byref(child._slot))
            self._settle(self._worker)
            poll_until(lambda: child._slot.value or not size or self._worker.cancelled)
            child.comm = child._slot.value or 0
            child._settle(self._worker)

        self._create(name, job, [child], self.stop_if_cancelled)
        if size:
            child._join_order(self._order.rule)
        return child

    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        key = members.index(self.rank) if members else 0
        code = nccl.NCCL_SPLIT_NOCOLOR if color is None else color
        child = self._derive(
            "split",
            key,
            len(members),
            lambda slot: self.library.ncclCommSplit(self.comm, code, key, slot, None),
        )
        if color is None:
            child._worker.stop()
            return None
        if self._shares("splitShare", "NCCL_COMM_SPLIT_SHARE_RESOURCES"):
            self._adopt(child)
        return child

    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        """NCCL's own shrink, for ranks that have no other way to meet."""
        version, obstacle = nccl.version_text(self.library.version), ""
        if not self.library.has("ncclCommShrink"):
            obstacle = f"it needs NCCL 2.27 or later, and this is {version}"
        elif failed and not self.library.has("ncclCommRevoke"):
            obstacle = f"after a failure it needs NCCL 2.28.7 or later, and this is {version}"
        elif failed and self._captures.alive():
            obstacle = "it was aborted, because a CUDA graph still held its calls when it failed"
        elif self._worker.stuck:
            obstacle = "a thread is stuck inside NCCL"
        elif not self.comm or self.async_error():
            obstacle = "NCCL cannot use the communicator again after this failure"
        if obstacle:
            raise Error(
                f"shrink on rank {self.rank}: the remaining ranks are on several machines, where "
                f"NCCL has to do it, but {obstacle}; close it, and call init again on those ranks"
            )
        ranks = (ctypes.c_int * len(exclude))(*exclude)
        flags = nccl.NCCL_SHRINK_ABORT if failed else nccl.NCCL_SHRINK_DEFAULT
        child = self._derive(
            "shrink",
            self.rank - sum(rank < self.rank for rank in exclude),
            self.size - len(exclude),
            lambda slot: self.library.ncclCommShrink(
                self.comm, ranks, len(ranks), slot, None, flags
            ),
        )
        if not failed and self._shares("shrinkShare", "NCCL_COMM_SHRINK_SHARE_RESOURCES"):
            self._adopt(child)
        return child

    def _adopt(self, child: NcclEngine) -> None:
        child._family, self._family.shared = self._family, True
        child.troubled = self.troubled = True

    def _shares(self, field: str, variable: str) -> bool:
        return os.environ.get(variable, str(self._config.get(field, 0))) not in ("0", "False", "")

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other threads from asking for errors while this one starts something.

        On a non-blocking communicator `ncclCommGetAsyncError` also reaps the thread of the latest
        operation, without a lock, and would do so to one that is just being set up.
        """
        with self.handle_lock:
            self._starter = None if self.blocking else threading.get_ident()
        try:
            with self.runtime:
                yield
        finally:
            self._starter = None

    def _settle(self, worker: Worker) -> None:
        """Wait until a non-blocking communicator has finished what it was asked to do."""
        pause = 0.0
        while not self.blocking and (result := self.async_error()):
            if result != nccl.ncclInProgress:
                raise self.error_for("an NCCL call", result)
            if worker.cancelled:
                raise Stalled
            time.sleep(pause)
            pause = min(pause + 2e-5, 1e-3)

    # Launching

    def run(self, tasks: tuple[_glue.Task, ...], check: Callable[[], object]) -> None:
        notice_ends()
        launches = [
            (engine, task, engine._connections.profile(task))
            for task in tasks
            if isinstance(engine := task.comm.engine, NcclEngine)
        ]
        may_block = False
        for engine, task, profile in launches:
            engine._connections.make_room(task, profile)
            engine._order.enter(task)
            may_block |= not engine.blocking or engine._connections.may_block(task, profile)
            may_block |= task.comm.exchanges_checks  # what connects depends on how the peers group
            # In a launch of several, another communicator's ranks may be waiting for its part.
            if engine.blocking and len(tasks) == 1 and not task.capturing and not profile.placement:
                task.awaits_sums = engine._connections.may_connect(task, profile)
        gpus.await_frees(self.timeout, check)
        if may_block:
            self._run_on_worker(tasks, [engine for engine, _, _ in launches], check)
        else:
            _glue.run(tasks)
        for engine, task, profile in launches:
            engine._connections.count_launch(profile)
            if engine.blocking and engine._connections.add(task, profile):
                engine._order.allow_repeats(task)

    def _run_on_worker(
        self, tasks: tuple[_glue.Task, ...], engines: list[NcclEngine], check: Callable[[], object]
    ) -> None:
        def job() -> None:
            with contextlib.ExitStack() as guards:
                for engine in engines:
                    if not engine.blocking:
                        engine._running_on = self._worker
                        guards.enter_context(engine._alone())
                _glue.run(tasks)

        try:
            self._worker.run(job, min(engine.timeout for engine in engines), check)
        except BaseException:
            for engine in engines:  # their teardown must also wait for this job
                if engine is not self:
                    engine._worker.wait_for(self._worker)
            raise

    def forget_connections(self) -> None:
        self._connections.clear()

    def settle(self) -> None:
        self._settle(self._running_on)

    def held_by_graph(self, stream: int) -> dict[object, object]:
        """What is put in here lives as long as the graph that the stream is capturing."""
        return self._captures.held_by(stream)

    # Memory

    def _call_on_worker(self, call: Callable[[], object]) -> None:
        def job() -> None:
            with self._alone():
                call()
            self._settle(self._worker)

        self._worker.run(job, self.timeout, self.stop_if_cancelled)

    def register(self, buffer: _glue.Buffer, *, symmetric: bool) -> Callable[[], None]:
        library, handle, token = self.library, ctypes.c_void_p(), object()
        add, remove, flags = (
            (
                library.ncclCommWindowRegister,
                library.ncclCommWindowDeregister,
                (nccl.NCCL_WIN_COLL_SYMMETRIC,),
            )
            if symmetric
            else (library.ncclCommRegister, library.ncclCommDeregister, ())
        )
        connections, span = self._connections, (buffer.address, buffer.nbytes)

        def undo() -> None:
            self._call_on_worker(lambda: handle.value and remove(self.comm, handle.value))
            connections.registered.pop(token, None)
            connections.clear()

        connections.registered[token] = buffer  # it stays if the wait for NCCL is given up
        connections.clear()  # NCCL may now choose other algorithms, and connect for them
        try:
            self._call_on_worker(lambda: add(self.comm, *span, ctypes.byref(handle), *flags))
        except NcclError:
            del connections.registered[token]
            raise
        return undo

    def check_suspendable(self) -> None:
        if self._family.shared:
            raise ValueError(
                "NCCL cannot suspend communicators that share their resources; make them without "
                "splitShare and shrinkShare"
            )

    def suspend(self) -> None:
        suspend = self.library.ncclCommSuspend
        self._call_on_worker(lambda: suspend(self.comm, nccl.NCCL_SUSPEND_MEM))

    def resume(self) -> None:
        self._call_on_worker(lambda: self.library.ncclCommResume(self.comm))

    # Failing and closing

    def error_for(self, function: str, code: int) -> Error:
        error = self.library.error(function, code)
        if code == nccl.ncclRemoteError:
            return PeerLostError(f"a rank was lost, and NCCL does not say which. {error}")
        return error

    def failure(self) -> Report | None:
        if self._family.halted:
            return Report(Error(SHARED_FAILURE), None)
        with self.handle_lock:
            # The starter itself asks between NCCL's calls, while a long launch waits for its peers.
            may_ask = self._starter in (None, threading.get_ident())
            code = self.async_error() if may_ask else nccl.ncclInProgress
        if code in (nccl.ncclSuccess, nccl.ncclInProgress):
            return None
        return Report(self.error_for("NCCL's work in the background", code), None)

    def awaited(self) -> str:
        return (
            "NCCL does not say who is missing: a rank may have died, be slow, or have made another "
            "call."
        )

    def _abort(self) -> None:
        if handle := self.take_handle():
            with self.runtime:
                self.library.ncclCommAbort(handle)

    def halt(self, is_safe: Callable[[], bool]) -> None:
        def job() -> None:
            poll_until(is_safe)
            # Revoking keeps the handle, which shrink needs. But it waits for a launch in progress,
            # and NCCL never forgets an error that the network has reported. An abort that follows
            # it would not wait for CUDA graphs, and destroying one would then crash.
            revocable = self.library.has("ncclCommRevoke") and not self._captures.alive()
            if revocable and self.comm and not self.async_error():
                with contextlib.suppress(Error):
                    with self._alone():
                        self.library.ncclCommRevoke(self.comm, 0)
                    self._settle(self._worker)
                    return
            self._abort()

        self._family.halted = True
        self._worker.submit(job)

    def is_halted_with(self, other: Engine) -> bool:
        return isinstance(other, NcclEngine) and other._family is self._family

    def is_stuck(self) -> bool:
        return self._worker.stuck

    def has_graphs(self) -> bool:
        return self._captures.alive()

    def results_of_graphs(self) -> list[_glue.Buffer]:
        return self._captures.results()

    def await_halt(self) -> None:
        """Give a halt the time to get the kernels off the GPU."""
        if not (self._worker.stuck or self._captures.alive()):
            with contextlib.suppress(Stalled):
                self._worker.run(lambda: None, min(self.timeout, ABORT_SECONDS))

    def _destroy(self) -> None:
        try:
            if not self.blocking:
                with self._alone():
                    self.library.ncclCommFinalize(self.comm)
                self._settle(self._worker)
            if not self.async_error():  # Destroy would refuse, and free nothing
                with self.runtime:
                    self.library.ncclCommDestroy(self.take_handle())
        finally:
            if self.comm:
                self._family.halted = True
                self._abort()

    def _free(self, *, clean: bool) -> None:
        """The worker's last job. It keeps what NCCL and the graphs may use until they are done."""
        try:
            if not clean:
                self._abort()
            # Outside NCCL, so that the process can exit meanwhile.
            poll_until(lambda: not self._captures.alive(), longest_pause=0.02)
            if clean:
                self._destroy()
        finally:
            self._connections.release_memory()

    def close(self, *, clean: bool) -> None:
        self._order.leave()
        self._family.halted |= not clean
        stuck, began = self._worker.stuck, time.monotonic()
        job = self._worker.submit(lambda: self._free(clean=clean and not stuck))
        try:
            if stuck or self._captures.alive():
                return
            seconds = min(self.timeout, CLOSE_SECONDS if clean else ABORT_SECONDS)
            if not (clean or job.wait(min(seconds, CLOSE_SECONDS))) and self._order.is_gpu_busy():
                self._warn(
                    "NCCL frees the communicator only once its GPU is idle, and another "
                    "communicator has calls in flight there. It will be freed when those have "
                    "ended, or that one is aborted too."
                )
                return
            if job.wait(began + seconds - time.monotonic()):
                if job.error is not None:  # no result depends on it; it must not hide why we close
                    self._warn(f"NCCL could not free the communicator. {job.error}")
            elif not clean:
                self._warn(
                    f"NCCL had not freed the communicator after {seconds:g} s, so it was left "
                    "behind. NCCL may be waiting for the other ranks of this machine to stop."
                )
        finally:
            if clean and not job.finished:
                _process.before_exit(lambda: self._linger(job, began))
            self._worker.stop()

    def _warn(self, text: str) -> None:
        warnings.warn(f"rank {self.rank}: {text}", RuntimeWarning, stacklevel=3)

    def _linger(self, job: Job, closed_at: float) -> None:
        # With NCCL_HOSTID, ranks of one machine talk over the network too.
        network = self.spans_machines or "NCCL_HOSTID" in os.environ
        seconds = min(self.timeout, EXIT_SECONDS_WITH_NETWORK if network else EXIT_SECONDS)
        if not self._captures.alive():
            job.wait(closed_at + seconds - time.monotonic())


def _may_be_a_peer(error: NcclError | PeerLostError) -> bool:
    """Whether another rank may have caused it, rather than this one's arguments or GPU."""
    own = nccl.ncclInvalidArgument, nccl.ncclUnhandledCudaError
    return isinstance(error, PeerLostError) or error.code not in own


def _asks_non_blocking(config: Mapping[str, object]) -> bool:
    """A quick init may already be over when it returns, so its result does not always tell."""
    variable = os.environ.get("NCCL_COMM_BLOCKING")
    return variable == "0" if variable in ("0", "1") else config.get("blocking") == 0
