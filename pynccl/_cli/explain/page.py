"""A story as one self-contained page. Python works out everything; page.js only draws it."""

from __future__ import annotations

import html
import json
import math
from importlib import resources
from string import Template
from typing import Any

from ...algorithms._check import first_few
from ...algorithms._replay import Holding, wanted
from ...algorithms._trees import depths
from . import model
from .story import PROTOCOL_NOTE, Story, assumptions, costs, name_chunks, name_size, name_sizes

# In the drawing's own units, in which a rank is a circle of radius 16.
MARGIN = 28
LEAST_RADIUS = 120
RING_SPACING = 88
CHORD_SPACING = 124
OUTER_ORBIT = 88
TREE_COLUMN = 44
TREE_ROW = 64


def render(story: Story, cluster: model.Cluster) -> str:
    """The page's HTML."""
    schedule = story.schedule
    data = {
        "title": story.title,
        "idea": story.idea,
        "size": int(schedule.size),
        "chunks": int(schedule.chunks),
        "reducing": story.reducing,
        "panels": _tree_panels(story) or [_circle_panel(story)],
        "frames": _frames(story),
        "problems": first_few(story.problems),
        "costs": None if story.problems else costs(story),
        "model": None if story.problems else _model(schedule.collective, cluster),
    }
    files = resources.files(__package__)
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(story.title),
        style=files.joinpath("page.css").read_text("utf-8"),
        script=files.joinpath("page.js").read_text("utf-8"),
        # Without "<", no string in the data can end the script element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _frames(story: Story) -> list[dict[str, Any]]:
    def change(rank: int, chunk: int, holding: Holding) -> list[Any]:
        """A cell, a digit per rank that says how often it is counted, and whether it is done."""
        counts = "".join(
            str((holding.ranks >> each & 1) + (holding.twice >> each & 1))
            for each in range(story.schedule.size)
        )
        goal = wanted(story.schedule, rank, chunk)
        return [rank, chunk, counts, bool(goal) and holding.ranks == goal and not holding.twice]

    return [
        {
            "title": frame.title,
            "transfers": [
                {**transfer._asdict(), "name": name_chunks(transfer.chunks)}
                for transfer in frame.transfers
            ],
            "changes": [change(*cell, holding) for cell, holding in frame.changes.items()],
        }
        for frame in story.frames
    ]


def _circle_panel(story: Story) -> dict[str, Any]:
    """The ranks clockwise from the top, linked wherever the schedule sends something."""
    size, ring = story.schedule.size, story.algorithm == "ring"
    # In halving and doubling, the ranks beyond the power of two sit outside, by their partners.
    seats = story.schedule.chunks if story.algorithm == "halving_doubling" else size
    radius = max(LEAST_RADIUS, seats * (RING_SPACING if ring else CHORD_SPACING) / math.tau)
    places = []
    for rank in range(size):
        angle, reach = math.tau * rank / seats, radius + OUTER_ORBIT * (rank // seats)
        if seats == 2 and not ring:
            angle -= math.tau / 4  # side by side takes less room
        places.append((reach * math.sin(angle), -reach * math.cos(angle)))
    corners = [*places, (-radius, -radius), (radius, radius)] if ring else places
    (left, right), (top, bottom) = ((min(axis), max(axis)) for axis in zip(*corners, strict=True))
    pairs = {(each.source, each.dest) for frame in story.frames for each in frame.transfers}
    return {
        "title": "The ring" if ring else "The ranks and their links",
        "chunk": None,
        "ring": radius if ring else None,
        "width": right - left + 2 * MARGIN,
        "height": bottom - top + 2 * MARGIN,
        "places": [(round(x - left + MARGIN, 1), round(y - top + MARGIN, 1)) for x, y in places],
        "links": sorted({(min(pair), max(pair)) for pair in pairs}),
    }


def _tree_panels(story: Story) -> list[dict[str, Any]]:
    size = story.schedule.size
    column = max(TREE_COLUMN, 240 // size)
    panels = []
    for chunk, parents in enumerate(story.trees):
        # In rank order no links cross. For an odd size, the second tree starts at rank 1.
        shift = chunk * (size % 2)
        levels = depths(parents)
        panels.append(
            {
                "title": f"Tree {chunk} carries chunk {chunk}",
                "chunk": chunk,
                "ring": None,
                "width": 2 * MARGIN + (size - 1) * column,
                "height": 2 * MARGIN + max(levels) * TREE_ROW,
                "places": [
                    (MARGIN + (rank - shift) % size * column, MARGIN + levels[rank] * TREE_ROW)
                    for rank in range(size)
                ],
                "links": [(rank, parent) for rank, parent in enumerate(parents) if parent != -1],
            }
        )
    return panels


def _model(collective: str, cluster: model.Cluster) -> dict[str, Any] | None:
    if cluster.ranks == 1:
        return None
    factor = model.bus_factor(collective, cluster.ranks)

    def bus_bandwidth(choice: model.Choice, size: int) -> float:
        return factor * size / (1000 * model.microseconds(collective, choice, cluster, size))

    return {
        "assumptions": assumptions(cluster),
        "protocols": PROTOCOL_NOTE,
        "sizes": [name_size(size) for size in model.SIZES],
        "ceiling": cluster.bandwidth,
        "choices": [
            {
                **choice._asdict(),
                "latency": f"{model.latency(collective, choice, cluster):,.1f} µs",
                "bandwidth": f"{model.bandwidth(collective, choice, cluster):.4g} GB/s",
                "curve": [float(f"{bus_bandwidth(choice, size):.4g}") for size in model.SIZES],
                "wins": [
                    {
                        "first": model.SIZES.index(first),
                        "last": model.SIZES.index(last),
                        "name": name_sizes(first, last),
                    }
                    for first, last, winner in model.winners(collective, cluster)
                    if winner == choice
                ],
            }
            for choice in model.choices(collective)
        ],
    }
