"""The algorithms. The rings follow the chunk order of the kernels in NCCL's src/device/."""

from __future__ import annotations

from collections.abc import Callable

from ._schedule import COLLECTIVES, ROOTED, Recv, Schedule, Send, Step, is_whole, rank_count
from ._trees import depths, double_binary_tree


def move(source: int, dest: int, chunk: int, *, reduce: bool = False) -> Step:
    """Both ends of one transfer."""
    return [Send(source, dest, chunk), Recv(dest, source, chunk, reduce=reduce)]


def ring_lap(size: int, *, behind: int, reduce: bool) -> list[Step]:
    """Rank r starts with chunk r - `behind`, and from then on passes on what it just received."""
    steps: list[Step] = [[] for _ in range(size - 1)]
    for number, step in enumerate(steps):
        for rank in range(size):
            step += move(rank, (rank + 1) % size, (rank - behind - number) % size, reduce=reduce)
    return steps


def ring_reduce_scatter(size: int, root: int) -> Schedule:
    """Chunk r sets out from rank r + 1 and collects a contribution at each stop up to rank r."""
    return Schedule("reduce_scatter", size, size, ring_lap(size, behind=1, reduce=True))


def ring_all_gather(size: int, root: int) -> Schedule:
    """Chunk r sets out from rank r and leaves a copy at each stop around the ring."""
    return Schedule("all_gather", size, size, ring_lap(size, behind=0, reduce=False))


def ring_all_reduce(size: int, root: int) -> Schedule:
    """One lap of the ring completes chunk r at rank r, and a second lap copies it to the rest."""
    steps = ring_lap(size, behind=1, reduce=True) + ring_lap(size, behind=0, reduce=False)
    return Schedule("all_reduce", size, size, steps)


def pipeline(size: int, *, first: int, reduce: bool) -> list[Step]:
    """The ring cut open into a chain from rank `first`, with one chunk close behind another."""
    steps: list[Step] = [[] for _ in range(2 * (size - 1))]
    for link in range(size - 1):
        source, dest = (first + link) % size, (first + link + 1) % size
        for chunk in range(size):
            steps[link + chunk] += move(source, dest, chunk, reduce=reduce)
    return steps


def ring_broadcast(size: int, root: int) -> Schedule:
    """The chunks leave the root one after another, and each rank keeps a copy and passes it on."""
    return Schedule("broadcast", size, size, pipeline(size, first=root, reduce=False), root=root)


def ring_reduce(size: int, root: int) -> Schedule:
    """The chunks set out from the rank after the root and collect contributions on their way."""
    return Schedule("reduce", size, size, pipeline(size, first=root + 1, reduce=True), root=root)


def tree_all_reduce(size: int, root: int) -> Schedule:
    """Each of two trees reduces half of the buffer up to its root, then copies it back down."""
    trees = double_binary_tree(size)
    height = max(depths(trees[0]))  # both trees have the same shape
    steps: list[Step] = [[] for _ in range(2 * height)]
    for chunk, parents in enumerate(trees):
        for rank, depth in enumerate(depths(parents)):
            if depth > 0:
                steps[height - depth] += move(rank, parents[rank], chunk, reduce=True)
                steps[height + depth - 1] += move(parents[rank], rank, chunk)
    return Schedule("all_reduce", size, 2, steps)


def halving_doubling_all_reduce(size: int, root: int) -> Schedule:
    """Pairs of ranks swap and reduce ever smaller parts of the buffer, then retrace their steps."""
    core = 1 << (size.bit_length() - 1)  # the largest power of two that fits
    distances = [core >> level for level in range(1, core.bit_length())]

    def block(rank: int, length: int) -> range:
        """The aligned run of `length` chunks that includes chunk `rank`."""
        start = rank - rank % length
        return range(start, start + length)

    # Halving: give the partner the half that it will look after. Doubling: share your own half.
    halving: list[Step] = [[] for _ in distances]
    doubling: list[Step] = [[] for _ in distances]
    for level, distance in enumerate(distances):
        for rank in range(core):
            partner = rank ^ distance
            for chunk in block(partner, distance):
                halving[level] += move(rank, partner, chunk, reduce=True)
            for chunk in block(rank, distance):
                doubling[level] += move(rank, partner, chunk)
    steps = halving + doubling[::-1]

    # Ranks beyond the power of two hand their data in first and are sent the result last.
    if size > core:
        hand_in: Step = []
        hand_back: Step = []
        for rank in range(core, size):
            for chunk in range(core):
                hand_in += move(rank, rank - core, chunk, reduce=True)
                hand_back += move(rank - core, rank, chunk)
        steps = [hand_in, *steps, hand_back]
    return Schedule("all_reduce", size, core, steps)


BUILDERS: dict[str, dict[str, Callable[[int, int], Schedule]]] = {
    "all_reduce": {
        "ring": ring_all_reduce,
        "tree": tree_all_reduce,
        "halving_doubling": halving_doubling_all_reduce,
    },
    "reduce_scatter": {"ring": ring_reduce_scatter},
    "all_gather": {"ring": ring_all_gather},
    "broadcast": {"ring": ring_broadcast},
    "reduce": {"ring": ring_reduce},
}


def schedule(collective: str, algorithm: str, size: int, *, root: int = 0) -> Schedule:
    """The steps of `algorithm` for `collective` on `size` ranks, as a new `Schedule`.

    "ring" does "all_reduce", "reduce_scatter", "all_gather", "broadcast" and "reduce", in NCCL's
    chunk order. For "all_reduce" there are also "tree", which is NCCL's double binary tree with
    one rank per node, and "halving_doubling". `root` is that of a broadcast or reduce.
    """
    if collective not in COLLECTIVES:
        raise ValueError(f"schedule: no collective {collective!r}; use {', '.join(COLLECTIVES)}")
    builders = BUILDERS[collective]
    if not isinstance(algorithm, str) or algorithm not in builders:
        raise ValueError(
            f"schedule: {collective} has no algorithm {algorithm!r}; use {', '.join(builders)}"
        )
    size = rank_count("schedule", "size", size)
    if not is_whole(root):
        raise TypeError(f"schedule: root must be an integer, not {root!r}")
    if root != 0 and collective not in ROOTED:
        raise ValueError(f"schedule: {collective} has no root; leave out root={root}")
    if not 0 <= root < size:
        raise ValueError(f"schedule: root must be a rank from 0 to {size - 1}, not {root}")
    return builders[algorithm](size, int(root))
