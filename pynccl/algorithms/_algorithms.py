"""The built-in algorithms. The rings follow the chunk order of the kernels in NCCL's src/device/.

`rank` is an array of all ranks here, so one `move` says what every rank does in a step.
`pynccl explain` shows an algorithm's docstring as its idea.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

import numpy as np

from ._outline import Numbers, Outline, Ranks, Steps, move
from ._trees import depths, rank_trees


def ring_lap(size: int, *, behind: int, reduce: bool) -> Steps:
    """Rank r starts with chunk r - `behind`, and from then on passes on what it just received."""
    rank = np.arange(size)
    for step in range(size - 1):
        yield [move(rank, (rank + 1) % size, (rank - behind - step) % size, reduce=reduce)]


def ring_reduce_scatter(ranks: Ranks) -> Outline:
    """Each rank's block sets out from the next rank and collects a contribution at each stop."""
    return Outline(ranks.size, ring_lap(ranks.size, behind=1, reduce=True))


def ring_all_gather(ranks: Ranks) -> Outline:
    """Each rank's block sets out from that rank and leaves a copy at each stop around the ring."""
    return Outline(ranks.size, ring_lap(ranks.size, behind=0, reduce=False))


def ring_all_reduce(ranks: Ranks) -> Outline:
    """One lap of the ring completes each chunk on one rank, and a second copies it to the rest."""
    return Outline(
        ranks.size, chain(ring_reduce_scatter(ranks).steps, ring_all_gather(ranks).steps)
    )


def pipeline(size: int, *, first: int, reduce: bool) -> Steps:
    """The ring cut open into a chain from rank `first`, with one chunk close behind another."""
    for step in range(2 * (size - 1)):
        hop = np.arange(max(0, step - size + 1), min(size - 1, step + 1))  # those with a chunk
        yield [move((first + hop) % size, (first + hop + 1) % size, step - hop, reduce=reduce)]


def ring_broadcast(ranks: Ranks) -> Outline:
    """The chunks leave the root one after another, and each rank keeps a copy and passes it on."""
    return Outline(ranks.size, pipeline(ranks.size, first=ranks.root, reduce=False))


def ring_reduce(ranks: Ranks) -> Outline:
    """The chunks set out from the rank after the root and collect contributions on their way."""
    return Outline(ranks.size, pipeline(ranks.size, first=ranks.root + 1, reduce=True))


def tree_all_reduce(ranks: Ranks) -> Outline:
    """Each of two trees reduces half of the buffer up to its root, then copies it back down."""
    trees = rank_trees(ranks.size, ranks.nodes)
    parent = np.array(trees)  # indexed by tree and rank, like `depth`; tree t carries chunk t
    depth = np.array([depths(parents) for parents in trees])

    def steps() -> Steps:
        for level in range(depth.max(), 0, -1):
            tree, rank = np.nonzero(depth == level)
            yield [move(rank, parent[tree, rank], tree, reduce=True)]
        for level in range(1, depth.max() + 1):
            tree, rank = np.nonzero(depth == level)
            yield [move(parent[tree, rank], rank, tree)]

    return Outline(2, steps())


def halving_doubling_all_reduce(ranks: Ranks) -> Outline:
    """Pairs of ranks swap and reduce ever smaller parts of the buffer, then retrace their steps."""
    core = 1 << (ranks.size.bit_length() - 1)  # the largest power of two that fits
    distances = [core >> level for level in range(1, core.bit_length())]
    rank, extra = np.arange(core)[:, None], np.arange(core, ranks.size)[:, None]

    def part(owner: Numbers, length: int) -> Numbers:
        """The aligned run of `length` chunks that includes chunk `owner`."""
        return owner - owner % length + np.arange(length)

    def steps() -> Steps:
        if extra.size:  # ranks beyond the power of two hand their data in first
            yield [move(extra, extra - core, np.arange(core), reduce=True)]
        for distance in distances:  # halving: give the partner the half that it will look after
            yield [move(rank, rank ^ distance, part(rank ^ distance, distance), reduce=True)]
        for distance in reversed(distances):  # doubling: share your own half
            yield [move(rank, rank ^ distance, part(rank, distance))]
        if extra.size:
            yield [move(extra - core, extra, np.arange(core))]

    return Outline(core, steps())


def hierarchical_all_reduce(ranks: Ranks) -> Outline:
    """Each node reduce-scatters, each rank all-reduces its part with the ranks in the same place
    on the other nodes, and each node all-gathers."""
    nodes, per_node = ranks.nodes, ranks.per_node
    rank = np.arange(ranks.size)[:, None]
    node, place = np.divmod(rank, per_node)

    # The buffer has a part for each place in a node, and a part has a chunk for each node.
    def lap_inside(*, behind: int, reduce: bool) -> Steps:
        neighbour = node * per_node + (place + 1) % per_node
        for step in range(per_node - 1):
            part = (place - behind - step) % per_node
            yield [move(rank, neighbour, part * nodes + np.arange(nodes), reduce=reduce)]

    def lap_between(*, behind: int, reduce: bool) -> Steps:
        neighbour = (rank + per_node) % ranks.size
        for step in range(nodes - 1):
            chunk = place * nodes + (node - behind - step) % nodes
            yield [move(rank, neighbour, chunk, reduce=reduce)]

    steps = chain(
        lap_inside(behind=1, reduce=True),
        lap_between(behind=1, reduce=True),
        lap_between(behind=0, reduce=False),
        lap_inside(behind=0, reduce=False),
    )
    return Outline(ranks.size, steps)


def pairwise_all_to_all(ranks: Ranks) -> Outline:
    """Every rank sends straight to the next rank, then to the one after that, and so on."""
    size, rank = ranks.size, np.arange(ranks.size)
    peers = ((rank + distance) % size for distance in range(1, size))
    return Outline(size * size, ([move(rank, peer, rank * size + peer)] for peer in peers))


def bruck_all_to_all(ranks: Ranks) -> Outline:
    """Chunks travel in hops of 1, 2, 4, ... ranks, and each takes the hops that add up to its
    distance."""
    size, rank = ranks.size, np.arange(ranks.size)[:, None]

    def steps() -> Steps:
        for bit in range((size - 1).bit_length()):
            hop = 1 << bit
            distance = np.flatnonzero(np.arange(size) & hop)  # of the chunks that take this hop
            origin = (rank - distance % hop) % size  # they have taken their shorter hops already
            yield [move(rank, (rank + hop) % size, origin * size + (origin + distance) % size)]

    return Outline(size * size, steps())


ALGORITHMS: dict[str, dict[str, Callable[[Ranks], Outline]]] = {
    "all_reduce": {
        "ring": ring_all_reduce,
        "tree": tree_all_reduce,
        "halving_doubling": halving_doubling_all_reduce,
        "hierarchical": hierarchical_all_reduce,
    },
    "reduce_scatter": {"ring": ring_reduce_scatter},
    "all_gather": {"ring": ring_all_gather},
    "broadcast": {"ring": ring_broadcast},
    "reduce": {"ring": ring_reduce},
    "all_to_all": {"pairwise": pairwise_all_to_all, "bruck": bruck_all_to_all},
}
