"""An explanation as one self-contained page. Python works out the facts; the scripts draw them."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from .._check import first_few
from .._outline import Ranks
from .._simulate import Traffic
from .._trees import depths
from .._words import name_chunks, name_size
from . import costs, model
from .choice import PROTOCOL_NOTE, assumptions, name_sizes, why_none
from .story import Cell, Explanation, Story, Transfer
from .subject import Subject

MOST_RANKS_DRAWN = 64  # the table of n ranks shows n³ contributions at once
SCRIPTS = (
    "common.js",
    "layout.js",
    "routes.js",
    "picture.js",
    "buffers.js",
    "charts.js",
    "page.js",
)


def render(explanation: Explanation) -> str:
    """The page's HTML."""
    subject, story, traffic, problems = explanation
    data: dict[str, Any] = {
        "idea": f"{subject.idea} {story.cut if story else ''}".strip(),
        "steps": _steps(story) if story else None,
        "problems": first_few(problems),
        "tooMany": subject.ranks.size > MOST_RANKS_DRAWN,
    }
    if not problems:
        data["costs"] = costs.costs(subject, traffic[subject.ranks])
        data["times"] = _times(subject, traffic) if subject.ranks.size > 1 else None
        data["model"] = None if why_none(subject) else _model(subject)
    files = resources.files(__package__)
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(subject.title),
        most_ranks=MOST_RANKS_DRAWN,
        style=files.joinpath("page.css").read_text("utf-8"),
        script="\n".join(files.joinpath(name).read_text("utf-8") for name in SCRIPTS),
        # Without "<", no string in the data can end the script element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _steps(story: Story) -> dict[str, Any]:
    subject = story.subject

    def change(row: int, column: int, cell: Cell) -> list[Any]:
        """A cell, a digit per rank that says how often it is counted, and whether it is done."""
        counts = "".join(
            str((cell.holding.ranks >> rank & 1) + (cell.holding.twice >> rank & 1))
            for rank in range(subject.ranks.size)
        )
        return [row, column, counts, cell.done]

    def by_channel(transfers: list[Transfer]) -> list[dict[str, Any]]:
        return [
            {**each._asdict(), "chunks": chunks, "name": name_chunks(chunks), "channel": channel}
            for each in transfers
            for channel in range(subject.channels)
            if (chunks := [chunk for chunk in each.chunks if chunk % subject.channels == channel])
        ]

    frames = [
        {
            "title": frame.title,
            "transfers": by_channel(frame.transfers),
            "leaving": story.leaving(frame),
            "changes": [change(*place, cell) for place, cell in frame.cells.items()],
        }
        for frame in story.frames
    ]
    if story.stuck:
        transfers = [{**each, "stuck": True} for each in by_channel(story.stuck)]
        idle = [0] * subject.ranks.nodes
        frames.append({"title": "Stuck", "transfers": transfers, "leaving": idle, "changes": []})
    return {
        "size": subject.ranks.size,
        "nodes": subject.ranks.nodes,
        "channels": subject.channels,
        "columns": [story.column_name(column) for column in range(story.columns)],
        "reducing": subject.reducing,
        "scattered": subject.collective == "all_to_all",
        "panels": _panels(story),
        "frames": frames,
        "faulty": sorted((int(row), int(column)) for row, column in story.faulty),
    }


def _panels(story: Story) -> list[dict[str, Any]]:
    """The drawings of the ranks. layout.js places the ranks by each one's `shape`."""
    subject = story.subject
    size, nodes, _ = subject.ranks
    if subject.grouped:
        return [{"shape": "nodes", "title": "The nodes and the links between them", "links": []}]
    if subject.trees:
        return [
            {
                "shape": "tree",
                "title": f"Tree {tree} carries {name_chunks(subject.tree_chunks(tree))}",
                "chunks": list(subject.tree_chunks(tree)),
                # In rank order no links cross. For an odd size, the second tree starts at rank 1.
                "first": tree * (size % 2),
                "depths": depths(parents),
                "links": [(rank, parent) for rank, parent in enumerate(parents) if parent != -1],
            }
            for tree, parents in enumerate(subject.trees)
        ]
    ring = subject.algorithm in ("ring", "hierarchical")
    pairs = {(each.source, each.dest) for frame in story.frames for each in frame.transfers}
    where = "all in one node" if nodes == 1 else "each a node of its own"
    # In halving and doubling, the ranks beyond the power of two sit outside, by their partners.
    inner = 1 << (size.bit_length() - 1) if subject.algorithm == "halving_doubling" else size
    return [
        {
            "shape": "ring" if ring else "chords",
            "title": f"The {'ring of ' if ring else ''}ranks, {where}",
            "inner": inner,
            "links": [] if ring else sorted({(min(pair), max(pair)) for pair in pairs}),
        }
    ]


def _times(subject: Subject, traffic: Mapping[Ranks, Traffic]) -> dict[str, Any]:
    clusters = costs.growth(subject.ranks)

    def times(algorithm: str, ranks: Ranks) -> list[float] | None:
        """For each size of buffer."""
        if algorithm != subject.algorithm or subject.built_in:
            load = costs.built_in_traffic(subject, algorithm, ranks)
        elif ranks in traffic:
            load = traffic[ranks]
        else:
            return None
        return [float(f"{costs.seconds(subject, load, size):.4g}") for size in model.SIZES]

    algorithms = [subject.algorithm, *costs.rivals(subject)]
    grows = f"{subject.ranks.per_node} in each node" if subject.ranks.nodes > 1 else "in one node"
    return {
        "links": costs.links_note(subject),
        "sizes": [name_size(size) for size in model.SIZES],
        "ranks": [ranks.size for ranks in clusters],
        "here": clusters.index(subject.ranks),
        "grows": grows,
        "seconds": [[times(algorithm, ranks) for ranks in clusters] for algorithm in algorithms],
        "tabled": [name_size(size) for size in costs.SIZES_TABLED],
        "rows": costs.time_table(subject, traffic[subject.ranks]),
    }


def _model(subject: Subject) -> dict[str, Any]:
    collective, cluster = subject.collective, subject.cluster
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
