"""NCCL's algorithms as plain data, to read, change, check and run.

    ring = schedule("all_reduce", "ring", comm.size)
    total = run(comm, ring, x)

A `Schedule` is a list of steps, and a step is a list of `Send` and `Recv` actions. Write your
own, and `check` says what is wrong with it. `pynccl explain` draws the same data.
"""

from ._builders import schedule
from ._check import check
from ._run import run
from ._schedule import Recv, Schedule, Send
from ._trees import double_binary_tree

__all__ = ["Recv", "Schedule", "Send", "check", "double_binary_tree", "run", "schedule"]
