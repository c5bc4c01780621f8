"""`Communicator`: what it is, and how it is divided and ended. Its calls are in methods/."""

from __future__ import annotations

import contextlib
import ctypes
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn, Self, SupportsIndex, cast, overload

from .._devices.device import Device
from .._errors import Error
from .._glue import set_hooks
from .._plans.signature import Record
from .._streams.stream import Stream
from . import history, hooks, membership, prepared
from .compilers import keep_compilers_out
from .grid import BaseGrid
from .methods.movements import Movements
from .methods.pickled import Pickled
from .methods.reductions import Reductions
from .methods.rows import Rows
from .methods.transfers import Transfers
from .redistribute import prepare_redistribute
from .registration import Registration
from .state import CommState
from .suspension import suspended

set_hooks(hooks)


class Communicator(Reductions, Movements, Rows, Transfers, Pickled):
    """A set of ranks that call collectives together. `init`, `spawn` and `split` make one.

    All ranks must make the same collectives in the same order, with the same shape, dtype, op
    and root. A call runs on `stream=`, else on the thread's current stream, else on `self.stream`.

    With `Array`s a call returns at once. With NumPy arrays, lists or scalars it returns a NumPy
    result when that is there. With PyTorch's, JAX's or CuPy's arrays it returns one of those when
    it is there, or on a GPU at once if `stream=` is given. With `out=`, it returns `out`.
    """

    __module__ = "pynccl"

    def __init__(self, state: CommState) -> None:
        if not isinstance(state, CommState):
            raise TypeError("Communicator is not made directly; use pynccl.init()")
        self._state = state
        keep_compilers_out()

    @property
    def rank(self) -> int:
        """This process's number, from 0 to `size - 1`."""
        return self._state.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._state.size

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks on its machine."""
        return self._state.local_rank

    @property
    def local_size(self) -> int:
        """The number of ranks on this rank's machine."""
        machines = self._state.facts["host"].tolist()
        return int(machines.count(machines[self.rank]))

    @property
    def node(self) -> int:
        """This machine's number, counted from 0 in the order of the machines' lowest ranks."""
        machines = self._state.facts["host"].tolist()
        return list(dict.fromkeys(machines)).index(machines[self.rank])

    @property
    def name(self) -> str | None:
        """What `init` or `split` was given as `name`. A shrunk communicator keeps it."""
        return self._state.names.name

    @property
    def device(self) -> Device:
        """Where this rank's collectives run."""
        return Device(self._state.runtime.name)

    @property
    def backend(self) -> Literal["nccl", "host", "mpi"]:
        """ "nccl", "host" or "mpi"."""
        return cast(Literal["nccl", "host", "mpi"], self._state.engine.backend)

    @property
    def stream(self) -> Stream:
        """The stream that calls run on when no other is chosen."""
        return self._state.stream

    @property
    def handle(self) -> ctypes.c_void_p | None:
        """On "nccl", the `ncclComm_t`, for calls through `pynccl.nccl`. Otherwise None.

        pynccl still owns it, so it is good only until the communicator fails or is closed.
        """
        state = self._state
        state.ensure_ready("handle")
        if self.backend != "nccl":
            return None
        state.await_deferred()  # so that the user's call comes after those already made
        return ctypes.c_void_p(state.engine.comm)

    def prepare(self, name: str, *args: Any, **options: Any) -> Callable[[], Any]:
        """Check the call `name(*args, **options)` once, and return a function that makes it.

        The function reads the same input and writes the same output each time, and returns what
        the call does. Preparing sends nothing, except that `redistribute` exchanges its slices.
        """
        if name not in prepared.PREPARABLE:
            raise ValueError(
                f"prepare: name is {name!r}; pass one of {', '.join(prepared.PREPARABLE)}"
            )
        if name == "redistribute":
            return prepare_redistribute(self._state, *args, **options)
        return prepared.prepare(getattr(self, name), args, options)

    def grid(self, shape: int | Sequence[int], *, periodic: bool | Sequence[bool] = False) -> Grid:
        """Lay the ranks out along axes, in row-major order. Every rank calls it. Blocks.

        Each -1 in `shape` is filled in, as evenly as can be. `periodic` is one bool, or one for
        each axis. Close the grid, or use it in a `with` block:

            with comm.grid((-1, -1), periodic=True) as grid:
                u = np.zeros((10, 10))
                grid.exchange(u)
        """
        return Grid(self._state, shape, periodic, self.split)

    @overload
    def split(
        self, color: SupportsIndex, key: SupportsIndex | None = None, *, name: str | None = None
    ) -> Communicator: ...
    @overload
    def split(
        self,
        color: SupportsIndex | None,
        key: SupportsIndex | None = None,
        *,
        name: str | None = None,
    ) -> Communicator | None: ...
    def split(self, color: Any, key: Any = None, *, name: str | None = None) -> Communicator | None:
        """A communicator of the ranks that pass the same `color`; None for `color=None`.

        Its ranks are ordered by `key`, and then by their rank here. Every rank calls it. Blocks.
        `name` is shown in errors and traces.
        """
        state = membership.split(self._state, color, key, name)
        return None if state is None else Communicator(state)

    def shrink(self, exclude: Iterable[int]) -> Communicator:
        """A communicator without the ranks in `exclude`, also after this one has failed.

        The remaining ranks call it, with the same `exclude`, before they close this one. Blocks.
        """
        return Communicator(membership.shrink(self._state, exclude))

    def register(self, x: Any, *, symmetric: bool = False) -> AbstractContextManager[Any]:
        """Register a GPU array with NCCL until the `with` block ends, and keep it alive meanwhile.

        All ranks register, or none. `symmetric=True` makes a window, which needs an array from
        `empty(..., registrable=True)`. On the CPU there is nothing to do.
        """
        return Registration(self._state, x, symmetric=symmetric)

    def suspended(self) -> AbstractContextManager[None]:
        """Give NCCL's GPU buffers back until the `with` block ends, and take no calls meanwhile.

        Every rank enters and leaves the block, and both wait for the others. It needs NCCL 2.29.7.
        On the CPU there is nothing to give back.
        """
        return suspended(self._state)

    def history(self) -> list[Record]:
        """The latest calls, oldest first, as named tuples.

        The fields are `sequence`, `name`, `shape`, `dtype`, `op` and `state`, which is "pending",
        "done" or "failed". Each also has the attribute `site`, as in "train.py:12".
        """
        if self._state.ready:
            self._state.poll()
        return history.records(self._state)

    def close(self) -> None:
        """Wait for the calls in flight, within the deadline, and free everything.

        Raises a failure that no call has raised yet. Closing again does nothing.
        """
        self._state.close()

    def abort(self) -> None:
        """Stop the calls in flight, whose results then raise, and free everything.

        It does not wait for other ranks, and any thread may call it. Aborting again does nothing.
        """
        self._state.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        # Closing waits for other ranks, which a finalizer must not do. It happens at exit.
        if hasattr(self, "_state") and not (self._state.closed or self._state.forked):
            warnings.warn(f"{self!r} was never closed", ResourceWarning, stacklevel=2)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Communicator cannot be pickled or copied; pass unique_id() to init instead"
        )

    def __repr__(self) -> str:
        state = self._state
        status = ", closed" if state.closed else ", failed" if state.failure else ""
        name = f" {self.name!r}" if self.name else ""
        where = f"{self.backend} on {state.runtime.name}"
        return f"<Communicator{name}: rank {self.rank} of {self.size}, {where}{status}>"


class Grid(BaseGrid[Communicator]):
    """A communicator's ranks, laid out along axes. `Communicator.grid` makes one."""

    __module__ = "pynccl"


def abort_family(comm: Communicator) -> None:
    """Abort it, and all that were split or shrunk from the same `init`."""
    for state in comm._state.family.copy():
        with contextlib.suppress(Error):
            state.abort()
