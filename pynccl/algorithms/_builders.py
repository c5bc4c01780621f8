"""Builds a schedule from a built-in algorithm, with one copy of it for each channel."""

from __future__ import annotations

import numpy as np

from ._algorithms import ALGORITHMS
from ._outline import Move, Outline, Ranks, Steps, spell_out
from ._schedule import (
    BLOCK_PER_RANK,
    COLLECTIVES,
    ROOTED,
    Schedule,
    is_whole,
    node_count,
    positive,
)

MOST_CHANNELS = 64  # as in NCCL


def schedule(
    collective: str,
    algorithm: str,
    size: int,
    *,
    root: int = 0,
    nodes: int = 1,
    channels: int = 1,
) -> Schedule:
    """The steps of `algorithm` for `collective` on `size` ranks, as a new `Schedule`.

    "ring" does "all_reduce", "reduce_scatter", "all_gather", "broadcast" and "reduce", in NCCL's
    chunk order. For "all_reduce" there are also "tree", which is NCCL's double binary tree,
    "halving_doubling" and "hierarchical". "all_to_all" has "pairwise" and "bruck". `root` is that
    of a broadcast or reduce.

    The ranks fill `nodes` machines in order, equally many on each. On several nodes, "tree" joins
    the nodes and chains the ranks inside each; on one, it joins the ranks themselves.

    `channels` copies of the algorithm run side by side in the same steps, and channel k carries
    the chunks with `chunk % channels == k`. A ring or tree of channel k enters each node at that
    node's k-th rank.
    """
    if collective not in COLLECTIVES:
        raise ValueError(f"schedule: no collective {collective!r}; use {', '.join(COLLECTIVES)}")
    known = ALGORITHMS[collective]
    if not isinstance(algorithm, str) or algorithm not in known:
        raise ValueError(
            f"schedule: {collective} has no algorithm {algorithm!r}; use {', '.join(known)}"
        )
    size = positive("schedule", "size", size)
    if not is_whole(root):
        raise TypeError(f"schedule: root must be an integer, not {root!r}")
    if root != 0 and collective not in ROOTED:
        raise ValueError(f"schedule: {collective} has no root; leave out root={root}")
    if not 0 <= root < size:
        raise ValueError(f"schedule: root must be a rank from 0 to {size - 1}, not {root}")
    ranks = Ranks(size, node_count("schedule", nodes, size), int(root))
    channels = positive("schedule", "channels", channels)
    if channels > MOST_CHANNELS:
        raise ValueError(f"schedule: channels must be at most {MOST_CHANNELS}, not {channels}")

    chunks, moves = outline(collective, algorithm, ranks, channels)
    steps = [spell_out(step) for step in moves]
    return Schedule(collective, size, chunks, steps, root=ranks.root, nodes=ranks.nodes)


def outline(collective: str, algorithm: str, ranks: Ranks, channels: int) -> Outline:
    """What `schedule` spells out. The arguments must be valid."""
    build = ALGORITHMS[collective][algorithm]

    def channel_steps(channel: int) -> Steps:
        # The algorithm's position p is taken by rank order[p]. Turning the order inside every node
        # spreads the traffic between nodes over their ranks, as NCCL does to use all network cards.
        turn = channel if ranks.nodes > 1 and algorithm in ("ring", "tree") else 0
        order = np.roll(np.arange(ranks.size).reshape(ranks.nodes, -1), -turn, axis=1).ravel()

        def placed(move: Move) -> Move:
            chunk = order[move.chunk] if collective in BLOCK_PER_RANK else move.chunk
            own_chunk = chunk * channels + channel
            return Move(order[move.source], order[move.dest], own_chunk, move.reduce)

        for step in build(ranks._replace(root=order.tolist().index(ranks.root))).steps:
            yield [placed(move) for move in step]

    side_by_side = zip(*map(channel_steps, range(channels)), strict=True)
    steps = ([move for step in together for move in step] for together in side_by_side)
    return Outline(build(ranks).chunks * channels, steps)
