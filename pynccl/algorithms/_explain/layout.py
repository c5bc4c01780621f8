"""Where the page draws the ranks: in their nodes, as two trees, or on a circle."""

from __future__ import annotations

import math
from typing import Any

from .._trees import depths
from .._words import name_chunks
from .story import Story
from .subject import Subject

Panel = dict[str, Any]

# In the drawing's own units, in which a rank is a circle of radius 16.
MARGIN = 24
LEAST_RADIUS = 120
MOST_RANKS_SPACED = 16  # a larger circle is packed, and the ring's labels move off its arrows
RING_SPACING = 88
CHORD_SPACING = 124
PACKED_SPACING = 56
OUTER_ORBIT = 88
TREE_COLUMN = 36
TREE_ROW = 68
SEAT = 84  # from a rank to the next in its node, and at least from a node to the next
SPREAD = 170  # a few nodes spread out over this much, which makes room for the arrows between them
BOX = 30  # from a rank's centre to the edge of its node
LEAD = 104  # from the network to the edge of a node
NETWORK_WIDTH = 24


def panels(story: Story) -> list[Panel]:
    """The drawings. Each has a `shape`, which tells the page how to route its arrows."""
    subject = story.subject
    if subject.grouped:
        return [_nodes(subject)]
    return _trees(subject) or [_circle(story)]


def _nodes(subject: Subject) -> Panel:
    """A box for each node with its ranks in a line, and a link from each box to the network."""
    size, nodes, _ = subject.ranks
    per_node = subject.ranks.per_node
    upright = nodes > 2 * per_node  # many small nodes stand side by side, below the network

    def point(along: float, across: float) -> tuple[float, float]:
        return (across, along) if upright else (along, across)

    def rectangle(along: float, across: float, length: float, breadth: float) -> list[float]:
        return [*point(along, across), *point(length, breadth)]

    edge, top = NETWORK_WIDTH + LEAD, MARGIN
    apart = max(SEAT, SPREAD // (nodes - 1))
    length, breadth = 2 * BOX + (per_node - 1) * SEAT, 2 * BOX + (nodes - 1) * apart
    middles = [top + BOX + node * apart for node in range(nodes)]
    width, height = point(edge + length + MARGIN, breadth + 2 * MARGIN)
    return {
        "shape": "nodes",
        "title": "The nodes and the links between them",
        "upright": upright,
        "width": width,
        "height": height,
        "places": [
            point(edge + BOX + rank % per_node * SEAT, middles[rank // per_node])
            for rank in range(size)
        ],
        "network": rectangle(0, top, NETWORK_WIDTH, breadth),
        "nodes": [
            {
                "box": rectangle(edge, middle - BOX, length, 2 * BOX),
                "link": [*point(NETWORK_WIDTH, middle), *point(edge, middle)],
            }
            for middle in middles
        ],
        "links": [],
    }


def _circle(story: Story) -> Panel:
    """The ranks clockwise from the top, linked wherever the schedule sends something."""
    subject = story.subject
    size, ring = subject.ranks.size, subject.algorithm in ("ring", "hierarchical")
    # In halving and doubling, the ranks beyond the power of two sit outside, by their partners.
    seats = 1 << (size.bit_length() - 1) if subject.algorithm == "halving_doubling" else size
    packed = seats > MOST_RANKS_SPACED
    spacing = PACKED_SPACING if packed else RING_SPACING if ring else CHORD_SPACING
    radius = max(LEAST_RADIUS, seats * spacing / math.tau)
    places = []
    for rank in range(size):
        angle, reach = math.tau * rank / seats, radius + OUTER_ORBIT * (rank // seats)
        if seats == 2 and not ring:
            angle -= math.tau / 4  # side by side takes less room
        places.append((reach * math.sin(angle), -reach * math.cos(angle)))
    corners = [*places, (-radius, -radius), (radius, radius)] if ring else places
    (left, right), (top, bottom) = ((min(axis), max(axis)) for axis in zip(*corners, strict=True))
    pairs = {(each.source, each.dest) for frame in story.frames for each in frame.transfers}
    where = "all in one node" if subject.ranks.nodes == 1 else "each a node of its own"
    return {
        "shape": "ring" if ring else "chords",
        "title": f"The {'ring of ' if ring else ''}ranks, {where}",
        "radius": radius,
        "packed": packed,
        "width": right - left + 2 * MARGIN,
        "height": bottom - top + 2 * MARGIN,
        "places": [(round(x - left + MARGIN, 1), round(y - top + MARGIN, 1)) for x, y in places],
        "links": [] if ring else sorted({(min(pair), max(pair)) for pair in pairs}),
    }


def _trees(subject: Subject) -> list[Panel]:
    size = subject.ranks.size
    column = max(TREE_COLUMN, 240 // size)
    found = []
    for tree, parents in enumerate(subject.trees):
        # In rank order no links cross. For an odd size, the second tree starts at rank 1.
        shift = tree * (size % 2)
        levels, chunks = depths(parents), subject.tree_chunks(tree)
        found.append(
            {
                "shape": "tree",
                "title": f"Tree {tree} carries {name_chunks(chunks)}",
                "chunks": list(chunks),
                "width": 2 * MARGIN + (size - 1) * column,
                "height": 2 * MARGIN + max(levels) * TREE_ROW,
                "places": [
                    (MARGIN + (rank - shift) % size * column, MARGIN + levels[rank] * TREE_ROW)
                    for rank in range(size)
                ],
                "links": [(rank, parent) for rank, parent in enumerate(parents) if parent != -1],
            }
        )
    return found
