"""NVIDIA's NCCL.

Communicators are blocking unless configured otherwise, because a non-blocking one starts a thread
for every launch. So whatever can stall inside NCCL runs on a worker while the caller polls: init,
split, teardown, and the first launch of each kind, which connects. Repeats run inline.
"""

from __future__ import annotations

import ctypes
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from .. import nccl
from .._dtypes import FLOATS, FP8, Type
from .._errors import CommTimeoutError, Error, PeerLostError
from .._glue import Launch
from .._ops import Op
from .._plan import Capabilities, Native
from .._runtime.cuda import CudaRuntime
from .base import Batch, Engine, Failure, Operation, Stalled
from .library import LibraryEngine
from .worker import Worker

TEARDOWN_SECONDS = 30.0  # all work is over by then, so giving up loses nothing
ABORT_SECONDS = 5.0
_MOST_REMEMBERED = 4096


def capabilities(version: int, compute_capability: int) -> Capabilities:
    """What this NCCL does by itself on GPUs of which the oldest has this compute capability."""
    types = {code for code in Type if code <= Type.BFLOAT16}
    if version >= 22400 and compute_capability >= 90:
        types |= FP8
    pairs = {(code, op) for code in types for op in (Op.SUM, Op.PROD, Op.MAX, Op.MIN)}
    pairs |= {(code, Op.AVG) for code in types & FLOATS}
    return Capabilities(frozenset(pairs), premultiplies=True, personal_collectives=version >= 22803)


