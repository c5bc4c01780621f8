"""What the communicators of one process must agree on, because they share its GPUs.

An NCCL kernel holds its part of the GPU until the other ranks' kernels have run. That can deadlock
in two ways. Two communicators' kernels may start in different orders on two GPUs, neither of which
has room for both. And a free waits for every GPU, also for a kernel that waits for the very thread
that is freeing.
"""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from .. import _glue
from .._devices import cuda_driver
from .._devices.base import Runtime
from .._stopwatch import Stopwatch
from .base import Engine, Stalled
from .captures import Captures

_MOST_REMEMBERED = 4096


class Order(enum.Enum):
    """How a communicator's kernels are ordered with those of others on its GPU."""

    NONE = enum.auto()
    IMPLICIT = enum.auto()  # NCCL starts them as they were launched, and they can overlap
    SERIAL = enum.auto()  # pynccl makes each collective wait for the end of the one before


def choose_order(version: int, config: dict[str, object]) -> Order:
    """Also puts into `config` what NCCL has to know."""
    variable = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT")
    asked = int(variable) if variable in ("0", "1") else config.get("launchOrderImplicit")
    if asked is None:
        # Ranks that share a GPU in one process must run together, whichever was launched first.
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
            return Order.NONE
        # Before 2.31 there is only the variable, which would also hold for other libraries'
        # communicators, and is not read again. Before CUDA 12.3 it would serialize all threads.
        if version < 23100 or (cuda_driver.driver_version() or 0) < 12030:
            return Order.SERIAL
        config["launchOrderImplicit"] = 1
    elif not asked:
        return Order.NONE
    elif version < 22600:
        return Order.SERIAL
    # NCCL would fail a launch that overlaps another thread's. `enter` below makes that harmless.
    os.environ.setdefault("NCCL_LAUNCH_RACE_FATAL", "0")
    return Order.IMPLICIT


class Launcher(threading.Thread):
    """Makes deferred launches for the thread that starts it, in order, and then ends."""

    def __init__(self, number: int) -> None:
        super().__init__(name="pynccl-worker-for-launches", daemon=True)
        self.owner, self._number = threading.current_thread(), number

    def run(self) -> None:
        while _glue.resume(self._number):
            pass


def _launching_thread() -> threading.Thread:
    thread = threading.current_thread()
    return thread.owner if isinstance(thread, Launcher) else thread


class LaunchOrder:
    """One communicator's part in the order of the launches on its GPU."""

    def __init__(self, engine: Engine, runtime: Runtime, order: Order, captures: Captures) -> None:
        self.engine, self.runtime, self.captures = engine, runtime, captures
        self.rule = order if engine.size > 1 else Order.NONE  # one rank waits for nobody
        self.thread = threading.current_thread()  # the last to launch on it
        self.comm: Callable[[], _glue.CommState | None] = lambda: None
        self.unasked = False  # whether its repeats may skip `enter`
        self._transfers: set[int] = set()  # the kinds of task that only send and receive
        _orders[self] = None
        _ask_all_again()

    def leave(self) -> None:
        _orders.pop(self, None)

    def ask_again(self) -> None:
        self.unasked = False
        if self.engine.connected:
            self.engine.connected.clear()

    def enter(self, task: _glue.Task) -> None:
        """Order a launch after those of the other communicators."""
        thread, self.comm = _launching_thread(), weakref.ref(task.comm)
        changed, self.thread = thread is not self.thread, thread
        self.unasked, self.engine.stepwise = True, False
        if self.rule is Order.NONE or task.capturing:
            return
        # These are left out of the serial order, or a recv that is posted early would stop it all.
        transfer = all(call.plan.transfer for call in task.calls)
        if transfer:
            if len(self._transfers) >= _MOST_REMEMBERED:
                self._transfers = {each.kind for each in self._in_flight()} & self._transfers
                self.ask_again()
            self._transfers.add(task.kind)
        for other in list(_orders):
            if other is self or other.runtime is not self.runtime or other.rule is Order.NONE:
                continue
            if changed:
                self.ask_again()
                other.ask_again()
            if self.rule is other.rule is Order.IMPLICIT:
                # Threads reach NCCL in different orders on different ranks. So none may launch a
                # kernel that has to wait, since it would hold up those of the other threads.
                if other.is_another_threads():
                    self.unasked, self.engine.stepwise = False, True
            elif other.thread is thread and not transfer:
                other.ask_again()
                if (state := other.comm()) and state.inside:
                    self.unasked = False  # it is in the same group, so a repeat must follow it
                if (latest := other.latest_collective()) is not None:
                    task.queue.mark(latest)

    def latest_collective(self) -> _glue.Task | None:
        """Its last task with a collective in it, if that is in flight and has not failed."""
        state = self.comm()
        if state is None or state.failure is not None or state.last is None or state.last.done:
            return None
        if state.last.kind not in self._transfers:
            return state.last
        collectives = (task for task in self._in_flight() if task.kind not in self._transfers)
        return max(collectives, key=lambda task: task.serial, default=None)

    def _in_flight(self) -> list[_glue.Task]:
        state, queues = self.comm(), self.runtime.busy.copy()
        return [task for queue in queues for task in queue.tasks if task.comm is state]

    def is_gpu_busy(self) -> bool:
        """Whether another communicator has work in flight on its GPU."""
        self.runtime.poll()
        others = (
            each for each in list(_orders) if each is not self and each.runtime is self.runtime
        )
        return any(each._in_flight() for each in others)

    def is_another_threads(self) -> bool:
        return self.thread is not _launching_thread() and self.thread.is_alive()

    def allow_repeats(self, task: _glue.Task) -> None:
        """Let its kind skip `enter` from now on, if nothing speaks against that."""
        if self.unasked and self.engine.connected is not None:
            self.engine.connected.add(task.kind)
            if not self.unasked:  # another thread has just objected
                self.ask_again()


_orders: dict[LaunchOrder, None] = {}  # an ordered set
_freeing: dict[object, threading.Thread] = {}


def _ask_all_again() -> None:
    for each in list(_orders):
        each.ask_again()


def all_idle() -> bool:
    """Whether no GPU with a communicator has work of pynccl's, or is just being given some."""
    return all(
        not ((state := each.comm()) and state.inside) and each.runtime.poll()
        for each in list(_orders)
    )


def is_another_threads(runtime: Runtime) -> bool:
    return any(each.runtime is runtime and each.is_another_threads() for each in list(_orders))


def has_graphs_beside(runtime: Runtime) -> bool:
    """Whether another GPU of this process may be replaying calls, which pynccl would not see."""
    return any(each.runtime is not runtime and each.captures.alive() for each in list(_orders))


@contextlib.contextmanager
def launches_paused() -> Iterator[None]:
    """No other thread begins to launch on NCCL inside the block. Some may have begun before."""
    token = object()
    try:
        _freeing[token] = threading.current_thread()
        _ask_all_again()
        yield
    finally:
        _freeing.pop(token, None)


def await_frees(seconds: float, check: Callable[[], object]) -> None:
    """The other side of `launches_paused`."""
    if not _freeing:
        return
    stopwatch = Stopwatch()
    while set(_freeing.copy().values()) - {threading.current_thread()}:
        check()
        if stopwatch.read() > seconds:
            raise Stalled
        time.sleep(1e-4)


def _forget_all() -> None:
    _orders.clear()
    _freeing.clear()


os.register_at_fork(after_in_child=_forget_all)
