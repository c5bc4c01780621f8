"""What the teaching tests share."""

BUILT_IN = [
    ("all_reduce", "ring"),
    ("all_reduce", "tree"),
    ("all_reduce", "halving_doubling"),
    ("reduce_scatter", "ring"),
    ("all_gather", "ring"),
    ("broadcast", "ring"),
    ("reduce", "ring"),
]

# A student's file with one mistake: the last step reduces where it should copy.
COUNTS_TWICE = """
from pynccl.algorithms import Recv, Schedule, Send

def build(size):
    there = [Send(1, 0, 0), Recv(0, 1, 0, reduce=True)]
    back = [Send(0, 1, 0), Recv(1, 0, 0, reduce=True)]
    return Schedule("all_reduce", size, 1, [there, back])
"""


def last_root(collective, size):
    """A root other than the default, where there is one."""
    return size - 1 if collective in ("broadcast", "reduce") else 0
