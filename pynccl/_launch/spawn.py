"""`spawn`: run a function on several ranks of this machine and collect the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .init import refuse_mpi
from .launchers import MOST_LOCAL_RANKS
from .settings import read_settings, whole_number

Result = TypeVar("Result")


def spawn(
    fn: Callable[..., Result],
    size: int,
    *,
    args: Sequence[Any] = (),
    threads: bool = False,
    **options: Any,
) -> list[Result]:
    """Run `fn(comm, *args)` on `size` ranks, wait for them, and return the results in rank order.

    If a rank raises, the others are stopped and that exception is raised here, with a note that
    names the rank, and with the rank's traceback.

    Each rank is a fresh Python process, so `fn`, `args` and the results must pickle; lambdas,
    closures and functions of a notebook do. A script must call `spawn` under
    `if __name__ == "__main__":`. With `threads=True` the ranks are threads of this process and
    none of that applies, which suits hundreds of ranks.

    `options` are those of `init`: backend, device, timeout, check, deterministic, high_priority,
    config and name.
    """
    if not callable(fn):
        raise TypeError(f"spawn: fn must be a function that takes the communicator, not {fn!r}")
    size = whole_number("spawn", "size", size, least=1, most=MOST_LOCAL_RANKS)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"spawn: args must be a tuple, not {type(args).__name__}; for one argument write (x,)"
        )
    if not isinstance(threads, bool):
        raise TypeError(f"spawn: threads must be True or False, not {threads!r}")
    settings = read_settings("spawn", options)
    refuse_mpi("spawn", settings)
    if threads:
        from .spawn_threads import run_in_threads

        return run_in_threads(fn, size, tuple(args), settings)
    from .spawn_processes import run_in_processes

    if "config" in options:
        options["config"] = settings.options.config
    return run_in_processes(fn, size, tuple(args), options, settings.options.timeout)
