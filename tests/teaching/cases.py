"""What the teaching tests share."""

BUILT_IN = [
    ("all_reduce", "ring"),
    ("all_reduce", "tree"),
    ("all_reduce", "halving_doubling"),
    ("reduce_scatter", "ring"),
    ("all_gather", "ring"),
    ("broadcast", "ring"),
    ("reduce", "ring"),
    ("all_reduce", "hierarchical"),
    ("all_to_all", "pairwise"),
    ("all_to_all", "bruck"),
]

# A student's file with one mistake: the last step reduces where it should copy.
COUNTS_TWICE = """
from pynccl.algorithms import Recv, Schedule, Send

def build(size):
    there = [Send(1, 0, 0), Recv(0, 1, 0, reduce=True)]
    back = [Send(0, 1, 0), Recv(1, 0, 0, reduce=True)]
    return Schedule("all_reduce", size, 1, [there, back])
"""

# A right one: everyone sends to rank 0, which sends the total back.
STAR = """
from pynccl.algorithms import Recv, Schedule, Send

def build(size):
    inward = [a for r in range(1, size) for a in (Send(r, 0, 0), Recv(0, r, 0, reduce=True))]
    outward = [a for r in range(1, size) for a in (Send(0, r, 0), Recv(r, 0, 0))]
    return Schedule("all_reduce", size, 1, [inward, outward])
"""

# The star with a mistake of each kind.
MISSES = STAR.replace(", reduce=True", "")
UNMATCHED = STAR.replace(", Recv(r, 0, 0))", ",)")
DEADLOCKS = STAR.replace(
    "[inward, outward]", "[inward[::2] + outward[::2], inward[1::2] + outward[1::2]]"
)
RAISES = STAR.replace("range(1, size)", "range(1, sise)")


def last_root(collective, size):
    """A root other than the default, where there is one."""
    return size - 1 if collective in ("broadcast", "reduce") else 0
