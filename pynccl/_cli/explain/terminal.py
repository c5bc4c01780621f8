"""A story as plain text. The more ranks there are, the less is said about each."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from ..._errors import name_ranks
from ...algorithms._replay import Holding, members
from . import model
from .story import (
    PROTOCOL_NOTE,
    Frame,
    Story,
    assumptions,
    bus_factor_row,
    costs,
    count,
    name_chunks,
    name_sizes,
)

WIDTH = 100
MOST_RANKS_SPELLED = 8  # up to here a cell lists its contributions; beyond, it counts them
MOST_RANKS_TABLED = 16  # beyond this, one rank stands for all
MOST_RANKS_IN_TREE = 32
LONGEST_RUN = 12  # of like steps; when no rank was asked for, a longer one shows only its ends
STEPS_AT_EACH_END = 3


def lines(story: Story, cluster: model.Cluster, *, follow: int | None) -> Iterator[str]:
    """The whole explanation. With `follow`, the steps are those of that rank alone."""
    schedule = story.schedule
    yield story.title
    yield paragraph(
        f"{story.idea} The buffer is cut into {count(schedule.chunks, 'chunk')}.".strip()
    )
    yield ""
    if schedule.size <= MOST_RANKS_IN_TREE:
        for chunk, parents in enumerate(story.trees):
            yield f"Tree {chunk}, for chunk {chunk}"
            yield from _tree(parents, parents.index(-1), "  ", "  ")
            yield ""
    if follow is None and max(schedule.size, schedule.chunks) <= MOST_RANKS_TABLED:
        yield from _all_ranks(story)
    else:
        yield from _one_rank(story, follow or 0, every_step=follow is not None)
    if not story.problems:
        yield "Cost"
        yield from _table(costs(story))
        yield ""
        yield from _model(schedule.collective, cluster)


def prediction(collective: str, cluster: model.Cluster) -> Iterator[str]:
    """What can be said without building a schedule."""
    yield f"{collective} on {cluster.ranks} ranks"
    yield from _table([bus_factor_row(collective, cluster.ranks)])
    yield ""
    yield from _model(collective, cluster)


def paragraph(text: str, *, bullet: str = "") -> str:
    """`text` wrapped, with any control character in it made harmless."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return textwrap.fill(text, WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet))


def _tree(parents: list[int], node: int, lead: str, indent: str) -> Iterator[str]:
    yield f"{lead}{node}"
    children = [child for child, parent in enumerate(parents) if parent == node]
    for child in children:
        last = child == children[-1]
        branch, below = ("`- ", "   ") if last else ("|- ", "|  ")
        yield from _tree(parents, child, indent + branch, indent + below)


def _all_ranks(story: Story) -> Iterator[str]:
    size, chunks = story.schedule.size, range(story.schedule.chunks)
    spelled = story.reducing and max(size, len(chunks)) <= MOST_RANKS_SPELLED
    if spelled:
        legend = "A cell lists the ranks whose contributions the chunk holds"
    elif story.reducing:
        legend = f"A cell counts the contributions that the chunk holds, out of {size}"
    else:
        legend = "A cell names the rank whose data the chunk holds"
    twice = ", and ! one that is counted twice" if story.problems else ""
    yield paragraph(f"{legend}. * marks what has just arrived{twice}.")
    yield ""

    def cell(holding: Holding) -> str:
        if spelled:
            return "".join(
                "!"
                if holding.twice >> rank & 1
                else str(rank)
                if holding.ranks >> rank & 1
                else "."
                for rank in range(size)
            )
        if story.reducing:
            return f"{holding.ranks.bit_count()}{'!' if holding.twice else ''}"
        return str(holding.ranks.bit_length() - 1) if holding.ranks else "."

    held: dict[tuple[int, int], Holding] = {}
    for frame in story.frames:
        held |= frame.changes
        fresh = {} if frame is story.frames[0] else frame.changes
        # Room for the mark in every cell keeps the columns in place from step to step.
        rows = [["rank", *(f"c{chunk}".ljust(len(f"c{chunks[-1]}")) for chunk in chunks), ""]]
        for rank in range(size):
            cells = [cell(held[rank, c]) + ("*" if (rank, c) in fresh else " ") for c in chunks]
            rows.append([f"{rank:4}", *cells, _sends(frame, rank)])
        rows[0][-1] = "sent" if frame.transfers else ""
        yield frame.title
        if max(map(len, _table(rows, gap=1))) > WIDTH:
            for row in rows:
                row[-1] = re.sub(r"ranks? ", "", re.sub(r"chunks? ", "c", row[-1]))
        yield from _table(rows, gap=1)
        yield ""


