"""NCCL's algorithms as plain data, to read, change, check, time and run.

    ring = schedule("all_reduce", "ring", comm.size)
    total = run(comm, ring, x)

A `Schedule` is a list of steps, and a step is a list of `Send` and `Recv` actions. Write your
own: `check` says what is wrong with it, and `simulate` predicts its time. `pynccl explain` draws
the same data, and so does a notebook.
"""

from ._builders import schedule
from ._check import check
from ._run import run
from ._schedule import Recv, Schedule, Send
from ._simulate import Link, Simulation, simulate
from ._trees import double_binary_tree

__all__ = [
    "Link",
    "Recv",
    "Schedule",
    "Send",
    "Simulation",
    "check",
    "double_binary_tree",
    "run",
    "schedule",
    "simulate",
]

# A pickle names an object's module. With the public one, it outlasts any move of the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__


def _picture(self: Schedule) -> str:
    from ._explain.notebook import show  # only notebooks need it

    return show(self)


# Added here, because the code that draws a schedule is built on top of the class.
Schedule._repr_html_ = _picture  # type: ignore[attr-defined]