class NcclEngine(LibraryEngine):
    backend = "nccl"
    runtime: CudaRuntime

    def __init__(self, runtime: CudaRuntime, rank: int, size: int, timeout: float) -> None:
        super().__init__(nccl.load(), runtime, rank, size, timeout)
        self.capabilities = capabilities(self.library.version, 0)  # until the ranks have compared
        self.blocking = True
        self._worker = Worker()
        self._slot = nccl.ncclComm_t()  # a non-blocking split writes the handle here later
        self._launched: set[object] = set()
        self._premultipliers: list[ctypes.c_int] = []

    # Making communicators

    @staticmethod
    def join(engines: Sequence[NcclEngine], unique_id: bytes, config: Mapping[str, object]) -> None:
        """Initialize these ranks, which one thread drives."""
        first = engines[0]
        library, identifier = first.library, nccl.ncclUniqueId.from_buffer_copy(unique_id)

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
                engine.blocking = result != nccl.ncclInProgress and config.get("blocking") != 0
                engine.port.comm = engine._slot.value
            for engine in engines:
                engine._settle(first._worker)

        first._create("init", job, engines)

    def _create(self, name: str, job: Callable[[], None], made: Sequence[NcclEngine]) -> None:
        try:
            self._worker.run(job, self.timeout)
        except BaseException as error:
            for engine in made:  # behind the job, in case it ever returns
                self._worker.submit(engine._abort)
            for engine in made:
                engine._worker.stop()
            if isinstance(error, Stalled):
                raise CommTimeoutError(
                    f"{name} on rank {self.rank}: NCCL was still waiting for other ranks after "
                    f"{self.timeout:g} s; run with NCCL_DEBUG=INFO and read it with `pynccl log`"
                ) from None
            raise

    def _derive(self, name: str, rank: int, size: int, call: Callable[[object], int]) -> NcclEngine:
        child = NcclEngine(self.runtime, rank, size, self.timeout)
        child.blocking = self.blocking

        def job() -> None:
            with self.runtime:
                call(ctypes.byref(child._slot))
                self._settle(self._worker)
                while not child._slot.value and size and not self._worker.cancelled:
                    time.sleep(1e-4)
                child.port.comm = child._slot.value
                child._settle(self._worker)

        self._create(name, job, [child])
        return child

    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        key = members.index(self.rank) if members else 0
        code = nccl.NCCL_SPLIT_NOCOLOR if color is None else color
        child = self._derive(
            "split",
            key,
            len(members),
            lambda slot: self.library.ncclCommSplit(self.port.comm, code, key, slot, None),
        )
        if color is not None:
            return child
        child._worker.stop()
        return None

    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        function = self.library.ncclCommShrink  # says which version it needs
        if self._worker.stuck:
            raise Error(
                f"shrink on rank {self.rank}: a thread is stuck inside NCCL, so the communicator "
                "cannot be touched; to recover from any stall, init with config={'blocking': 0}"
            )
        if failed and not self.library.has("ncclCommRevoke"):
            raise Error(
                f"shrink on rank {self.rank}: after a failure it needs NCCL 2.28.7 or later, and "
                f"this is {nccl.version_text(self.library.version)}; upgrade, or call init again"
            )
        ranks = (ctypes.c_int * len(exclude))(*exclude)
        flags = nccl.NCCL_SHRINK_ABORT if failed else nccl.NCCL_SHRINK_DEFAULT
        return self._derive(
            "shrink",
            self.rank - sum(rank < self.rank for rank in exclude),
            self.size - len(exclude),
            lambda slot: function(self.port.comm, ranks, len(ranks), slot, None, flags),
        )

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

    def issue(self, operation: Operation, stream: int) -> int:
        native = operation.native
        with self.runtime:
            if native.scale is None:
                return self.call(operation, stream, native.op)
            op, scalar = ctypes.c_int(), np.array(native.scale).astype(native.type.dtype).tobytes()
            self.library.ncclRedOpCreatePreMulSum(
                ctypes.byref(op), scalar, native.type, nccl.ncclScalarHostImmediate, self.port.comm
            )
            self._premultipliers.append(op)
            return self.call(operation, stream, op.value)

    def launch(self, batches: Sequence[Batch], check: Callable[[], None]) -> None:
        engines = [batch.engine for batch in batches if isinstance(batch.engine, NcclEngine)]

        def job() -> None:
            with self.runtime:
                self.issue_all(batches)
            for engine in engines:
                engine._settle(self._worker)
                while engine._premultipliers:
                    self.library.ncclRedOpDestroy(
                        engine._premultipliers.pop().value, engine.port.comm
                    )

        kinds = [
            tuple(_kind(operation.native) for operation in batch.operations) for batch in batches
        ]
        if all(e.blocking and kind in e._launched for e, kind in zip(engines, kinds, strict=True)):
            job()
            return
        try:
            self._worker.run(job, min(engine.timeout for engine in engines), check)
        except BaseException:
            for engine in engines[1:]:  # their teardown must also wait for this job
                engine._worker.wait_for(self._worker)
            raise
        for engine, kind in zip(engines, kinds, strict=True):
            if len(engine._launched) >= _MOST_REMEMBERED:
                engine._launched.clear()
            engine._launched.add(kind)

    def repeater(self, native: Native, label: bytes, *layout: int) -> Launch | None:
        connected = self.blocking and (_kind(native),) in self._launched
        return super().repeater(native, label, *layout) if connected else None

    def register(self, address: int, nbytes: int, *, symmetric: bool) -> Callable[[], None]:
        library, handle = self.library, ctypes.c_void_p()
        add, remove, flags = (
            (
                library.ncclCommWindowRegister,
                library.ncclCommWindowDeregister,
                (nccl.NCCL_WIN_COLL_SYMMETRIC,),
            )
            if symmetric
            else (library.ncclCommRegister, library.ncclCommDeregister, ())
        )

        def run(call: Callable[[], object]) -> None:
            def job() -> None:
                with self.runtime:
                    call()
                self._settle(self._worker)

            self._launched.clear()  # NCCL may now choose other algorithms, and connect for them
            self._worker.run(job, self.timeout)

        run(lambda: add(self.port.comm, address, nbytes, ctypes.byref(handle), *flags))
        return lambda: run(lambda: handle.value and remove(self.port.comm, handle.value))

    # Failing and closing

    def error_for(self, function: str, code: int) -> Error:
        error = self.library.error(function, code)
        if code == nccl.ncclRemoteError:
            return PeerLostError(f"a rank was lost, and NCCL does not say which. {error}")
        return error

    def failure(self) -> Failure | None:
        code = self.async_error()
        if code in (nccl.ncclSuccess, nccl.ncclInProgress):
            return None
        return Failure(self.error_for("NCCL's work in the background", code), None)

    def awaited(self) -> str:
        return (
            "NCCL does not say who is missing: a rank may have died, be slow, or have made another "
            "call. init(check=True) finds calls that differ."
        )

    def _abort(self) -> None:
        if handle := self.take_handle():
            with self.runtime:
                self.library.ncclCommAbort(handle)

    def halt(self, gate: AbstractContextManager[object]) -> None:
        def job() -> None:
            with gate:
                pass
            # Revoking keeps the handle, which shrink needs, but it waits for a launch in progress.
            if not self.library.has("ncclCommRevoke") or self.async_error() == nccl.ncclInProgress:
                self._abort()
            elif self.port.comm:
                with self.runtime:
                    self.library.ncclCommRevoke(self.port.comm, 0)
                self._settle(self._worker)

        self._worker.submit(job)

    def close(self, *, clean: bool) -> None:
        def destroy() -> None:
            with self.runtime:
                if not self.blocking:
                    self.library.ncclCommFinalize(self.port.comm)
                    self._settle(self._worker)
                self.library.ncclCommDestroy(self.take_handle())

        seconds = min(self.timeout, TEARDOWN_SECONDS if clean else ABORT_SECONDS)
        try:
            if self._worker.stuck:
                self._worker.submit(self._abort)
            else:
                self._worker.run(destroy if clean else self._abort, seconds)
        except Stalled:
            self._worker.submit(self._abort)
            warnings.warn(
                f"rank {self.rank}: NCCL had not freed the communicator after {seconds:g} s, so it "
                "was left behind. NCCL waits for the other ranks to close, and for CUDA graphs "
                "that use the communicator to be destroyed.",
                RuntimeWarning,
                stacklevel=2,
            )
        finally:
            self._worker.stop()


def _kind(native: Native) -> object:
    """Calls of one kind use the same connections. NCCL picks algorithms by all of these."""
    if native.op is None and native.function in ("ncclSend", "ncclRecv"):
        return native.function, native.peer, (native.elements * native.type.size).bit_length()
    return (
        native.function,
        native.elements,
        native.type,
        native.op,
        native.peer,
        native.scale is None,
    )