def _one_rank(story: Story, rank: int, *, every_step: bool) -> Iterator[str]:
    hint = "" if every_step else " --follow R shows every step of any rank."
    yield f"The steps as rank {rank} sees them.{hint}"

    def activity(number: int) -> set[tuple[bool, bool]]:
        transfers = story.frames[number + 1].transfers
        return {(t.source == rank, t.reduce) for t in transfers if rank in (t.source, t.dest)}

    rows = [["step", "sends", "receives", "which then holds"]]
    for _, like_steps in itertools.groupby(range(len(story.frames) - 1), activity):
        numbers = list(like_steps)
        hidden = numbers[STEPS_AT_EACH_END:-STEPS_AT_EACH_END]
        if every_step or len(numbers) <= LONGEST_RUN:
            hidden = []
        for number in numbers:
            if number not in hidden:
                rows += _step_rows(story, rank, number)
            elif number == hidden[0]:
                rows.append(["...", "", "", ""])
    yield from _table(rows)
    yield ""


def _step_rows(story: Story, rank: int, number: int) -> Iterator[list[str]]:
    frame = story.frames[number + 1]
    receives = [
        f"{'reduces' if transfer.reduce else 'copies'} {name_chunks(transfer.chunks)} "
        f"from rank {transfer.source}"
        for transfer in frame.transfers
        if transfer.dest == rank
    ]
    holdings = (holding for (owner, _), holding in frame.changes.items() if owner == rank)
    holds = dict.fromkeys(_contents(story, holding) for holding in holdings)
    sends = (_sends(frame, rank) or "-").split("; ")
    for row in itertools.zip_longest([str(number)], sends, receives or ["-"], holds, fillvalue=""):
        yield list(row)


def _sends(frame: Frame, rank: int) -> str:
    peers: dict[str, set[int]] = {}
    for transfer in frame.transfers:
        if transfer.source == rank:
            peers.setdefault(name_chunks(transfer.chunks), set()).add(transfer.dest)
    return "; ".join(f"{chunks} to {name_ranks(dests)}" for chunks, dests in peers.items())


def _contents(story: Story, holding: Holding) -> str:
    ranks = members(holding.ranks)
    if not ranks:
        return "nothing"
    if not story.reducing:
        return f"the data of rank {ranks[0]}"
    text = name_ranks(ranks)
    if len(ranks) == story.schedule.size:
        text = f"all {count(len(ranks), 'rank')}"
    elif len(text) > 24:
        text = f"{len(ranks)} of {story.schedule.size} ranks"
    return f"{text}, some twice" if holding.twice else text


def _model(collective: str, cluster: model.Cluster) -> Iterator[str]:
    yield "What NCCL would choose: a model, not a measurement"
    if cluster.ranks == 1:
        yield "  Nothing: one rank only copies."
        return
    yield paragraph(assumptions(cluster), bullet="  ")
    yield ""
    runs = model.winners(collective, cluster)
    rows = [["buffer", "choice", "time"]]
    for first, last, choice in runs:
        ends = [first] if last == model.SIZES[-1] else sorted({first, last})
        times = " to ".join(
            f"{model.microseconds(collective, choice, cluster, size):,.1f}" for size in ends
        )
        lead = "from " if last == model.SIZES[-1] else ""
        rows.append([name_sizes(first, last), str(choice), f"{lead}{times} us"])
    yield from _table(rows)
    yield ""
    rows = [["choice", "latency", "buffer / time, at best"]]
    for choice in model.choices(collective):
        latency = model.latency(collective, choice, cluster)
        bandwidth = model.bandwidth(collective, choice, cluster)
        rows.append([str(choice), f"{latency:,.1f} us", f"{bandwidth:.4g} GB/s"])
    yield from _table(rows)
    yield ""
    yield paragraph(PROTOCOL_NOTE, bullet="  ")


def _table(rows: Sequence[Sequence[str]], *, gap: int = 3) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield f"  {(' ' * gap).join(cells)}".rstrip()
