"""A story as plain text. The more ranks there are, the less is said about each."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from ...algorithms._explain import costs, model
from ...algorithms._explain.choice import PROTOCOL_NOTE, assumptions, name_sizes, why_none
from ...algorithms._explain.story import Cell, Explanation, Frame, Story
from ...algorithms._explain.subject import Subject
from ...algorithms._replay import Holding, members
from ...algorithms._simulate import Traffic
from ...algorithms._words import count, name_chunks, name_ranks, name_size, printable
from .flags import MOST_RANKS_STEPPED

WIDTH = 100
MOST_RANKS_SPELLED = 8  # up to here a cell lists its contributions; beyond, it counts them
MOST_RANKS_TABLED = 16  # beyond this, one rank stands for all
MOST_RANKS_IN_TREE = 32
MOST_NODES_LISTED = 4
LONGEST_LIST = 24  # characters; a longer list of chunks is shown as their number
LONGEST_RUN = 12  # of like steps; when no rank was asked for, a longer one shows only its ends
STEPS_AT_EACH_END = 3


def lines(explanation: Explanation, *, follow: int | None) -> Iterator[str]:
    """The whole explanation. With `follow`, the steps are those of that rank alone."""
    subject, story, traffic, problems = explanation
    yield subject.title
    too_many = f"Steps are shown for up to {MOST_RANKS_STEPPED // subject.channels} ranks."
    yield paragraph(f"{subject.idea} {story.cut if story else too_many}".strip())
    yield ""
    if story:
        yield from _steps(story, follow)
    if not problems:
        yield "Cost"
        yield from _table(costs.costs(subject, traffic[subject.ranks]))
        yield ""
        if subject.ranks.size > 1:
            yield from _times(subject, traffic[subject.ranks])
        yield from _model(subject)


def model_only(subject: Subject) -> Iterator[str]:
    """What can be said without going through a schedule."""
    most = costs.MOST_RANKS_SIMULATED
    yield f"Schedules are simulated for up to {most} ranks, so this is the model only."
    yield ""
    yield f"{subject.collective} on {subject.ranks.size} ranks"
    yield from _table([costs.bus_factor_row(subject)])
    yield ""
    yield from _model(subject)


def paragraph(text: str, *, bullet: str = "") -> str:
    """`text` wrapped, with any control character in it made harmless."""
    indent = " " * len(bullet)
    return textwrap.fill(printable(text), WIDTH, initial_indent=bullet, subsequent_indent=indent)


def _steps(story: Story, follow: int | None) -> Iterator[str]:
    subject = story.subject
    size, nodes, _ = subject.ranks
    if subject.grouped:
        held = [range(first, first + size // nodes) for first in range(0, size, size // nodes)]
        names = [f"node {node} has {name_ranks(ranks)}" for node, ranks in enumerate(held)]
        if nodes > MOST_NODES_LISTED:
            names[2:-1] = ["..."]
        yield paragraph(f"{'; '.join(names).capitalize()}.")
        yield ""
    if size <= MOST_RANKS_IN_TREE:
        # On other channels, other ranks of each node are first in its chain.
        differ = subject.grouped and subject.channels > 1
        for tree, parents in enumerate(subject.trees):
            chunks = name_chunks(subject.tree_chunks(tree)[: 1 if differ else None])
            yield f"Tree {tree}{' of channel 0' if differ else ''}, for {chunks}"
            yield from _tree(parents, parents.index(-1), "  ", "  ")
            yield ""
    if follow is None and max(size, story.columns) <= MOST_RANKS_TABLED:
        yield from _all_ranks(story)
    else:
        yield from _one_rank(story, follow or 0, every_step=follow is not None)


def _tree(parents: list[int], node: int, lead: str, indent: str) -> Iterator[str]:
    yield f"{lead}{node}"
    children = [child for child, parent in enumerate(parents) if parent == node]
    for child in children:
        last = child == children[-1]
        branch, below = ("`- ", "   ") if last else ("|- ", "|  ")
        yield from _tree(parents, child, indent + branch, indent + below)


def _all_ranks(story: Story) -> Iterator[str]:
    size, chunks = story.schedule.size, range(story.columns)
    scattered = story.subject.collective == "all_to_all"
    spelled = story.subject.reducing and max(size, len(chunks)) <= MOST_RANKS_SPELLED
    numbered = scattered and len(chunks) <= MOST_RANKS_SPELLED
    if spelled:
        legend = "A cell lists the ranks whose contributions the chunk holds"
    elif story.subject.reducing:
        legend = f"A cell counts the contributions that the chunk holds, out of {size}"
    elif scattered:
        says = ": 1@0 is chunk 1 on rank 0" if numbered else ", and says where it is"
        legend = f"A cell is a chunk that the row's rank has for the column's{says}"
    else:
        legend = "A cell names the rank whose data the chunk holds"
    faults = ", ! what is counted twice, and ? the cells at fault in the end"
    yield paragraph(f"{legend}. * marks what has just arrived{faults if story.problems else ''}.")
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
        if story.subject.reducing:
            return f"{holding.ranks.bit_count()}{'!' if holding.twice else ''}"
        return str(holding.ranks.bit_length() - 1) if holding.ranks else "."

    heads = [
        story.column_name(chunk).replace("chunk ", "c").replace("for ", ">") for chunk in chunks
    ]
    held: dict[tuple[int, int], Cell] = {}
    for frame in story.frames:
        held |= frame.cells
        fresh = {} if frame is story.frames[0] else frame.cells
        faulty = story.faulty if frame is story.frames[-1] else set()
        # Room for the mark in every cell keeps the columns in place from step to step.
        rows = [["rank", *(head.ljust(len(heads[-1])) for head in heads), ""]]
        for rank in range(size):
            cells = [
                (f"{story.chunk_at(rank, c)}@" if numbered else "")
                + cell(held[rank, c].holding)
                + ("?" if (rank, c) in faulty else "*" if (rank, c) in fresh else " ")
                for c in chunks
            ]
            rows.append([f"{rank:4}", *cells, _sends(frame, rank)])
        if scattered and not numbered:
            rows[0].insert(1, "chunks")
            for rank, row in enumerate(rows[1:]):
                row.insert(1, f"{story.chunk_at(rank, 0)}-{story.chunk_at(rank, chunks[-1])}")
        rows[0][-1] = "sent" if frame.transfers else ""
        crossing = sum(story.leaving(frame)) if story.subject.grouped else 0
        yield frame.title + (f" ({count(crossing, 'chunk')} between nodes)" if crossing else "")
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
        f"{'reduces' if transfer.reduce else 'copies'} {_briefly(transfer.chunks)} "
        f"from rank {transfer.source}"
        for transfer in frame.transfers
        if transfer.dest == rank
    ]
    holdings = (holding for (owner, _), holding in frame.arrivals.items() if owner == rank)
    holds = list(dict.fromkeys(_contents(story, holding) for holding in holdings))
    if story.subject.collective == "all_to_all" and len(holds) > 1:
        holds = [f"data of {len(holds)} ranks"]
    sends = (_sends(frame, rank) or "-").split("; ")
    for row in itertools.zip_longest([str(number)], sends, receives or ["-"], holds, fillvalue=""):
        yield list(row)


def _sends(frame: Frame, rank: int) -> str:
    peers: dict[str, set[int]] = {}
    for transfer in frame.transfers:
        if transfer.source == rank:
            peers.setdefault(_briefly(transfer.chunks), set()).add(transfer.dest)
    return "; ".join(f"{chunks} to {name_ranks(dests)}" for chunks, dests in peers.items())


def _briefly(chunks: list[int]) -> str:
    listed = name_chunks(chunks)
    return listed if len(listed) <= LONGEST_LIST else count(len(chunks), "chunk")


def _contents(story: Story, holding: Holding) -> str:
    ranks = members(holding.ranks)
    if not ranks:
        return "nothing"
    if not story.subject.reducing:
        return f"the data of rank {ranks[0]}"
    text = name_ranks(ranks)
    if len(ranks) == story.schedule.size:
        text = f"all {count(len(ranks), 'rank')}"
    elif len(text) > 24:
        text = f"{len(ranks)} of {story.schedule.size} ranks"
    return f"{text}, some twice" if holding.twice else text


def _times(subject: Subject, traffic: Traffic) -> Iterator[str]:
    table = costs.time_table(subject, traffic)
    yield "Simulated time, by size of buffer" + (" (* is the fastest)" if len(table) > 1 else "")
    yield paragraph(costs.links_note(subject), bullet="  ")
    rows = [["algorithm", "steps", "between nodes", *map(name_size, costs.SIZES_TABLED)]]
    for name, steps, crossing, times, fastest in table:
        marked = (time + "*" * wins for time, wins in zip(times, fastest, strict=True))
        rows.append([name, steps, crossing, *marked])
    yield from _table(rows)
    yield ""


def _model(subject: Subject) -> Iterator[str]:
    collective, cluster = subject.collective, subject.cluster
    yield "What NCCL would choose: a model, not a measurement"
    if reason := why_none(subject):
        yield f"  {reason}"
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
